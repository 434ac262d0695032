"""Products with a weight matrix, or with a stack of experts. The weights may be narrower than the input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu import ops as cpu
from ..gpu import ops as gpu
from .dispatch import fits_cpu_kernels, fits_gpu_kernels, needs_fixed_shapes


def linear(x: Tensor, weight: Tensor, may_round: bool = False) -> Tensor:
    """x [..., K] times weight [N, K]. If it `may_round`, x is rounded to bfloat16 where that is faster."""
    if fits_cpu_kernels(x, weight) and x.shape[-1] == weight.shape[-1]:
        return cpu.matmul(cpu.as_rows(x), weight.contiguous(), None, may_round).view(*x.shape[:-1], len(weight))
    if weight.dtype.itemsize < x.dtype.itemsize and fits_gpu_kernels(x, weight) and x.shape[-1] == weight.shape[-1]:
        return gpu.matmul(x, weight, None)
    return F.linear(x, weight.to(x.dtype))


def expert_linear(x: Tensor, weight: Tensor, choices: Tensor, may_round: bool = False) -> Tensor:
    """x [..., 1 or k, K] times the experts of weight [E, N, K] that choices [..., k] name. Negative ones give 0."""
    jobs = x.expand(*choices.shape, weight.shape[-1])
    if fits_cpu_kernels(x, weight) and x.shape[:-2] == choices.shape[:-1] and x.shape[-1] == weight.shape[-1]:
        y: Tensor = cpu.matmul(cpu.as_rows(x), weight.contiguous(), choices.long().flatten().contiguous(), may_round)
        return y.view(*choices.shape, weight.shape[1])
    if fits_gpu_kernels(x, weight):
        whole = x.shape[:-2] == choices.shape[:-1] and x.shape[-1] == weight.shape[-1]
        return gpu.matmul(x if whole else jobs, weight, choices)
    if torch.compiler.is_exporting() and choices.numel() <= 2 * len(weight):
        return _gathered(jobs, weight, choices)
    return (_masked if needs_fixed_shapes(x) else _grouped)(jobs, weight, choices)


def _grouped(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """The reference: each expert multiplies its own tokens."""
    flat = choices.flatten()
    order = flat.argsort(stable=True)
    skipped, *groups = x.flatten(0, -2)[order].split(torch.bincount(flat + 1, minlength=len(weight) + 1).tolist())
    products = [F.linear(group, expert.to(x.dtype)) for group, expert in zip(groups, weight, strict=True) if len(group)]
    zeros = skipped.new_zeros(len(skipped), weight.shape[1], dtype=products[0].dtype if products else None)
    return torch.cat([zeros, *products])[order.argsort()].unflatten(0, choices.shape)


def _gathered(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """Fixed shapes for a few tokens: each takes a copy of its own expert, and no other is read."""
    chosen = weight.index_select(0, choices.flatten().clamp(min=0)).to(x.dtype)
    y = (x.reshape(len(chosen), 1, -1) @ chosen.mT).view(*choices.shape, -1)
    return torch.where(choices.unsqueeze(-1) < 0, 0, y)


def _masked(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """No shape depends on the routes, so it traces anywhere; but every expert multiplies every token."""
    y = x.new_zeros(*choices.shape, weight.shape[1])
    for index, expert in enumerate(weight):
        y = torch.where((choices == index).unsqueeze(-1), F.linear(x, expert.to(x.dtype)), y)
    return y
