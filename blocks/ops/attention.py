"""Attention over a cache whose rows are filled from the start, with no gaps.

Queries are [B, T, H, d]; cached keys and values are [B, G, S, d], with G dividing H. Entries past those that a row's
real tokens see may hold anything, NaN included.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu import attention_op as cpu
from ..cpu import row_wise_ops
from ..cpu.deferral import deferrable
from ..cpu.ops import MAX_SCRATCH_SIZE
from ..cpu.training import attention_ops as cpu_training
from ..gpu import attention_ops as gpu
from ..gpu.ops import MAX_SIZE
from ..opaque import as_rows
from .attention_portable import portable_attention
from .attention_reference import PLAIN_SOFTMAX, Softmax, Visible, apply_weights, attention_weights, real_tokens
from .differentiable import differentiable
from .dispatch import decodes_batch_on_cpu, fits_cpu_kernels, fits_gpu_kernels, trains_on_cpu, wants_reference


def store_entries(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor, counts: Tensor) -> None:
    """Write the real tokens of k and v, [B, T, G, d], to their `slots` [B, T]."""
    if decodes_batch_on_cpu(k, keys, values) and _fits_store_kernel(keys, values, k, v, slots, counts):
        operands = as_rows(k, inner=2), as_rows(v, inner=2), slots.contiguous(), counts.contiguous()
        row_wise_ops.store_entries(keys, values, *operands)
    else:
        store_tokens(keys, k, slots, counts)
        store_tokens(values, v, slots, counts)


def _fits_store_kernel(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor, counts: Tensor) -> bool:
    rows, groups, _, size = keys.shape
    return (
        (k.shape, v.shape, values.shape) == ((rows, 1, groups, size), k.shape, keys.shape)
        and (slots.shape, counts.shape) == ((rows, 1), (rows,))
        and (v.dtype, slots.dtype, counts.dtype) == (k.dtype, torch.int64, torch.int64)
        and all(cache.is_floating_point() and cache.is_contiguous() for cache in (keys, values))
    )


def store_tokens(cache: Tensor, new: Tensor, slots: Tensor, counts: Tensor) -> None:
    """The same for one tensor."""
    rows = torch.arange(len(slots), device=slots.device).unsqueeze(1)
    real = real_tokens(slots, counts)[:, :, None, None]
    cache[rows, :, slots] = torch.where(real, new.to(cache.dtype), cache[rows, :, slots])


@deferrable(seconds=5)
def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    kv_end: Tensor,
    counts: Tensor,
    kv_start: Tensor | None = None,
    sinks: int = 0,
    *,
    softmax: Softmax = PLAIN_SOFTMAX,
    dropout: float = 0,
    window: int | None = None,
) -> Tensor:
    """The attended values, [B, T, H, d], with the fields of `Visible`. What pads get is finite but meaningless.

    `window` changes no result. It promises that, sinks aside, column t sees only entries from `t + 1 - window` to
    `S - T + t`, so that the others can be skipped without reading the bounds.
    """
    visible = Visible(kv_end, counts, kv_start, sinks)
    learned = [] if softmax.sink_logits is None else [softmax.sink_logits]
    if not dropout and _shapes_agree(q, keys, values, visible) and all(x.shape == q.shape[2:3] for x in learned):
        if q.shape[-1] <= MAX_SCRATCH_SIZE:
            if fits_cpu_kernels(q, keys, values, *learned):
                return cpu.attention(*_dense(q, keys, values, visible, softmax)).view(q.shape)
            if trains_on_cpu(q, stored=[keys, values, *learned]) and not torch.is_autocast_enabled("cpu"):
                return _kernels(*_dense(q, keys, values, visible, softmax))[0].view(q.shape)
        if (size := q.shape[-1]) <= MAX_SIZE and fits_gpu_kernels(q, keys, values, *learned):
            cap = softmax.score_cap or 0.0
            return gpu.attention(q, keys, values, *visible, cap, softmax.sink_logits, size**-0.5, size)
    if wants_reference():
        return apply_weights(F.dropout(attention_weights(q, keys, visible, softmax), dropout), values, visible)
    return portable_attention(q, keys, values, visible, softmax, dropout, window)


def _shapes_agree(q: Tensor, keys: Tensor, values: Tensor, visible: Visible) -> bool:
    """The kernels trust these shapes. Any others go to torch, which broadcasts them or raises."""
    if q.ndim != 4 or keys.ndim != 4 or keys.shape != values.shape or not bounds_agree(q, keys, visible):
        return False
    return q.shape[2] % keys.shape[1] == 0 and keys.shape[3] == q.shape[3]


def bounds_agree(q: Tensor, cache: Tensor, visible: Visible) -> bool:
    """Whether neither is empty, and the cache and `visible` have the rows and the tokens of q."""
    (rows, length), (kv_end, counts, kv_start, sinks) = q.shape[:2], visible
    if cache.numel() == 0 or q.numel() == 0 or cache.shape[0] != rows or counts.shape != (rows,) or sinks < 0:
        return False
    bounds = [kv_end] if kv_start is None else [kv_end, kv_start]
    if any(bound.shape != (rows, length) for bound in bounds):
        return False
    return all(tensor.dtype == torch.int64 and tensor.device == q.device for tensor in (*bounds, counts))


_Operands = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor | None, int, float]


def _dense(q: Tensor, keys: Tensor, values: Tensor, visible: Visible, softmax: Softmax) -> _Operands:
    """The operands as the CPU kernels take them. Those that have gradients come first."""
    keys, values, kv_end, counts = (tensor.contiguous() for tensor in (keys, values, visible.kv_end, visible.counts))
    kv_start = None if visible.kv_start is None else visible.kv_start.contiguous()
    sink_logits = None if softmax.sink_logits is None else softmax.sink_logits.float().contiguous()
    score_cap = softmax.score_cap or 0.0
    return as_rows(q, inner=2), keys, values, sink_logits, kv_end, counts, kv_start, visible.sinks, score_cap


def _forward(*operands: Tensor | float | None) -> tuple[Tensor, ...]:
    out, stats = cpu_training.training_attention(*operands)
    return out, stats


def _backward(needed: list[bool], d_out: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    gradients = tuple(cpu_training.attention_backward(d_out, *saved))
    _, _, _, sink_logits, *_, stats, out = saved
    if sink_logits is None:
        return gradients
    row_max, row_sum = stats.unbind(-1)  # in base 2
    sink_weights = (sink_logits / math.log(2) - row_max).clamp(max=0).exp2() / row_sum
    return *gradients, -(sink_weights * (d_out * out).sum(-1)).sum(0)


def _plain(q: Tensor, keys: Tensor, values: Tensor, sink_logits: Tensor | None, *rest: Any) -> Tensor:
    kv_end, counts, kv_start, sinks, score_cap = rest
    softmax = Softmax(score_cap or None, sink_logits)
    return attention(q.unflatten(0, kv_end.shape), keys, values, kv_end, counts, kv_start, sinks, softmax=softmax)


_kernels = differentiable(_forward, _backward, _plain, saves_result=True)
