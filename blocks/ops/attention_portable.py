"""Attention by torch's `scaled_dot_product_attention`, for whatever our kernels don't take.

Torch keeps a window's whole mask, and on a CPU it keeps all the weights if there is dropout. It has no soft cap and no
sink logits, so those need the weights too. All of these grow with the square of the length, so long calls run in chunks
of queries, each of which is computed again in the backward pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention_reference import (
    Softmax,
    Visible,
    apply_weights,
    attention_weights,
    filled_entries,
    real_tokens,
    visibility_mask,
)
from .dispatch import checkpointed, is_plain_training, needs_fixed_shapes

CHUNK = 512  # queries


def portable_attention(
    q: Tensor, keys: Tensor, values: Tensor, visible: Visible, softmax: Softmax, dropout: float, window: int | None
) -> Tensor:
    """What `attention` gives."""
    is_quadratic = window is not None or (dropout > 0 and q.is_cpu) or not softmax.is_plain
    if not is_quadratic or torch.compiler.is_exporting() or q.shape[1] <= CHUNK:
        return _attend(q, keys, values, visible, softmax, dropout)
    chunks = []
    for index, queries in enumerate(q.split(CHUNK, dim=1)):
        arguments = queries, keys, values, visible, index * CHUNK, softmax, dropout, window
        if is_plain_training(q, keys, values):
            chunks.append(checkpointed(_attend_chunk, *arguments))
        else:
            chunks.append(_attend_chunk(*arguments))
    return torch.cat(chunks, dim=1)


def _attend_chunk(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Visible,
    start: int,
    softmax: Softmax,
    dropout: float,
    window: int | None,
) -> Tensor:
    """For the queries `q`, which begin at column `start`. With a window, only the keys within its reach are read."""
    (kv_end, counts, kv_start, sinks), stop = visible, start + q.shape[1]
    skipped = 0
    if window is not None:
        skipped = max(0, start + 1 - window - sinks)
        end = keys.shape[2] - kv_end.shape[1] + stop
        keys, values = (torch.cat([x[:, :, :sinks], x[:, :, sinks + skipped : end]], dim=2) for x in (keys, values))
    kv_start = None if kv_start is None else kv_start[:, start:stop] - skipped
    visible = Visible(kv_end[:, start:stop] - skipped, counts - start, kv_start, sinks)
    return _attend(q, keys, values, visible, softmax, dropout)


def _attend(q: Tensor, keys: Tensor, values: Tensor, visible: Visible, softmax: Softmax, dropout: float) -> Tensor:
    if not softmax.is_plain:
        return apply_weights(F.dropout(attention_weights(q, keys, visible, softmax), dropout), values, visible)
    mask = None if _is_causal(keys, visible) else visibility_mask(keys, visible)
    entries = q.shape[1] if mask is None else mask.shape[-1]
    k, v = (filled_entries(cache, entries, visible).to(q.dtype) for cache in (keys, values))
    if q.is_cuda and not torch.compiler.is_exporting() and (mask is not None or q.itemsize > 2):
        # Flash attention takes neither, and the memory-efficient kernel needs a key head for each query head.
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[1], dim=1) for x in (k, v))
    grouped = bool(k.shape[1] != q.shape[2])
    y = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, dropout, mask is None, enable_gqa=grouped)
    return y.transpose(1, 2)


def _is_causal(keys: Tensor, visible: Visible) -> bool:
    """Whether each real token sees just those up to itself, as in training: then no mask of T x T need be kept."""
    if visible.kv_start is not None or needs_fixed_shapes(keys):
        return False
    column = torch.arange(visible.kv_end.shape[1], device=keys.device)
    return bool(((visible.kv_end == column + 1) | ~real_tokens(visible.kv_end, visible.counts)).all())
