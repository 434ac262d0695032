"""Flash attention: the kernel reads the filled part of the cache, a block of keys at a time, with an online softmax.

q is [B * T, H, d] with rows `q_stride` apart, keys and values are [B, G, S, d], and out is [B * T, H, d]. `repeat` is
H / G. `kv_start` counts only if `bounded`, and hides none of the first `sinks` entries. Scores are kept in base 2,
and so is their soft cap, which is zero if there is none.
"""

import math

from .attention_panels import KEYS, copy_keys, key_block, key_blocks, panel_bounds, query_start, real_queries
from .functions import from_bits
from .helping import NO_ITEM, next_item
from .online_softmax import add_keys, finish_panel, panel_at, panel_size, start_panel, store_result, whole_vectors
from .ops import MAX_SCRATCH_SIZE
from .simd import LOG2_E, Pointer, divide_up, kernel, offset, scratch, share
from .target import LANES, PANEL, ROWS

_TOGETHER = 8  # the most panels that read one float32 copy of a block of keys
_MOST_ITEMS = 8  # for each part; an item is a run of panels, and finding it takes a pass over all of them


@kernel
def many_queries(
    part: int,
    parts: int,
    claims: Pointer,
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
    padded, size, together = whole_vectors(d), panel_size(d, d), min(_TOGETHER, 2 * MAX_SCRATCH_SIZE // d)
    memory, k, v = scratch(together * size), scratch(KEYS * padded), scratch(KEYS * padded + ROWS)
    scale, cap, panels = LOG2_E / math.sqrt(d), from_bits(cap_bits), divide_up(length * repeat, PANEL)
    items = max(1, min(_MOST_ITEMS, rows * groups * panels // (2 * together * parts)))
    item, at, stop = NO_ITEM, 0, 0
    while True:
        if at == stop:
            item = next_item(claims, part, parts, items, item)
            if item == NO_ITEM:
                return
            at, stop = _own_panels(item, items * parts, kv_end, counts, kv_start, bounded, rows, length, groups, repeat)
            continue
        head, first_panel = at // panels, at % panels
        row, group, taken = head // groups, head % groups, min(together, panels - first_panel, stop - at)
        token, oldest, end = row * length, entries, 0
        at += taken
        for number in range(taken):
            panel, first = panel_at(offset(memory, number * size), d, d), (first_panel + number) * PANEL
            real = real_queries(counts[row], length, repeat, first)
            low, high = panel_bounds(
                kv_end, kv_start, bounded, token, first, real, repeat, entries, panel.starts, panel.ends
            )
            panel.reach[0], panel.reach[1] = low, high
            oldest, end = min(oldest, low) if real else oldest, max(end, high)
            queries = offset(q, token * q_stride + group * repeat * d)
            start_panel(panel, queries, q_stride, first, real, repeat, scale, d, d)
            for lane in range(real if has_sink_logits else 0):  # a sink is a first key, whose value is zero
                panel.row_max[lane] = sink_logits[group * repeat + (first + lane) % repeat] * LOG2_E
                panel.row_sum[lane] = 1

        for block in range(key_blocks(sinks, oldest, end) if end else 0):
            key, count = key_block(block, sinks, oldest, end)
            copy_keys(offset(keys, (head * entries + key) * d), k, count, d, padded)
            copy_keys(offset(values, (head * entries + key) * d), v, count, d, padded)
            for number in range(taken):
                panel, first = panel_at(offset(memory, number * size), d, d), (first_panel + number) * PANEL
                vectors = divide_up(real_queries(counts[row], length, repeat, first), LANES)
                skipped = 0 if key < sinks else max(0, int(panel.reach[0]) - key) // ROWS * ROWS
                seen = min(count, int(panel.reach[1]) - key) - skipped
                if seen > 0:
                    own_k, own_v = offset(k, skipped * padded), offset(v, skipped * padded)
                    add_keys(panel, vectors, own_k, own_v, padded, key + skipped, seen, sinks, cap, d, d)

        for number in range(taken):
            panel, first = panel_at(offset(memory, number * size), d, d), (first_panel + number) * PANEL
            real = real_queries(counts[row], length, repeat, first)
            finish_panel(panel, divide_up(real, LANES), d)
            for lane in range(min(PANEL, length * repeat - first)):
                query = query_start(token, first + lane, group, repeat, groups * repeat, 1)
                attends = lane < real and panel.ends[lane] > 0
                store_result(panel, lane, attends, offset(out, query * d), d)
                if keeps_stats:
                    stats[2 * query] = panel.row_max[lane] if attends else 0
                    stats[2 * query + 1] = panel.row_sum[lane] if attends else 1


@kernel
def _own_panels(
    part: int,
    parts: int,
    kv_end: Pointer,
    counts: Pointer,
    kv_start: Pointer,
    bounded: int,
    rows: int,
    length: int,
    groups: int,
    repeat: int,
) -> tuple[int, int]:
    """This part's run of the panels of all key heads. Late panels see more keys, and count for more."""
    panels, first_item, end_item, own_start, own_end = divide_up(length * repeat, PANEL), 0, 0, 0, 0
    for _ in range(2):  # the first pass only adds up the work
        work = 0
        for item in range(rows * groups * panels):
            row, first = item // panels // groups, item % panels * PANEL
            keys, real = 0, real_queries(counts[row], length, repeat, first)
            if real:
                last = row * length + (first + real - 1) // repeat
                keys = max(0, kv_end[last] - (kv_start[last] if bounded else 0))
            cost = 1 + (keys + KEYS // 4) * divide_up(real, LANES)  # starting and finishing count as a few keys
            first_item += work + cost // 2 < own_start
            end_item += work + cost // 2 < own_end
            work += cost
        own_start, own_end = share(work, 1, part, parts)
    return first_item, end_item
