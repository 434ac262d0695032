"""Scaling the last axis to a root mean square of one."""

import torch
from torch import Tensor

from ..cpu import row_wise_ops as cpu
from ..cpu.training.ops import norm_backward
from ..opaque import as_rows
from .differentiable import differentiable
from .dispatch import decodes_batch_on_cpu, fuses_on_cpu, upcast


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`weight` has the shape of x's last axis, or of its last two."""
    fits = weight.ndim == 1 and weight.shape == x.shape[-1:]
    if fits and decodes_batch_on_cpu(x, weight):
        return cpu.norm(as_rows(x), weight.contiguous(), eps).view(x.shape)
    if x.dtype == torch.float32:
        weight = upcast(weight)
    if fits and fuses_on_cpu(x, weight):
        return _kernels(as_rows(x), weight.contiguous(), eps)[0].view(x.shape)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


_kernels = differentiable(lambda *inputs: (cpu.norm(*inputs),), lambda _, *given: norm_backward(*given), rms_norm)
