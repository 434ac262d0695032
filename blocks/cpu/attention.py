"""Flash attention: the kernels read the filled part of the cache, a block of keys at a time, with an online softmax.

q is [B * T, H, d] with rows `q_stride` apart, keys and values are [B, G, S, d], and out is [B * T, H, d]. `repeat` is
H / G. `kv_start` counts only if `bounded`, and hides none of the first `sinks` entries. Scores are kept in base 2,
and so is their soft cap, which is zero if there is none.
"""

import math

from .attention_panels import HIDDEN, KEYS, cap_scores, copy_keys, key_block, key_blocks, panel_bounds, query_start
from .functions import from_bits
from .online_softmax import add_keys, finish_panel, panel_at, panel_size, start_panel, store_result, whole_vectors
from .simd import (
    LOG2_E,
    Pointer,
    exp2,
    if_less,
    kernel,
    lane_numbers,
    largest,
    load,
    offset,
    scratch,
    share,
    splat,
    store,
    total,
)
from .target import LANES, PANEL, ROWS
from .tiles import dot_tile


@kernel
def many_queries(
    part: int,
    parts: int,
    q: Pointer,
    q_stride: int,
    keys: Pointer,
    values: Pointer,
    kv_end: Pointer,
    counts: Pointer,
    kv_start: Pointer,
    bounded: int,
    sinks: int,
    sink_logits: Pointer,
    has_sink_logits: int,
    cap_bits: int,
    out: Pointer,
    stats: Pointer,
    keeps_stats: int,
    rows: int,
    length: int,
    groups: int,
    repeat: int,
    entries: int,
    d: int,
) -> None:
    """Threads split the panels of queries. For the backward pass, `stats` [B * T, H, 2] gets the row max and sum."""
    padded = whole_vectors(d)
    panel, k, v = panel_at(scratch(panel_size(d, d)), d, d), scratch(KEYS * padded), scratch(KEYS * padded + ROWS)
    scale, cap, panels = LOG2_E / math.sqrt(d), from_bits(cap_bits), (length * repeat + PANEL - 1) // PANEL
    for turn in range((rows * groups * panels - part + parts - 1) // parts):
        item = turn * parts + part  # interleaved, because later panels see more keys
        head, first = item // panels, item % panels * PANEL
        row, group = head // groups, head % groups
        filled = min(PANEL, length * repeat - first)
        real = max(0, min(filled, counts[row] * repeat - first))
        vectors, token = (real + LANES - 1) // LANES, row * length
        oldest, end = panel_bounds(
            kv_end, kv_start, bounded, token, first, real, repeat, entries, panel.starts, panel.ends
        )
        start_panel(panel, offset(q, token * q_stride + group * repeat * d), q_stride, first, real, repeat, scale, d, d)
        for lane in range(real if has_sink_logits else 0):  # a sink is a first key, whose value is zero
            panel.row_max[lane] = sink_logits[group * repeat + (first + lane) % repeat] * LOG2_E
            panel.row_sum[lane] = 1

        for block in range(key_blocks(sinks, oldest, end)):
            key, count = key_block(block, sinks, oldest, end)
            copy_keys(offset(keys, (head * entries + key) * d), k, count, d, padded)
            copy_keys(offset(values, (head * entries + key) * d), v, count, d, padded)
            add_keys(panel, vectors, k, v, padded, key, count, sinks, cap, d, d)

        finish_panel(panel, vectors, d)
        for lane in range(filled):
            query = query_start(token, first + lane, group, repeat, groups * repeat, 1)
            attends = lane < real and panel.ends[lane] > 0
            store_result(panel, lane, attends, offset(out, query * d), d)
            if keeps_stats:
                stats[2 * query] = panel.row_max[lane] if attends else 0
                stats[2 * query + 1] = panel.row_sum[lane] if attends else 1


@kernel
def few_queries(
    part: int,
    parts: int,
    q: Pointer,
    q_stride: int,
    keys: Pointer,
    values: Pointer,
    kv_end: Pointer,
    counts: Pointer,
    kv_start: Pointer,
    bounded: int,
    sinks: int,
    sink_logits: Pointer,
    has_sink_logits: int,
    cap_bits: int,
    partial: Pointer,
    rows: int,
    length: int,
    groups: int,
    repeat: int,
    entries: int,
    d: int,
) -> None:
    """Threads split the keys. For each query, each leaves d sums, the row max and sum in `partial`, for `merge`.

    `sinks` must be zero.
    """
    scores, scale, cap = scratch(2 * KEYS), LOG2_E / math.sqrt(d), from_bits(cap_bits)
    for token in range(rows * length):
        row = token // length
        oldest = max(0, kv_start[token]) if bounded else 0
        limit = min(kv_end[token], entries) if token % length < counts[row] else 0
        first, end = share(max(0, limit - oldest), LANES, part, parts)
        first, end = first + oldest, end + oldest
        for group in range(groups):
            results = offset(partial, ((part * rows * length + token) * groups + group) * repeat * (d + 2))
            for i in range(repeat * (d + 2)):
                results[i] = 0
            for r in range(repeat):
                results[r * (d + 2) + d] = HIDDEN
                if has_sink_logits and part == 0:
                    results[r * (d + 2) + d], results[r * (d + 2) + d + 1] = sink_logits[group * repeat + r] * LOG2_E, 1
            for key in range(first, end, KEYS):
                start, last = ((row * groups + group) * entries + key) * d, min(KEYS, end - key) - 1
                k, v = offset(keys, start), offset(values, start)
                for r in range(repeat):
                    if r % 2 == 0:  # score two heads at a time
                        at = token * q_stride + (group * repeat + r) * d
                        heads = (at, at + d if r + 1 < repeat else at)
                        for j in range(0, last + 1, 4):
                            four = (j, min(j + 1, last), min(j + 2, last), min(j + 3, last))
                            dot_tile(k, four, q, heads, scores, (0, KEYS), d, KEYS * d)
                    cap_scores(offset(scores, r % 2 * KEYS), last // LANES + 1, LANES, cap / scale)
                    _add_block(offset(scores, r % 2 * KEYS), scale, last + 1, v, d, offset(results, r * (d + 2)))


@kernel
def _add_block(scores: Pointer, scale: float, count: int, v: Pointer, d: int, result: Pointer) -> None:
    """Add a block of keys to one query's online softmax."""
    maxima, row_sum = splat(result[d]), splat(0)
    for j in range(0, count, LANES):
        score = if_less(lane_numbers(), count - j, load(scores, j) * scale, HIDDEN)
        store(scores, j, score)
        maxima = if_less(maxima, score, score, maxima)
    row_max = largest(maxima)
    for j in range(0, count, LANES):
        weights = exp2(load(scores, j) - row_max)
        store(scores, j, weights)
        row_sum += weights
    rescale = exp2(result[d] - row_max)
    result[d], result[d + 1] = row_max, result[d + 1] * largest(rescale) + total(row_sum)
    for i in range(0, d, LANES):
        a, b, c, e = load(result, i, d - i) * rescale, splat(0), splat(0), splat(0)
        fours = count // 4 * 4 if d - i >= LANES else 0
        for j in range(0, fours, 4):
            a += load(v, j * d + i) * scores[j]
            b += load(v, (j + 1) * d + i) * scores[j + 1]
            c += load(v, (j + 2) * d + i) * scores[j + 2]
            e += load(v, (j + 3) * d + i) * scores[j + 3]
        for j in range(fours, count):
            a += load(v, j * d + i, d - i) * scores[j]
        store(result, i, a + b + (c + e), d - i)


@kernel
def merge(part: int, parts: int, partial: Pointer, pieces: int, queries: int, d: int, out: Pointer) -> None:
    """Combine the `pieces` of each query's result that `few_queries` left."""
    for query in range(queries):
        row_max = HIDDEN
        for piece in range(pieces):
            row_max = max(row_max, partial[(piece * queries + query) * (d + 2) + d])
        for i in range(0, d, LANES):
            sums, row_sum = splat(0), splat(0)
            for piece in range(pieces):
                result = offset(partial, (piece * queries + query) * (d + 2))
                rescale = exp2(splat(result[d]) - row_max)
                sums += load(result, i, d - i) * rescale
                row_sum += rescale * result[d + 1]
            store(out, query * d + i, sums / if_less(row_sum, 1, 1, row_sum), d - i)  # only a pad's sum is below one
