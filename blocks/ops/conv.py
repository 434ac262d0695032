"""The causal depthwise convolution. It is a few shifted products, which the compiler fuses with what follows."""

import torch
from torch import Tensor

from ..cpu.training import ops as cpu
from ..opaque import as_rows
from .differentiable import differentiable
from .dispatch import fuses_on_cpu


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor) -> Tensor:
    """Convolve x [B, T, D] with weight [K, D], oldest tap first.

    `window` [B, K - 1, D] holds the inputs before x, and moves past the first `counts` [B] tokens of each row.
    """
    last = counts[:, None, None] + torch.arange(len(weight) - 1, device=x.device)[:, None]
    joined = torch.cat([window, x.to(window.dtype)], dim=1)
    if fuses_on_cpu(x, weight, window, x if bias is None else bias):
        offset = torch.zeros_like(weight[0]) if bias is None else bias.contiguous()
        y = _kernels(as_rows(x), weight.contiguous(), offset, window.clone(memory_format=torch.contiguous_format))[0]
    else:
        y = _convolve(joined, weight, bias)
    window.copy_(joined.detach().gather(1, last.expand_as(window)))
    return y.view(x.shape).to(x.dtype)


def _convolve(joined: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    length = joined.shape[1] - len(weight) + 1
    y = joined[:, :length] * weight[0]
    for tap in range(1, len(weight)):
        y = y + joined[:, tap : tap + length] * weight[tap]
    return y if bias is None else y + bias


_kernels = differentiable(
    lambda *inputs: (cpu.conv(*inputs),),
    lambda _, d_y, x, weight, bias, window: cpu.conv_backward(x, weight, window, d_y),
    lambda x, weight, bias, window: _convolve(torch.cat([window, x.unflatten(0, (len(window), -1))], 1), weight, bias),
)
