"""The causal depthwise convolution, and the activation after it.

The reference is a few shifted products of the window and the input, joined. The kernels save that copy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu import conv_op as cpu
from ..cpu.deferral import deferrable
from ..gpu import recurrent_ops as gpu
from .differentiable import differentiable
from .dispatch import fits_cpu_kernels, fits_gpu_kernels, trains_on_cpu

Activation = Callable[[Tensor], Tensor]


@deferrable()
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
    if _infers_on_cpu([x], weight, bias, window, counts):
        return _infer_on_cpu([x.unsqueeze(2)], weight, bias, window, counts, activation)[0]
    if _trains_on_cpu(x, weight, bias, window, counts):
        offset = x.new_zeros(x.shape[-1]) if bias is None else bias.float()
        y, next_window = _train_on_cpu(x, weight.float(), offset, window.clone(), counts, with_silu)
        window.copy_(next_window)
        return y if activation is None or with_silu else activation(y)
    joined = torch.cat([window, x.to(window.dtype)], dim=1)
    y = _convolve(joined, weight, bias).view(x.shape).to(x.dtype)
    last_inputs = counts[:, None, None] + torch.arange(len(weight) - 1, device=x.device)[:, None]
    window.copy_(joined.detach().gather(1, last_inputs.expand_as(window)))
    return y if activation is None else activation(y)


@deferrable()
def causal_conv_of_pieces(
    pieces: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    window: Tensor,
    counts: Tensor,
    activation: Activation | None = None,
) -> Sequence[Tensor]:
    """`causal_conv` of channels that lie in several pieces [B, T, G, N]. It gives a result [B, T, G * N] for each.

    The CPU kernel reads the pieces where they are, which saves joining them.
    """
    if _infers_on_cpu(pieces, weight, bias, window, counts):
        return _infer_on_cpu(pieces, weight, bias, window, counts, activation)
    flat = [x.flatten(2) for x in pieces]
    y = causal_conv(torch.cat(flat, dim=-1), weight, bias, window, counts, activation)
    return y.split([x.shape[-1] for x in flat], dim=-1)


def _infer_on_cpu(
    pieces: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    window: Tensor,
    counts: Tensor,
    activation: Activation | None,
) -> list[Tensor]:
    with_silu = activation is F.silu
    *outputs, next_window = cpu.convolve(pieces, weight, bias, window, counts, with_silu)
    window.copy_(next_window)
    return outputs if activation is None or with_silu else [activation(y) for y in outputs]


def _infers_on_cpu(
    pieces: Sequence[Tensor], weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor
) -> bool:
    parameters = [weight] if bias is None else [weight, bias]
    fits = all(x.numel() > 0 and fits_cpu_kernels(x, window, *parameters) for x in pieces)
    return fits and window.dtype == torch.float32 and _shapes_agree(pieces, weight, bias, window, counts)


def _trains_on_cpu(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor) -> bool:
    """The backward kernel gives no gradient for the window."""
    if torch.compiler.is_compiling() or window.requires_grad or not x.numel():
        return False
    parameters = [weight] if bias is None else [weight, bias]
    return trains_on_cpu(x, window, stored=parameters) and _shapes_agree([x], weight, bias, window, counts)


def _suits_gpu(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor) -> bool:
    """A convolution of one tap has no window, and needs no kernel."""
    fits = fits_gpu_kernels(x, window, weight, *([] if bias is None else [bias]))
    return fits and len(weight) > 1 and window.is_contiguous() and _shapes_agree([x], weight, bias, window, counts)


def _shapes_agree(
    pieces: Sequence[Tensor], weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor
) -> bool:
    """The kernels take exactly the documented shapes."""
    rows, width = pieces[0].shape[0], sum(math.prod(x.shape[2:]) for x in pieces)
    return (
        all(x.shape[:2] == pieces[0].shape[:2] for x in pieces)
        and weight.shape[1:] == (width,)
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


def _forward(x: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(cpu.convolve([x.unsqueeze(2)], *others))


def _backward(needed: list[bool], d_y: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    x, weight, bias, window, _, with_silu, _ = saved
    return tuple(cpu.causal_conv_backward(x, weight, bias, window, d_y, with_silu))


def _keeping_window(x: Tensor, weight: Tensor, bias: Tensor, window: Tensor, counts: Tensor, with_silu: bool) -> Tensor:
    return causal_conv(x, weight, bias, window.clone(), counts, F.silu if with_silu else None)


_train_on_cpu = differentiable(_forward, _backward, _keeping_window)
