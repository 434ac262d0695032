"""Flash attention over the filled part of the cache, for prefill and decode alike. Scores are in base 2.

The SHARE query heads of a key head lie side by side in a tile, so that they read each key once between them.

Latent attention has no `values`. An entry of its cache is SIZE channels that are both key and value, and then EXTRA
channels that only the key has. Its queries have all of those channels.
"""

import triton
import triton.language as tl

from .functions import LOG2_E, tanh

_LOWEST = tl.constexpr(-1e30)  # the largest score before any key; unlike -inf, it can be subtracted from itself


@triton.jit
def _add_keys(
    sums: tl.tensor, row_sum: tl.tensor, row_max: tl.tensor, q: tl.tensor, q_extra: tl.tensor | None,
    keys: tl.tensor, key_stride: tl.tensor, values: tl.tensor | None, value_stride: tl.tensor,
    low: tl.tensor, high: tl.tensor, start: tl.tensor, stop: tl.tensor,
    SIZE: tl.constexpr, EXTRA: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, KEYS: tl.constexpr,
    SINKS: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Fold entries `start` to `stop` into the online softmax. Unless MASKED, every query sees all of them."""
    s, d = tl.arange(0, KEYS), tl.arange(0, q.shape[1])[None, :]
    for first in range(start, stop, KEYS):
        entry = first + s
        present = (d < SIZE) & (entry < stop)[:, None] if MASKED else d < SIZE
        at = entry.to(tl.int64)[:, None]
        k = tl.load(keys + at * key_stride + d, present, 0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if q_extra is not None:
            e = tl.arange(0, q_extra.shape[1])[None, :]
            k_extra = tl.load(keys + at * key_stride + SIZE + e, (e < EXTRA) & (entry < stop)[:, None], 0)
            scores = tl.dot(q_extra, tl.trans(k_extra.to(q.dtype)), scores, input_precision="ieee")
        scores = tanh(scores * (SCALE / CAP)) * (CAP * LOG2_E) if CAP > 0 else scores * (SCALE * LOG2_E)
        if MASKED:
            seen = entry[None, :] >= low[:, None]
            if SINKS > 0:
                seen = seen | (entry[None, :] < SINKS)
            seen = seen & (entry[None, :] < tl.minimum(high, stop)[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        v = k if values is None else tl.load(values + at * value_stride + d, present, 0).to(q.dtype)
        sums = tl.dot(weights.to(q.dtype), v, sums * rescale[:, None], input_precision="ieee")
        row_sum, row_max = row_sum * rescale + tl.sum(weights, 1), new_max
    return sums, row_sum, row_max


@triton.jit(do_not_specialize=["rows", "tokens", "entries"])
def attend(
    q: tl.tensor, q_stride: tl.tensor,
    keys: tl.tensor, key_row: tl.tensor, key_head: tl.tensor, key_stride: tl.tensor,
    values: tl.tensor | None, value_row: tl.tensor, value_head: tl.tensor, value_stride: tl.tensor,
    kv_end: tl.tensor, kv_start: tl.tensor | None, counts: tl.tensor, sink_logits: tl.tensor | None,
    parts: tl.tensor, log_sums: tl.tensor | None, rows: tl.tensor, tokens: tl.tensor, entries: tl.tensor,
    GROUPS: tl.constexpr, SHARE: tl.constexpr, SIZE: tl.constexpr, EXTRA: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, SINKS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, EXTRA_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes QUERIES of one row and key head over its share of the entries that they read. Pads get zeros.

    `parts` is [queries, splits, SIZE]. With several splits, `log_sums` [queries, splits] takes their log-sum-exp.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the last tokens have the most to do, so they start first
    row, head = (program // GROUPS % rows).to(tl.int64), (program % GROUPS).to(tl.int64)
    query = program // (GROUPS * rows) * QUERIES + tl.arange(0, QUERIES)
    column, own_head = query // SHARE, head * SHARE + query % SHARE
    token, exists = row * tokens + column, column < tokens
    real = exists & (column < tl.load(counts + row))
    d = tl.arange(0, WIDTH)[None, :]
    q += (token * q_stride + own_head * (SIZE + EXTRA))[:, None]
    tile, e = tl.load(q + d, real[:, None] & (d < SIZE), 0), tl.arange(0, EXTRA_WIDTH)[None, :]
    extra = tl.load(q + SIZE + e, real[:, None] & (e < EXTRA), 0) if EXTRA > 0 else None

    high = tl.minimum(tl.load(kv_end + token, real, 0), entries).to(tl.int32)
    low = tl.zeros_like(high) if kv_start is None else tl.maximum(tl.load(kv_start + token, real, 0), 0).to(tl.int32)
    end = tl.max(high, 0)
    begin = tl.min(tl.where(real, low, end), 0)
    split, splits = tl.program_id(1), tl.num_programs(1)
    span = tl.cdiv(tl.maximum(end - begin, 0), splits * KEYS) * KEYS
    start = tl.minimum(begin + split * span, end)
    stop = tl.minimum(start + span, end)
    # Between these two, every real query sees every entry.
    clear = tl.minimum(start + tl.cdiv(tl.maximum(tl.max(low, 0) - start, 0), KEYS) * KEYS, stop)
    ragged = clear + tl.maximum(tl.min(tl.where(real, tl.minimum(high, stop), stop), 0) - clear, 0) // KEYS * KEYS

    keys += row * key_row + head * key_head
    if values is not None:
        values += row * value_row + head * value_head
    sums = tl.zeros((QUERIES, WIDTH), tl.float32)
    row_sum, row_max = tl.zeros((QUERIES,), tl.float32), tl.full((QUERIES,), _LOWEST, tl.float32)
    if sink_logits is not None:  # to the first split, each is one more key, whose value is zero
        own_sink = tl.load(sink_logits + own_head).to(tl.float32) * LOG2_E
        row_sum += tl.where(split == 0, 1.0, 0.0)
        row_max = tl.where(split == 0, tl.maximum(own_sink, row_max), row_max)
    if SINKS > 0:  # the first split also takes the sinks that lie before every query's window
        sink_end = tl.where(split == 0, tl.minimum(begin, SINKS), 0)
        sums, row_sum, row_max = _add_keys(
            sums, row_sum, row_max, tile, extra, keys, key_stride, values, value_stride, low, high, 0, sink_end,
            SIZE, EXTRA, SCALE, CAP, KEYS, SINKS, True,
        )  # fmt: skip
    edges = start, clear, ragged, stop
    for stage in tl.static_range(kv_start is None, 3):
        sums, row_sum, row_max = _add_keys(
            sums, row_sum, row_max, tile, extra, keys, key_stride, values, value_stride, low, high,
            edges[stage], edges[stage + 1], SIZE, EXTRA, SCALE, CAP, KEYS, SINKS, stage != 1,
        )  # fmt: skip

    row_sum = tl.where(row_sum > 0, row_sum, 1.0)
    part = (token * (GROUPS * SHARE) + own_head) * splits + split
    result = tl.where(real[:, None], sums / row_sum[:, None], 0.0)
    tl.store(parts + part[:, None] * SIZE + d, result, exists[:, None] & (d < SIZE))
    if log_sums is not None:
        tl.store(log_sums + part, row_max + tl.log2(row_sum), exists)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program averages one query's parts by their weights."""
    query, split, d = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    part = query * splits + split
    logs = tl.load(log_sums + part, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    results = tl.load(parts + part[:, None] * SIZE + d[None, :], (split < splits)[:, None] & (d < SIZE)[None, :], 0)
    tl.store(out + query * SIZE + d, tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0), d < SIZE)
