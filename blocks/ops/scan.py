"""Mamba's selective scan: `h = exp(step * A) * h + step * u * b`, `y = c . h`, for each channel.

u, step, gate and y are [B, T, D]; b and c are [B, T, N]; A is [N, D]; the state h is [B, N, D].
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu import ops as cpu
from ..cpu.deferral import deferrable
from ..cpu.training import ops as cpu_training
from ..gpu import ops as gpu
from .associative_scan import associative_scan
from .differentiable import differentiable
from .dispatch import fits_cpu_kernels, fits_gpu_kernels, trains_on_cpu, trains_on_gpu, wants_reference
from .recurrent_state import store_state, zero_pads


@deferrable()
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

    `state` is advanced in place by the first `counts` [B] tokens of each row. The outputs for the pads after those
    tokens are finite but meaningless.
    """
    inputs, weights, dtype = (u, dt, b, c, gate), (a_log, skip, dt_bias), u.dtype
    shapes_agree = _shapes_agree(*inputs, *weights, state, counts)
    sized_for_cpu = shapes_agree and len(a_log) <= cpu.MAX_SCRATCH_SIZE
    sized_for_gpu = shapes_agree and len(a_log) <= gpu.MAX_SIZE
    if sized_for_cpu and fits_cpu_kernels(state, *inputs, *weights, ignores_autocast=True) and state.is_contiguous():
        rows = (cpu.as_rows(tensor.float()) for tensor in inputs)
        y = cpu.scan(*rows, *(weight.contiguous() for weight in weights), state, counts.contiguous())
        return y.view(u.shape).to(dtype)
    if sized_for_gpu and fits_gpu_kernels(state, *inputs, *weights):
        return gpu.scan(*inputs, *weights, state, counts)
    # The backward kernels give no gradient for the first state.
    if sized_for_gpu and not state.requires_grad and trains_on_gpu(state, *inputs, *weights):
        y, last, _ = _train_on_gpu(*inputs, *weights, state.clone(), counts)
        state.copy_(last)
        return y
    upcast = [tensor.to(state.dtype) for tensor in (*inputs, *weights)]
    if sized_for_cpu and not state.requires_grad and trains_on_cpu(*upcast):
        y, last, _ = _train_on_cpu(*upcast, state.clone(), counts)
        state.copy_(last)
        return y.to(dtype)
    u, dt, b, c, gate, a_log, skip, dt_bias = upcast
    step = zero_pads(F.softplus(dt + dt_bias), counts)  # a step of zero leaves the state as it is
    use_reference = wants_reference() or not shapes_agree or u.shape[1] == 1
    scan = sequential_scan if use_reference else associative_scan
    y, last = scan(u, step, -a_log.exp(), b, c, state.clone())
    store_state(state, last, counts)
    return ((y + skip * u) * F.silu(gate)).to(dtype)


def _shapes_agree(*arguments: Tensor) -> bool:
    """Whether the shapes are exactly those that the kernels assume. The reference broadcasts others, or raises."""
    u, dt, b, c, gate, a_log, skip, dt_bias, state, counts = arguments
    (rows, length, channels), states = u.shape, b.shape[-1]
    return (
        length > 0
        and dt.shape == gate.shape == u.shape
        and b.shape == c.shape == (rows, length, states)
        and a_log.shape == (states, channels)
        and skip.shape == dt_bias.shape == (channels,)
        and state.shape == (rows, states, channels)
        and counts.shape == (rows,)
    )


def _with_gradients(kernels: ModuleType) -> Callable[..., tuple[Tensor, ...]]:
    forward_op, backward_op = kernels.training_scan, kernels.scan_backward

    def backward(needed: list[bool], d_y: Tensor, *saved: Any) -> tuple[Tensor, ...]:
        *inputs, _, counts, _, starts = saved
        return tuple(backward_op(*inputs, counts, starts, d_y))

    return differentiable(lambda *inputs: tuple(forward_op(*inputs)), backward, _keeping_state)


def _keeping_state(*arguments: Tensor) -> Tensor:
    u, dt, b, c, gate, a_log, skip, dt_bias, state, counts = arguments
    return selective_scan(u, dt, b, c, gate, a_log, skip, dt_bias, state.clone(), counts)


_train_on_cpu, _train_on_gpu = _with_gradients(cpu_training), _with_gradients(gpu)


def sequential_scan(u: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """The reference: y and the last state, a token at a time."""
    outputs = []
    for u_t, step_t, b_t, c_t in zip(*(tensor.unbind(1) for tensor in (u, step, b, c)), strict=True):
        h = (step_t[:, None] * a).exp() * h + (step_t * u_t)[:, None] * b_t[..., None]
        outputs.append((h * c_t[..., None]).sum(1))
    return torch.stack(outputs, dim=1), h
