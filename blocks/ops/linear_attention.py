"""Linear attention with a decay: the recurrence of Mamba-2 and, with the delta rule, of Gated DeltaNet and KDA.

For each head and token, `h = exp(log_decay) * h`, then `h = h + rate * outer(k, v)`, then `y = q . h`.
The delta rule writes `v - k . h` in place of v: the error in what the state recalls for this key.

q and k are [B, T, G, N], v and y are [B, T, H, P], with G dividing H. log_decay, which is at most 0, and rate are
[B, T, H]. The state h is [B, H, N, P]. A log_decay of [B, T, H, N] gives each row of a head's state its own decay.
"""

from typing import Any

import torch
from einops import repeat
from torch import Tensor

from ..cpu import linear_attention_op as cpu
from ..cpu.deferral import deferrable
from ..cpu.ops import MAX_SCRATCH_SIZE
from ..gpu import recurrent_ops as gpu
from ..gpu.ops import MAX_SIZE
from .chunked_attention import chunked_attention
from .differentiable import differentiable
from .dispatch import fits_cpu_kernels, fits_gpu_kernels, trains_on_cpu, upcast, wants_reference
from .recurrent_state import store_state, zero_pads

_L2_EPS = 1e-6  # of the L2 norm of queries and keys; the method fixes it, whatever the model's `norm.eps`


@deferrable(seconds=4)
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor, counts: Tensor, delta: bool = False
) -> Tensor:
    """y, in the dtype of `state`. The state is advanced in place by the first `counts` [B] tokens of each row.

    The outputs for the pads after those tokens are finite but meaningless.
    """
    shapes_agree = _shapes_agree(q, k, v, log_decay, rate, state, counts)
    if shapes_agree and _suits_gpu(state, q, k, v, log_decay, rate):
        return gpu.linear_attention(q, k, v, log_decay, rate, state, counts, delta, None)
    inputs = [tensor.to(state.dtype) for tensor in (q, k, v, log_decay, rate)]
    if shapes_agree and max(state.shape[2:]) <= MAX_SCRATCH_SIZE:
        if fits_cpu_kernels(state, *inputs, ignores_autocast=True) and state.is_contiguous():
            return cpu.linear_attention(*cpu.token_rows(*inputs), state, counts.contiguous(), delta).view(v.shape)
        if trains_on_cpu(state, *inputs):
            y, last, _ = _train_on_cpu(*inputs, state.clone(), counts, delta)
            state.copy_(last)
            return y
    use_reference = wants_reference() or not shapes_agree or v.shape[1] == 1
    attend = sequential_attention if use_reference else chunked_attention
    q, k, v, log_decay, rate = inputs
    log_decay, rate = zero_pads(log_decay, counts), zero_pads(rate, counts)  # a pad neither decays nor writes
    y, last = attend(q, k, v, log_decay, rate, state.clone(), delta)
    store_state(state, last, counts)
    return y


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor, counts: Tensor
) -> Tensor:
    """`linear_attention` with the delta rule, for keys scaled to a length of 1, and queries to `N ** -0.5`."""
    rest = v, log_decay, rate, state, counts
    if v.shape[1] == 1 and _suits_gpu(state, q, k, v, log_decay, rate) and _shapes_agree(q, k, *rest):
        return gpu.linear_attention(q, k, *rest, True, _L2_EPS)
    return linear_attention(_l2_norm(q, q.shape[-1] ** -0.5), _l2_norm(k, 1.0), *rest, delta=True)


def _l2_norm(x: Tensor, length: float) -> Tensor:
    x = upcast(x)
    return x * (length * torch.rsqrt((x * x).sum(-1, keepdim=True) + _L2_EPS))


def _suits_gpu(state: Tensor, *inputs: Tensor) -> bool:
    if not fits_gpu_kernels(state, *inputs):
        return False
    return state.shape[-2] <= MAX_SIZE and state.is_contiguous() and state.dtype == torch.float32


def _shapes_agree(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor, counts: Tensor
) -> bool:
    """Whether the shapes are exactly those that the kernels assume. The reference broadcasts others, or raises."""
    (rows, length, heads, width), (groups, depth) = v.shape, k.shape[2:]
    return (
        q.shape == k.shape == (rows, length, groups, depth)
        and rate.shape == (rows, length, heads)
        and log_decay.shape in (rate.shape, (rows, length, heads, depth))
        and state.shape == (rows, heads, depth, width)
        and counts.shape == (rows,)
        and length > 0
        and heads % groups == 0
    )


def _backward(needed: list[bool], d_y: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    *inputs, _, counts, delta, _, checkpoints = saved
    return tuple(cpu.linear_attention_backward(*inputs, counts, checkpoints, d_y, delta))


def _keeping_state(*arguments: Any) -> Tensor:
    q, k, v, log_decay, rate, state, counts, delta = arguments
    return linear_attention(q, k, v, log_decay, rate, state.clone(), counts, delta)


_train_on_cpu = differentiable(lambda *inputs: tuple(cpu.training_linear_attention(*inputs)), _backward, _keeping_state)


def sequential_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, h: Tensor, delta: bool
) -> tuple[Tensor, Tensor]:
    """The reference: y and the last state, a token at a time."""
    q, k = (repeat(x, "b t g n -> b t (g r) n", r=v.shape[2] // x.shape[2]) for x in (q, k))
    log_decay = log_decay.unsqueeze(-1) if log_decay.ndim == 3 else log_decay
    outputs = []
    for t in range(v.shape[1]):
        h = log_decay[:, t, :, :, None].exp() * h
        written = v[:, t] - (k[:, t, :, :, None] * h).sum(2) if delta else v[:, t]
        h = h + k[:, t, :, :, None] * (rate[:, t, :, None] * written).unsqueeze(2)
        outputs.append((q[:, t, :, :, None] * h).sum(2))
    return torch.stack(outputs, dim=1), h
