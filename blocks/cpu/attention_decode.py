"""Attention for a few queries, as in decoding, where reading the cache takes most of the time.

The arguments are those of `attention.py`, except that a value is only the first `width` channels of its entry, and that
`sinks` must be zero. An *item* is one panel of queries with its key head. The blocks of keys of all items are numbered
in order, and each thread takes an equal run of them. So a thread may share its first item and its last with others.

For those it leaves each query's value, row max and row sum in `partial` [2 * parts, PANEL, width + 2], and the item's
number in `shared` [2 * parts], for `merge`. Even slots continue an item, odd ones begin one, and -1 marks the unused.
"""

from typing import NamedTuple

from .attention_op import STEP
from .attention_panels import HIDDEN, KEYS, panel_bounds, query_start, real_queries
from .attention_tiles import PAIR_SUMS, TILE, load_scores, restore_step, score_tile, store_step, value_tile
from .functions import from_bits, tanh
from .simd import (
    LOG2_E,
    Pointer,
    divide_up,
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
from .target import LANES, PANEL

_NO_MAX = HIDDEN / 2  # the row max before any key, below which a hidden key still gets no weight


class Queries(NamedTuple):
    q: Pointer  # [PANEL, stride]
    sums: Pointer  # [PANEL, stride], the weighted values so far
    stride: int
    starts: Pointer  # [PANEL]; with `ends`, the entries that each query sees
    ends: Pointer
    row_max: Pointer  # [PANEL], in base 2
    row_sums: Pointer  # [PANEL, LANES]; the lanes add up to the row sum
    pair_sums: Pointer  # [TILE, PAIR_SUMS]; this and the rest are temporaries of one tile
    weights: Pointer  # [TILE, KEYS]
    rescale: Pointer  # [TILE]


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
    scale_bits: int,
    out: Pointer,
    partial: Pointer,
    shared: Pointer,
    rows: int,
    length: int,
    groups: int,
    repeat: int,
    entries: int,
    d: int,
    width: int,
) -> None:
    stride, panels = divide_up(d, STEP) * STEP, divide_up(length * repeat, PANEL)
    starts, ends, row_max, row_sums = scratch(PANEL), scratch(PANEL), scratch(PANEL), scratch(PANEL * LANES)
    own_q, sums = scratch(PANEL * stride), scratch(PANEL * stride)
    pair_sums, weights, rescale = scratch(TILE * PAIR_SUMS), scratch(TILE * KEYS), scratch(TILE)
    queries = Queries(own_q, sums, stride, starts, ends, row_max, row_sums, pair_sums, weights, rescale)
    scale, cap = from_bits(scale_bits), from_bits(cap_bits)

    all_blocks = 0
    for panel in range(rows * panels):
        row, first = panel // panels, panel % panels * PANEL
        real = real_queries(counts[row], length, repeat, first)
        oldest, end = panel_bounds(kv_end, kv_start, bounded, row * length, first, real, repeat, entries, starts, ends)
        all_blocks += groups * _blocks(end - oldest)
    own_start, own_end = share(all_blocks, 1, part, parts)

    shared[2 * part] = shared[2 * part + 1] = -1
    blocks_before = 0
    for panel in range(rows * panels):
        row, first = panel // panels, panel % panels * PANEL
        token, real = row * length, real_queries(counts[row], length, repeat, first)
        oldest, end = panel_bounds(kv_end, kv_start, bounded, token, first, real, repeat, entries, starts, ends)
        blocks = _blocks(end - oldest)
        size = divide_up(end - oldest, blocks)  # the blocks are equal, so that each has the time to prefetch the next
        for group in range(groups):
            first_block, end_block = max(0, own_start - blocks_before), min(blocks, own_end - blocks_before)
            blocks_before += blocks
            if first_block >= end_block:
                continue

            for lane in range(real):
                query = offset(q, query_start(token, first + lane, group, repeat, q_stride, d))
                _start_query(queries, lane, query, scale, keys, d)
                if has_sink_logits and first_block == 0:  # a sink is a first key, whose value is zero
                    row_max[lane] = sink_logits[group * repeat + (first + lane) % repeat] * LOG2_E
                    row_sums[lane * LANES] = 1
            head = (row * groups + group) * entries
            for block in range(first_block, end_block if end > oldest else 0):
                key = oldest + block * size
                upcoming = size if block + 1 < blocks else entries + oldest - key  # or the next head's first block
                k, v = offset(keys, (head + key) * d), offset(values, (head + key) * d)
                _add_block(queries, real, k, v, key, min(size, end - key), upcoming, size, cap, d, width)

            is_whole, slot = end_block - first_block == blocks, 2 * part + (first_block == 0)
            if not is_whole:
                shared[slot] = panel * groups + group
            for lane in range(min(PANEL, length * repeat - first)):
                row_sum = total(load(row_sums, lane * LANES)) if lane < real else 0
                if is_whole:
                    result = offset(out, query_start(token, first + lane, group, repeat, groups * repeat, 1) * width)
                else:
                    result = offset(partial, (slot * PANEL + lane) * (width + 2))
                    result[width], result[width + 1] = row_max[lane] if lane < real else _NO_MAX, row_sum
                _store_value(result, offset(sums, lane * stride), row_sum, values, width)


@kernel
def _blocks(keys: int) -> int:
    """An item without keys still has a block, so that some thread writes its zeros."""
    return max(1, divide_up(keys, KEYS))


