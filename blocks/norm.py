"""RMSNorm and LayerNorm, computed in at least float32."""

import torch
from torch import Tensor, nn

from .ops import widen


class Norm(nn.Module):
    """RMSNorm; if `centered`, LayerNorm with a bias."""

    def __init__(self, width: int, eps: float, centered: bool = False) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if centered else None

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = widen(x)
        if self.bias is not None:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps) * self.weight
        return (y if self.bias is None else y + self.bias).to(x.dtype)
