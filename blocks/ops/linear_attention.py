"""Linear attention with a decay: the recurrence of Mamba-2 and, with the delta rule, of Gated DeltaNet.

For each head and token, `h = exp(log_decay) * h`, then `h = h + rate * outer(k, v)`, then `y = q . h`.
The delta rule writes `v - k . h`, what the memory gets wrong, in place of v.

q and k are [B, T, G, N], v and y are [B, T, H, P], with G dividing H. log_decay, which is at most 0, and rate are
[B, T, H]. The state h is [B, H, N, P].
"""

import torch
from torch import Tensor

from ..cpu import linear_attention_op as cpu
from ..cpu.ops import MAX_SCRATCH_SIZE, as_rows
from .chunked_attention import chunked_attention
from .dispatch import fits_cpu_kernels, wants_reference


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor, counts: Tensor, delta: bool = False
) -> Tensor:
    """y, in the dtype of `state`, which moves past the first `counts` [B] tokens of each row.

    What pads get is finite but meaningless.
    """
    q, k, v, log_decay, rate = (tensor.to(state.dtype) for tensor in (q, k, v, log_decay, rate))
    if fits_cpu_kernels(state, q, k, v, log_decay, rate) and state.is_contiguous() and k.shape[-1] <= MAX_SCRATCH_SIZE:
        rows = *(as_rows(tensor, inner=2) for tensor in (q, k, v)), as_rows(log_decay), as_rows(rate)
        return cpu.linear_attention(*rows, state, counts.contiguous(), delta).view(v.shape)
    real = (torch.arange(v.shape[1], device=v.device) < counts.unsqueeze(1)).unsqueeze(-1)
    attend = sequential_attention if wants_reference() or v.shape[1] == 1 else chunked_attention
    y, last = attend(q, k, v, log_decay * real, rate * real, state.clone(), delta)  # a pad neither decays nor writes
    state.copy_(last.detach())
    return y


def sequential_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, h: Tensor, delta: bool
) -> tuple[Tensor, Tensor]:
    """The reference: y and the last state, a token at a time."""
    q, k = (x.unsqueeze(3).expand(-1, -1, -1, v.shape[2] // x.shape[2], -1).flatten(2, 3) for x in (q, k))
    outputs = []
    for t in range(v.shape[1]):
        h = log_decay[:, t, :, None, None].exp() * h
        written = v[:, t] - (k[:, t, :, :, None] * h).sum(2) if delta else v[:, t]
        h = h + k[:, t, :, :, None] * (rate[:, t, :, None] * written).unsqueeze(2)
        outputs.append((q[:, t, :, :, None] * h).sum(2))
    return torch.stack(outputs, dim=1), h