@kernel
def _start_query(queries: Queries, lane: int, q: Pointer, scale: float, keys: Pointer, d: int) -> None:
    for i in range(0, d, STEP):
        channel, at = min(i, d - STEP), lane * queries.stride + i
        repeated = i - channel  # the channels that the step before has covered
        low = if_less(lane_numbers(), repeated, 0, load(q, channel) * scale)
        high = if_less(lane_numbers(), repeated - LANES, 0, load(q, channel + LANES) * scale)
        store_step(queries.q, at, keys, low, high)
        store_step(queries.sums, at, keys, 0, 0)
    queries.row_max[lane] = _NO_MAX
    store(queries.row_sums, lane * LANES, splat(0))


@kernel
def _add_block(
    queries: Queries,
    real: int,
    k: Pointer,
    v: Pointer,
    key: int,
    count: int,
    upcoming: int,
    upcoming_count: int,
    cap: float,
    d: int,
    width: int,
) -> None:
    """Read `count` entries, of which the first is number `key`. Prefetch the block that lies `upcoming` entries on."""
    tiles, stride = divide_up(real, TILE), queries.stride
    portion = divide_up(upcoming_count * d, 2 * tiles)  # what each call of a tile prefetches, of keys and of values
    key_pace = divide_up(2 * portion, divide_up(count, 2) * divide_up(d, STEP))
    value_pace = divide_up(2 * portion, divide_up(count, 2) * divide_up(width, STEP))
    for tile in range(tiles):
        first, end = share(real, 1, tile, tiles)
        q, sums, size = offset(queries.q, first * stride), offset(queries.sums, first * stride), end - first
        at = upcoming * d + 2 * tile * portion
        score_tile(k, d, count, q, stride, size, queries.pair_sums, (offset(k, at), offset(v, at)), key_pace)
        for number in range(size):
            _weigh(queries, first + number, number, key, count, cap)
        rest = offset(k, at + portion), offset(v, at + portion)
        value_tile(v, d, width, count, queries.weights, queries.rescale, size, sums, stride, rest, value_pace)


@kernel
def _weigh(queries: Queries, lane: int, number: int, key: int, count: int, cap: float) -> None:
    """One step of a query's online softmax, from its scores to its weights. It has this `number` in its tile."""
    pair_sums, weights = offset(queries.pair_sums, number * PAIR_SUMS), offset(queries.weights, number * KEYS)
    low, high = splat(queries.starts[lane] - key), splat(min(queries.ends[lane] - key, count))
    old_max = maxima = splat(queries.row_max[lane])
    entry = lane_numbers()
    for j in range(0, count, LANES):
        score = load_scores(pair_sums, j)
        if cap:
            score = tanh(score * (1 / cap)) * cap
        score = if_less(entry, high, if_less(entry, low, HIDDEN, score), HIDDEN)
        store(weights, j, score)
        maxima, entry = if_less(maxima, score, score, maxima), entry + LANES
    row_max = largest(maxima)
    rescale = exp2(old_max - row_max)
    row_sums = load(queries.row_sums, lane * LANES) * rescale
    for j in range(0, count, LANES):
        weight = exp2(load(weights, j) - row_max)
        store(weights, j, weight)
        row_sums += weight
    store(queries.row_sums, lane * LANES, row_sums)
    queries.row_max[lane], queries.rescale[number] = row_max, largest(rescale)


@kernel
def _store_value(out: Pointer, sums: Pointer, row_sum: float, values: Pointer, width: int) -> None:
    """The attended value, or zeros if the query saw no key."""
    for i in range(0, width, STEP):
        if row_sum == 0:
            store_step(out, min(i, width - STEP), values, 0, 0)
        else:
            restore_step(out, min(i, width - STEP), values, sums, i, 1 / row_sum)


@kernel
def merge(
    part: int,
    parts: int,
    partial: Pointer,
    shared: Pointer,
    slots: int,
    out: Pointer,
    length: int,
    groups: int,
    repeat: int,
    width: int,
) -> None:
    """Combine the results for the items that threads shared. Threads split each item's queries."""
    panels, slot_size = divide_up(length * repeat, PANEL), PANEL * (width + 2)
    factors = scratch(slots)
    for begun in range(1, slots, 2):
        item, stop = shared[begun], begun
        if item < 0:
            continue
        while stop < slots and shared[stop] <= item:
            stop += 1
        row, first, group = item // groups // panels, item // groups % panels * PANEL, item % groups
        first_lane, end_lane = share(min(PANEL, length * repeat - first), 1, part, parts)
        for lane in range(first_lane, end_lane):
            pieces, row_max, row_sum = offset(partial, lane * (width + 2)), _NO_MAX, 0.0
            for slot in range(begun, stop):
                if shared[slot] == item:
                    row_max = max(row_max, pieces[slot * slot_size + width])
            for slot in range(begun, stop):
                if shared[slot] == item:
                    stats = offset(pieces, slot * slot_size + width)
                    factors[slot] = largest(exp2(splat(stats[0] - row_max))) * stats[1]
                    row_sum += factors[slot]
            result = offset(out, query_start(row * length, first + lane, group, repeat, groups * repeat, 1) * width)
            for i in range(0, width, LANES):
                channel, value = min(i, width - LANES), splat(0)
                for slot in range(begun, stop):
                    if shared[slot] == item:
                        value += load(pieces, slot * slot_size + channel) * factors[slot]
                store(result, channel, value / max(row_sum, 1))  # only a query that saw no key has a sum below one
