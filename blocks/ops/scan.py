"""Mamba's selective scan: `h = exp(step * A) * h + step * u * b`, `y = c . h`, for each channel.

u, step, gate and y are [B, T, D]; b and c are [B, T, N]; A is [N, D]; the state h is [B, N, D].
"""

from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu import ops as cpu
from ..cpu.training import ops as cpu_training
from ..gpu import ops as gpu
from .associative_scan import associative_scan
from .differentiable import differentiable
from .dispatch import fits_cpu_kernels, fits_gpu_kernels, trains_on_cpu, trains_on_gpu, wants_reference


def selective_scan(
    u: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor,
    a_log: Tensor,
    skip: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    counts: Tensor,
) -> Tensor:
    """`(y + skip * u) * silu(gate)`, with `step = softplus(dt + dt_bias)` and `A = -exp(a_log)`.

    `state` moves past the first `counts` [B] tokens of each row. What pads get is finite but meaningless.
    """
    inputs, weights = (u, dt, b, c, gate), (a_log, skip, dt_bias)
    if fits_cpu_kernels(state, *inputs, *weights) and state.is_contiguous() and len(a_log) <= cpu.MAX_SCRATCH_SIZE:
        rows = (cpu.as_rows(tensor.float()) for tensor in inputs)
        y = cpu.scan(*rows, *(weight.contiguous() for weight in weights), state, counts.contiguous())
        return y.view(u.shape).to(u.dtype)
    if fits_gpu_kernels(state, *inputs, *weights) and len(a_log) <= gpu.MAX_SIZE:
        return gpu.scan(*inputs, *weights, state, counts)
    if trains_on_gpu(state, *inputs, *weights) and len(a_log) <= gpu.MAX_SIZE:
        y, last, _ = _on_gpu(*inputs, *weights, state.clone(), counts)
        state.copy_(last)
        return y
    dtype = u.dtype
    u, dt, b, c, gate, a_log, skip, dt_bias = wide = [tensor.to(state.dtype) for tensor in (*inputs, *weights)]
    if trains_on_cpu(*wide) and len(a_log) <= cpu.MAX_SCRATCH_SIZE:
        y, last, _ = _on_cpu(*wide, state.clone(), counts)
        state.copy_(last)
        return y.to(dtype)
    real = torch.arange(u.shape[1], device=u.device) < counts.unsqueeze(1)
    step = F.softplus(dt + dt_bias) * real.unsqueeze(-1)  # a step of zero leaves the state as it is
    scan = sequential_scan if wants_reference() or u.shape[1] == 1 else associative_scan
    y, last = scan(u, step, -a_log.exp(), b, c, state.clone())
    state.copy_(last.detach())
    return ((y + skip * u) * F.silu(gate)).to(dtype)


def _trained(kernels: ModuleType) -> Callable[..., tuple[Tensor, ...]]:
    forward, backward = kernels.training_scan, kernels.scan_backward
    return differentiable(
        lambda *inputs: tuple(forward(*inputs)),
        lambda _, d_y, *kept: tuple(backward(*kept[:8], kept[9], kept[-1], d_y)),  # the inputs, counts and starts
        lambda *inputs: selective_scan(*[tensor.clone() for tensor in inputs]),  # it advances the state
    )


_on_cpu, _on_gpu = _trained(cpu_training), _trained(gpu)


def sequential_scan(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """The reference: y and the last state, a token at a time."""
    outputs = []
    for u_t, step_t, b_t, c_t in zip(*(tensor.unbind(1) for tensor in (u, step, b, c)), strict=True):
        h = (step_t[:, None] * a).exp() * h + (step_t * u_t)[:, None] * b_t[..., None]
        outputs.append((h * c_t[..., None]).sum(1))
    return torch.stack(outputs, dim=1), h
