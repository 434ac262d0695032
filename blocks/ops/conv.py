"""The causal depthwise convolution, and the activation after it.

The reference is a few shifted products. Under a compiler on a CPU it is also the fast version, since they fuse into one
loop. On a GPU they would take four launches.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu import conv_op as cpu
from ..gpu import recurrent_ops as gpu
from .differentiable import differentiable
from .dispatch import fits_cpu_kernels, fits_gpu_kernels, trains_on_cpu

Activation = Callable[[Tensor], Tensor]


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor, activation: Activation | None = None
) -> Tensor:
    """Convolve x [B, T, D] with weight [K, D], oldest tap first, and apply the `activation`.

    `window` [B, K - 1, D] holds the inputs before x. It is advanced in place by the first `counts` [B] tokens of each
    row.
    """
    with_silu = activation is F.silu
    if _suits_gpu(x, weight, bias, window, counts):
        y = gpu.causal_conv(x, weight, bias, window, counts, with_silu)
        return y if activation is None or with_silu else activation(y)
    if _suits_cpu(x, weight, bias, window, counts):
        offset = x.new_zeros(x.shape[-1]) if bias is None else bias.float()
        weight = weight.float()
        if trains_on_cpu(x, weight, offset):
            y, next_window = _train_on_cpu(x, weight, offset, window.clone(), counts, with_silu)
        else:
            y, next_window = cpu.causal_conv(x, weight, offset, window, counts, with_silu)
        window.copy_(next_window)
        return y if activation is None or with_silu else activation(y)
    joined = torch.cat([window, x.to(window.dtype)], dim=1)
    y = _convolve(joined, weight, bias).view(x.shape).to(x.dtype)
    last_inputs = counts[:, None, None] + torch.arange(len(weight) - 1, device=x.device)[:, None]
    window.copy_(joined.detach().gather(1, last_inputs.expand_as(window)))
    return y if activation is None else activation(y)


def _suits_cpu(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor) -> bool:
    """The kernels take float32 inputs of exactly the documented shapes, and give no gradient for the window."""
    if torch.compiler.is_compiling() or window.dtype != torch.float32 or window.requires_grad or not x.numel():
        return False
    parameters = [weight] if bias is None else [weight, bias]
    fits = fits_cpu_kernels(x, window, *parameters) or trains_on_cpu(x, window, stored=parameters)
    return fits and _shapes_agree(x, weight, bias, window, counts)


def _suits_gpu(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor) -> bool:
    """A convolution of one tap has no window, and needs no kernel."""
    fits = fits_gpu_kernels(x, window, weight, *([] if bias is None else [bias]))
    return fits and len(weight) > 1 and window.is_contiguous() and _shapes_agree(x, weight, bias, window, counts)


def _shapes_agree(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor) -> bool:
    rows, _, width = x.shape
    return (
        weight.shape[1:] == (width,)
        and (bias is None or bias.shape == (width,))
        and window.shape == (rows, len(weight) - 1, width)
        and counts.shape == (rows,)
    )


def _convolve(joined: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    length = joined.shape[1] - len(weight) + 1
    y = joined[:, :length] * weight[0]
    for tap in range(1, len(weight)):
        y = y + joined[:, tap : tap + length] * weight[tap]
    return y if bias is None else y + bias


def _backward(needed: list[bool], d_y: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    x, weight, bias, window, _, with_silu, _ = saved
    return tuple(cpu.causal_conv_backward(x, weight, bias, window, d_y, with_silu))


def _keeping_window(x: Tensor, weight: Tensor, bias: Tensor, window: Tensor, counts: Tensor, with_silu: bool) -> Tensor:
    return causal_conv(x, weight, bias, window.clone(), counts, F.silu if with_silu else None)


_train_on_cpu = differentiable(lambda *inputs: tuple(cpu.causal_conv(*inputs)), _backward, _keeping_window)
