"""A panel of queries that reads keys a block at a time, keeping a running maximum and sum for its softmax.

`attention_panels.py` describes panels. d is the size of a query and a key, and `width` that of a value.
"""

from typing import NamedTuple

from .attention_panels import HIDDEN, KEYS, cap_scores, from_lanes, mask_scores, query_start, to_lanes
from .simd import Pointer, exp2, if_less, kernel, load, offset, splat, store
from .target import LANES, PANEL, ROWS
from .tiles import outer_tile


class Panel(NamedTuple):
    q: Pointer  # [d, PANEL]
    sums: Pointer  # [width, PANEL], the weighted values so far
    scores: Pointer  # [KEYS, PANEL]
    staging: Pointer  # the queries on their way in, and the sums on their way out, each as a padded row
    starts: Pointer  # [PANEL]; with `ends`, the entries that each query sees
    ends: Pointer
    row_max: Pointer  # [PANEL], in base 2
    row_sum: Pointer
    reach: Pointer  # [2], the range of entries that covers all the queries


@kernel
def whole_vectors(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@kernel
def panel_size(d: int, width: int) -> int:
    return (3 * whole_vectors(max(d, width)) + ROWS + KEYS + 5) * PANEL


@kernel
def panel_at(memory: Pointer, d: int, width: int) -> Panel:
    size = whole_vectors(max(d, width)) * PANEL
    scores = offset(memory, 2 * size + ROWS * PANEL)  # the last tile of the sums may pass `width`
    starts = offset(scores, KEYS * PANEL + size)
    ends, row_max, row_sum = offset(starts, PANEL), offset(starts, 2 * PANEL), offset(starts, 3 * PANEL)
    sums, staging, reach = offset(memory, size), offset(scores, KEYS * PANEL), offset(starts, 4 * PANEL)
    return Panel(memory, sums, scores, staging, starts, ends, row_max, row_sum, reach)


@kernel
def start_panel(
    panel: Panel, q: Pointer, q_stride: int, first: int, real: int, repeat: int, scale: float, d: int, width: int
) -> None:
    """Take `real` queries from number `first` on. `q` points at the row's first query of this key head."""
    vectors, padded = (real + LANES - 1) // LANES, whole_vectors(d)
    for lane in range(vectors * LANES):
        panel.row_max[lane], panel.row_sum[lane] = HIDDEN, 0
        start = query_start(0, first + min(lane, real - 1), 0, repeat, q_stride, d)
        for i in range(0, d, LANES):
            store(panel.staging, lane * padded + i, load(q, start + i, d - i) * scale)
    to_lanes(panel.staging, panel.q, vectors, padded)
    for i in range(0, whole_vectors(width) * PANEL if real else 0, LANES):
        store(panel.sums, i, splat(0))


@kernel
def add_keys(
    panel: Panel,
    vectors: int,
    k: Pointer,
    v: Pointer,
    stride: int,
    key: int,
    count: int,
    sinks: int,
    cap: float,
    d: int,
    width: int,
) -> None:
    """Read `count` float32 keys and values, `stride` apart, of which the first is entry `key`.

    Whole tiles are read: up to ROWS more keys, and ROWS more channels of the last value. What those hold is ignored.
    """
    scores, sums = panel.scores, panel.sums
    for j in range(0, count, ROWS):
        outer_tile(offset(k, j * stride), stride, 1, panel.q, vectors, d, offset(scores, j * PANEL), False)
    for lane in range(0, vectors * LANES, LANES):
        cap_scores(offset(scores, lane), count, PANEL, cap)
        mask_scores(offset(scores, lane), key, count, load(panel.starts, lane), load(panel.ends, lane), sinks)
        old_max = new_max = load(panel.row_max, lane)
        for j in range(count):
            score = load(scores, j * PANEL + lane)
            new_max = if_less(new_max, score, score, new_max)
        rescale, block_sum = exp2(old_max - new_max), splat(0)
        for j in range(count):
            weight = exp2(load(scores, j * PANEL + lane) - new_max)
            store(scores, j * PANEL + lane, weight)
            block_sum += weight
        store(panel.row_max, lane, new_max)
        store(panel.row_sum, lane, load(panel.row_sum, lane) * rescale + block_sum)
        for i in range(width):
            store(sums, i * PANEL + lane, load(sums, i * PANEL + lane) * rescale)
    for i in range(0, width, ROWS):
        outer_tile(offset(v, i), 1, stride, scores, vectors, count, offset(sums, i * PANEL), True)


@kernel
def finish_panel(panel: Panel, vectors: int, width: int) -> None:
    """Move the sums to `staging`, for `store_result`."""
    from_lanes(panel.sums, panel.staging, vectors, whole_vectors(width))


@kernel
def store_result(panel: Panel, lane: int, attends: bool, out: Pointer, width: int) -> None:
    """One query's attended value; zeros unless it `attends`."""
    for i in range(0, width, LANES):
        value = load(panel.staging, lane * whole_vectors(width) + i) / panel.row_sum[lane] if attends else splat(0)
        store(out, i, value, width - i)
