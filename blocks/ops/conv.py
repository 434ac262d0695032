"""The causal depthwise convolution. It is a few shifted products, which the compiler fuses with what follows."""

import torch
from torch import Tensor


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor) -> Tensor:
    """Convolve x [B, T, D] with weight [K, D], oldest tap first.

    `window` [B, K - 1, D] holds the inputs before x, and moves past the first `counts` [B] tokens of each row.
    """
    taps, length = len(weight), x.shape[1]
    joined = torch.cat([window, x.to(window.dtype)], dim=1)
    y = joined[:, :length] * weight[0]
    for tap in range(1, taps):
        y = y + joined[:, tap : tap + length] * weight[tap]
    last = counts[:, None, None] + torch.arange(taps - 1, device=x.device)[:, None]
    window.copy_(joined.detach().gather(1, last.expand_as(window)))
    return (y if bias is None else y + bias).to(x.dtype)
