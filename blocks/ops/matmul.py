"""Products with a weight matrix, or with a stack of experts. The weights may be narrower than the input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu import matmul_op as cpu
from ..cpu.training import ops as cpu_training
from ..gpu import matmul_ops as gpu
from ..opaque import as_rows
from .differentiable import differentiable
from .dispatch import (
    autocast_input,
    fits_cpu_kernels,
    fits_gpu_kernels,
    needs_fixed_shapes,
    trains_on_cpu,
    trains_on_gpu,
)


def linear(x: Tensor, weight: Tensor, may_round: bool = False) -> Tensor:
    """x [..., K] times weight [N, K]. If it `may_round`, x is rounded to bfloat16 where that is faster."""
    x = autocast_input(x)
    if kernel_inputs(x, weight, None) is not None:
        if _suits_cpu(x, weight):
            return _on_cpu(x, weight, None, may_round).view(*x.shape[:-1], len(weight))
        if fits_gpu_kernels(x, weight):
            if len(weight) == 1 and torch.compiler.is_compiling():  # such a gate then needs no launch of its own
                return (x.float() * weight[0]).sum(-1, keepdim=True).to(x.dtype)
            if prefers_triton(x, weight):
                return gpu.product(x, weight, None)
    return F.linear(x, weight.to(x.dtype))


def expert_linear(x: Tensor, weight: Tensor, choices: Tensor, may_round: bool = False) -> Tensor:
    """x [..., 1 or k, K] times the experts of weight [E, N, K] that choices [..., k] name. Negative ones give 0."""
    x = autocast_input(x)
    if (rows := kernel_inputs(x, weight, choices)) is not None:
        if _suits_cpu(x, weight):
            y = _on_cpu(rows, weight, choices.long().flatten().contiguous(), may_round)
            return y.view(*choices.shape, weight.shape[1])
        if fits_gpu_kernels(x, weight):
            return gpu.product(rows, weight, choices)
        if trains_on_gpu(x, weight) and choices.numel() > 0:
            # Under autocast the weights are the wider, and would take a kernel with no matrix units.
            return _grouped_on_gpu(rows, weight.to(x.dtype) if weight.itemsize > x.itemsize else weight, choices)[0]
    inputs = x.expand(*choices.shape, weight.shape[-1])  # one for each token-expert pair
    if torch.compiler.is_exporting() and choices.numel() <= 2 * len(weight):
        return _gathered(inputs, weight, choices)
    return (_masked if needs_fixed_shapes(x) else _grouped)(inputs, weight, choices)


def kernel_inputs(x: Tensor, weight: Tensor, choices: Tensor | None) -> Tensor | None:
    """`x` with a row for each token, or for each token-expert pair. None if the kernels cannot trust the shapes.

    Those go to torch, which broadcasts them or raises.
    """
    k = weight.shape[-1] * (2 if weight.dtype == torch.uint8 else 1)  # int4 has two weights in a byte
    if x.ndim == 0 or x.shape[-1] != k or weight.numel() == 0 or weight.ndim != (2 if choices is None else 3):
        return None
    if choices is None:
        return x
    if choices.device != x.device:
        return None
    inputs = x.expand(*choices.shape, k)
    only_shares_tokens = x.ndim == inputs.ndim and x.shape[:-2] == inputs.shape[:-2]
    return x if only_shares_tokens else inputs  # the kernels can repeat a token's input, but broadcast no further


def prefers_triton(x: Tensor, weight: Tensor) -> bool:
    """Whether our kernels, and not cuBLAS, should multiply by one matrix.

    cuBLAS cannot read narrower weights. For one token, ours fuse more, but cost more to launch from Python.
    """
    return weight.itemsize < x.itemsize or (torch.compiler.is_compiling() and x.numel() == x.shape[-1])


def _suits_cpu(x: Tensor, weight: Tensor) -> bool:
    trains = trains_on_cpu(x, stored=[weight]) and not torch.is_autocast_enabled("cpu") and x.numel() > 0
    return trains or fits_cpu_kernels(x, weight)


def _on_cpu(x: Tensor, weight: Tensor, choices: Tensor | None, may_round: bool) -> Tensor:
    operands = as_rows(x), weight.contiguous(), choices, may_round
    if not trains_on_cpu(x, stored=[weight]):
        return cpu.matmul(*operands)
    return (_trained if weight.requires_grad else _frozen)(*operands)[0]


def _forward(x: Tensor, weight: Tensor, choices: Tensor | None, may_round: bool) -> tuple[Tensor]:
    """The usual kernel transposes its inputs and outputs. For many tokens, transposing a small weight costs less."""
    is_plain = choices is None and weight.dtype == x.dtype and not torch.compiler.is_compiling()
    if is_plain and len(x) * sum(weight.shape) >= 8 * weight.numel():
        return (cpu_training.input_gradient(x.contiguous(), weight.T.contiguous(), None),)
    return (cpu.matmul(x, weight, choices, may_round),)


def _gradients(
    needed: list[bool], d_y: Tensor, x: Tensor, weight: Tensor, choices: Tensor | None, may_round: bool
) -> tuple[Tensor | None, Tensor | None]:
    d_x = d_weight = None
    if needed[0]:
        d_x = cpu_training.input_gradient(d_y, weight, choices)
        d_x = d_x if len(d_x) == len(x) else d_x.unflatten(0, (len(x), -1)).sum(1)  # over a token's experts
    if needed[1]:
        d_weight = cpu_training.weight_gradient(d_y, x, choices, 1 if choices is None else len(weight))
        d_weight = d_weight.view(weight.shape).to(weight.dtype)
    return d_x, d_weight


def _plain(x: Tensor, weight: Tensor, choices: Tensor | None, may_round: bool) -> Tensor:
    return linear(x, weight) if choices is None else expert_linear(x.unsqueeze(1), weight, choices.view(len(x), -1))


_trained = differentiable(_forward, _gradients, _plain)
_frozen = differentiable(_forward, _gradients, _plain, unsaved=[0])  # only the weight's gradient reads x


def _expert_gradients(
    needed: list[bool], d_y: Tensor, x: Tensor, weight: Tensor, choices: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    d_x = gpu.product(d_y, weight.mT, choices).sum_to_size(x.shape) if needed[0] else None
    return d_x, gpu.expert_gradient(d_y, x, choices, len(weight)).to(weight.dtype) if needed[1] else None


_grouped_on_gpu = differentiable(lambda *inputs: (gpu.product(*inputs),), _expert_gradients, expert_linear)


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
