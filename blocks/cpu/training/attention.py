"""The backward pass of flash attention. It computes the weights again from each query's row max and sum.

Shapes are those of `../attention.py`. Each thread takes a run of panels, and adds the gradients of their keys and
values to buffers of its own. `partial` is [B * G + parts - 1, 2, S + ROWS, padded]: the runs are in order, so
`head + part` gives each thread a different buffer for every key head that it touches.
"""

import math

from ..attention_panels import (
    KEYS,
    cap_scores,
    copy_keys,
    from_lanes,
    key_block,
    key_blocks,
    mask_scores,
    panel_bounds,
    query_start,
    real_queries,
    to_lanes,
)
from ..functions import from_bits
from ..simd import LOG2_E, Pointer, exp2, if_less, kernel, load, offset, scratch, share, splat, store, total
from ..target import LANES, PANEL, ROWS
from ..tiles import outer_tile, strided_tile


@kernel
def backward(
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
    d_out: Pointer,
    d_q: Pointer,
    partial: Pointer,
    rows: int,
    length: int,
    groups: int,
    repeat: int,
    entries: int,
    d: int,
) -> None:
    """The sink logits are not read: their share of each softmax is already in `stats`."""
    padded, cap = (d + LANES - 1) // LANES * LANES, from_bits(cap_bits)
    q_rows, d_out_rows = scratch(PANEL * padded), scratch(PANEL * padded)
    q_lanes, d_out_lanes, v = scratch(padded * PANEL), scratch(padded * PANEL), scratch(KEYS * padded)
    d_q_lanes, k = scratch((padded + ROWS) * PANEL), scratch(KEYS * padded + ROWS)  # the last tile may pass `padded`
    weights, d_scores = scratch(KEYS * PANEL), scratch(KEYS * PANEL)
    starts, ends = scratch(PANEL), scratch(PANEL)
    row_max, inverse_sum, delta = scratch(PANEL), scratch(PANEL), scratch(PANEL)
    scale, panels, buffer = LOG2_E / math.sqrt(d), (length * repeat + PANEL - 1) // PANEL, (entries + ROWS) * padded
    first_item, end_item = share(rows * groups * panels, 1, part, parts)
    for item in range(first_item, end_item):
        head, turn = item // panels, item % panels
        first = (panels - 1 - turn // 2 if turn % 2 else turn // 2) * PANEL  # early and late in turn, to even the work
        row, group = head // groups, head % groups
        d_keys, d_values = (
            offset(partial, (head + part) * 2 * buffer),
            offset(partial, ((head + part) * 2 + 1) * buffer),
        )
        if item == first_item or turn == 0:
            for i in range(0, 2 * buffer, LANES):
                store(d_keys, i, splat(0))

        filled = min(PANEL, length * repeat - first)
        real = real_queries(counts[row], length, repeat, first)
        vectors = (real + LANES - 1) // LANES
        oldest, end = panel_bounds(kv_end, kv_start, bounded, row * length, first, real, repeat, entries, starts, ends)
        for lane in range(vectors * LANES):
            own = first + min(lane, real - 1)
            start = query_start(row * length, own, group, repeat, q_stride, d)
            query, products = query_start(row * length, own, group, repeat, groups * repeat, 1), splat(0)
            for i in range(0, d, LANES):
                gradient = load(d_out, query * d + i, d - i)
                products += gradient * load(out, query * d + i, d - i)
                store(q_rows, lane * padded + i, load(q, start + i, d - i) * scale)
                store(d_out_rows, lane * padded + i, gradient)
            row_max[lane], inverse_sum[lane], delta[lane] = stats[2 * query], 1 / stats[2 * query + 1], total(products)
        to_lanes(q_rows, q_lanes, vectors, padded)
        to_lanes(d_out_rows, d_out_lanes, vectors, padded)
        for i in range(0, padded * PANEL, LANES):
            store(d_q_lanes, i, splat(0))

        for block in range(key_blocks(sinks, oldest, end)):
            key, count = key_block(block, sinks, oldest, end)
            copy_keys(offset(keys, (head * entries + key) * d), k, count, d, padded)
            copy_keys(offset(values, (head * entries + key) * d), v, count, d, padded)
            _scores(k, q_lanes, weights, count, vectors, d, padded)
            _scores(v, d_out_lanes, d_scores, count, vectors, d, padded)
            for lane in range(0, vectors * LANES, LANES):
                cap_scores(offset(weights, lane), count, PANEL, cap)
                mask_scores(offset(weights, lane), key, count, load(starts, lane), load(ends, lane), sinks)
                top, factor, mean = load(row_max, lane), load(inverse_sum, lane), load(delta, lane)
                for at in range(lane, count * PANEL, PANEL):
                    score = load(weights, at)
                    weight = exp2(score - top) * factor
                    store(weights, at, weight)
                    if cap:  # the slope of the tanh; a hidden score lies far outside the cap
                        slope = 1 - (score / cap) * (score / cap)
                        weight *= if_less(slope, 0, 0, slope)
                    store(d_scores, at, weight * (load(d_scores, at) - mean) * (1 / LOG2_E))  # of scores in base 2
                for j in range(count, (count + ROWS - 1) // ROWS * ROWS):  # the keys that only fill up a tile
                    store(weights, j * PANEL + lane, splat(0))
                    store(d_scores, j * PANEL + lane, splat(0))
            for i in range(0, d, ROWS):
                outer_tile(offset(k, i), 1, padded, d_scores, vectors, count, offset(d_q_lanes, i * PANEL), True)
            _add_to_keys(weights, d_out_rows, offset(d_values, key * padded), count, real, padded)
            _add_to_keys(d_scores, q_rows, offset(d_keys, key * padded), count, real, padded)

        from_lanes(d_q_lanes, q_rows, vectors, padded)
        for lane in range(filled):
            start = query_start(row * length, first + lane, group, repeat, groups * repeat * d, d)
            for i in range(0, d, LANES):
                store(d_q, start + i, load(q_rows, lane * padded + i) * scale if lane < real else splat(0), d - i)


@kernel
def _scores(block: Pointer, lanes: Pointer, out: Pointer, count: int, vectors: int, d: int, padded: int) -> None:
    """`out[key, query] = block[key] . lanes[:, query]`."""
    for j in range(0, count, ROWS):
        outer_tile(offset(block, j * padded), padded, 1, lanes, vectors, d, offset(out, j * PANEL), False)


@kernel
def _add_to_keys(factors: Pointer, rows: Pointer, out: Pointer, count: int, queries: int, padded: int) -> None:
    """`out[key] += sum over the queries of factors[key, query] * rows[query]`."""
    for i in range(0, padded, PANEL):
        vectors = min(PANEL, padded - i) // LANES
        for j in range(0, count, ROWS):
            target = offset(out, j * padded + i)
            strided_tile(
                offset(factors, j * PANEL), PANEL, 1, offset(rows, i), padded, vectors, queries, target, padded, True
            )


@kernel
def sum_partials(
    part: int,
    parts: int,
    partial: Pointer,
    d_keys: Pointer,
    d_values: Pointer,
    heads: int,
    panels: int,
    entries: int,
    d: int,
) -> None:
    """Add up the buffers that `backward` filled with as many `parts`. Threads split the entries."""
    padded = (d + LANES - 1) // LANES * LANES
    buffer = (entries + ROWS) * padded
    first, end = share(entries, 1, part, parts)
    for owner in range(parts):
        first_item, end_item = share(heads * panels, 1, owner, parts)
        if first_item == end_item:
            continue
        for head in range(first_item // panels, (end_item - 1) // panels + 1):
            source, add = offset(partial, (head + owner) * 2 * buffer), first_item > head * panels
            for entry in range(first, end):
                for i in range(0, d, LANES):
                    at = (head * entries + entry) * d + i
                    d_key, d_value = load(source, entry * padded + i), load(source, buffer + entry * padded + i)
                    if add:
                        d_key, d_value = d_key + load(d_keys, at, d - i), d_value + load(d_values, at, d - i)
                    store(d_keys, at, d_key, d - i)
                    store(d_values, at, d_value, d - i)
