"""The torch ops that launch the attention kernels. `ops.py` has the rules."""

import torch
from torch import Tensor

from . import runtime, tiles
from .runtime import op, strided
from .tiles import ceil_div, cover

MAX_LATENT_SIZE, MAX_EXTRA_SIZE = 512, 64  # the two parts of a latent cache's entry; more would not fit shared memory


@op(
    "(Tensor q, Tensor keys, Tensor? values, Tensor kv_end, Tensor counts, Tensor? kv_start, int sinks,"
    " float score_cap, Tensor? sink_logits, float scale, int size) -> Tensor",
    lambda q, *others: q.new_empty(*q.shape[:-1], others[-1]),
)
def attention(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor | None,
    kv_end: Tensor,
    counts: Tensor,
    kv_start: Tensor | None,
    sinks: int,
    score_cap: float,
    sink_logits: Tensor | None,
    scale: float,
    size: int,
) -> None:
    """`attention`. Without `values`, they are the first `size` channels of the keys. A cap of 0 is none."""
    (rows, tokens, heads, key_size), (_, groups, entries, _) = q.shape, keys.shape
    queries, itemsize = tokens * heads // groups, max(x.itemsize for x in (q, keys, values) if x is not None)
    tile = tiles.attention(queries, size, itemsize) | {"EXTRA_WIDTH": cover(key_size - size, 16)}
    programs = rows * groups * ceil_div(queries, tile["QUERIES"])
    splits = tiles.attention_splits(programs, entries, size)
    parts, log_sums = out, None
    if splits > 1:
        parts = q.new_empty(rows * tokens * heads, splits, size, dtype=torch.float32)
        log_sums = parts.new_empty(parts.shape[:2])

    inputs = *strided(q, inner=2), *_with_strides(keys), *_with_strides(values)
    bounds = [None if bound is None else bound.expand(rows, tokens).contiguous() for bound in (kv_end, kv_start)]
    sink_logits = None if sink_logits is None else sink_logits.contiguous()
    operands = *inputs, *bounds, counts.contiguous(), sink_logits, parts, log_sums, rows, tokens, entries
    sizes = {"GROUPS": groups, "SHARE": heads // groups, "SIZE": size, "EXTRA": key_size - size, "SINKS": sinks}
    runtime.launch("attention:attend", (programs, splits), *operands, SCALE=scale, CAP=score_cap, **sizes, **tile)
    if splits > 1:
        shape = {"SIZE": size, "SPLITS": cover(splits), "WIDTH": tile["WIDTH"], "num_warps": 8 if splits > 32 else 4}
        runtime.launch("attention:merge", (len(parts),), parts, log_sums, out, splits, **shape)


def _with_strides(cache: Tensor | None) -> tuple[Tensor | int | None, ...]:
    if cache is None:
        return None, 0, 0, 0
    cache = cache if cache.stride(-1) == 1 else cache.contiguous()
    return cache, *cache.stride()[:3]
