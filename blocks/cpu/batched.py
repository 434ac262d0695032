"""Products for batches too small to fill a panel, and with quantised weights for all larger ones too.

`matmul.py` describes the plan. Each lane of a vector is one row of the weights, and each input value is broadcast to
all lanes. So any number of pairs fills the vectors, and no sum has to be added up across lanes. The LANES rows of one
vector are a *run*. Two runs at a time are *staged* for all pairs: transposed and unpacked into the first-level cache.
"""

from typing import NamedTuple

from .batched_tiles import SCALES_AT_ONCE, group_sizes, multiply_staged, stage, transpose_scales
from .epilogue import Epilogue, columns, fetch_outputs, finish
from .helping import NO_ITEM, blocks_per_part, next_item
from .integers import has_group_scales
from .matmul import sorted_pairs
from .simd import Pointer, divide_up, fetch, kernel, load, offset, per_line, scratch, share, total
from .target import LANES

_STAGED_VECTORS = 384
_MOST_PAIRS = 256  # in one pass over the weights; their inputs wait in the second-level cache


class Runs(NamedTuple):
    """Two runs: neighbours, or if the product is gated, the same outputs in each half of the matrix."""

    w: Pointer  # the first one's first row
    scales: Pointer  # that row's, for int4
    groups: int  # in a row
    apart: int  # the rows from the first run to the second; zero if there is no second
    upcoming: int  # the rows from these two runs to the next two, which are prefetched meanwhile; negative when helping
    expert: int
    output: int  # the first one's first
    outputs: int  # from there to the end of the thread's share


class Pairs(NamedTuple):
    """Some of the pairs of one expert, as the plan lists them."""

    order: Pointer
    inputs: Pointer
    size: int


class Scratch(NamedTuple):
    """Room for two runs. In each array, their vectors alternate."""

    staged: Pointer
    scales: Pointer  # a vector for each staged group
    sums: Pointer  # a vector for each pair


@kernel
def multiply(
    part: int,
    parts: int,
    claims: Pointer,
    plan: Pointer,
    experts: int,
    x: Pointer,
    w: Pointer,
    group_scales: Pointer,
    k: int,
    *last: Pointer,
) -> None:
    """Parts split the outputs, and an item is two runs for one pass of pairs. `group_scales` is read only for int4."""
    epilogue, (order, inputs) = Epilogue(*last), sorted_pairs(plan, experts)
    outputs, halves, (depth, elements, _, _) = epilogue.outputs, epilogue.halves, group_sizes(w, x)
    staged, sums = scratch(_STAGED_VECTORS * LANES), scratch(_MOST_PAIRS * 2 * LANES)
    memory, groups = Scratch(staged, scratch(_STAGED_VECTORS * LANES // 8), sums), k // depth
    stride, scale_stride = groups * elements, groups if has_group_scales(w) else 0
    width, apart = 2 * LANES // halves, outputs if halves == 2 else LANES
    per_pass, items = blocks_per_part(outputs, width, parts), 0
    for expert in range(experts):
        items += _passes(plan, expert) * per_pass

    item, expert, passes_before, prefetched = NO_ITEM, 0, 0, -1
    while True:
        item = next_item(claims, part, parts, items, item)
        if item == NO_ITEM:
            return
        owner, own_pass = item // items, item % items // per_pass
        while own_pass >= passes_before + _passes(plan, expert):
            expert, passes_before = expert + 1, passes_before + _passes(plan, expert)
        while own_pass < passes_before:
            expert, passes_before = expert - 1, passes_before - _passes(plan, expert - 1)
        first, end = share(outputs, LANES, owner, parts)
        output, start = first + item % per_pass * width, plan[expert] + (own_pass - passes_before) * _MOST_PAIRS
        if output >= end:
            continue
        row, upcoming = expert * halves * outputs + output, width if owner == part else -width
        upcoming = upcoming if first <= output + upcoming < end else 0
        if row != prefetched:
            _fetch_runs(w, row, apart, stride)
            _fetch_runs(group_scales, row, apart, scale_stride)
        prefetched = row + upcoming
        _fetch_runs(group_scales, prefetched, apart, scale_stride)
        weights, scales = offset(w, row * stride), offset(group_scales, row * scale_stride)
        second = apart if halves == 2 or output + LANES < end else 0
        runs = Runs(weights, scales, groups, second, upcoming, expert, output, end - output)
        pairs = Pairs(offset(order, start), offset(inputs, start), min(plan[expert + 1] - start, _MOST_PAIRS))
        _multiply_runs(runs, x, pairs, memory, epilogue)


@kernel
def _passes(plan: Pointer, expert: int) -> int:
    """How often the expert's weights are read."""
    return divide_up(plan[expert + 1] - plan[expert], _MOST_PAIRS)


@kernel
def _multiply_runs(runs: Runs, x: Pointer, pairs: Pairs, memory: Scratch, epilogue: Epilogue) -> None:
    """A block of the depth at a time. Prefetches are spread evenly, so that memory and the multipliers overlap."""
    (_, elements, operands, tile), (staged, scales, all_sums) = group_sizes(runs.w, x), memory
    room = _STAGED_VECTORS if pairs.size > 8 else _STAGED_VECTORS // 2  # with few, prefetched weights need the cache
    blocks, stride = divide_up(runs.groups, room // (2 * operands)), runs.groups * elements
    step = divide_up(LANES * elements, divide_up(pairs.size, tile) + 1)  # staging counts as one more tile
    are_neighbours = epilogue.halves == 1 and runs.apart > 0
    shift, apart = LANES if are_neighbours else 0, runs.apart * stride  # to the second run's outputs, and its weights

    for block in range(blocks):
        first, end = share(runs.groups, 4, block, blocks)  # so that only the last block ends within a vector
        ahead, count = offset(runs.w, runs.upcoming * stride + first * LANES * elements), end - first
        for side in range(2):
            row, rows, own = side * runs.apart, runs.outputs - side * shift, side * LANES
            if has_group_scales(runs.w):
                stored = offset(runs.scales, row * runs.groups + first)
                _transpose_scales(stored, runs.groups, rows, count, offset(scales, own))
            weights = offset(runs.w, row * stride + first * elements)
            stage(weights, x, stride, rows, count, offset(staged, own), offset(ahead, side * apart), step)

        done = 0
        while done < pairs.size:
            ahead, size = offset(ahead, count * step), _tile_size(pairs.size - done, tile)
            sums, inputs = offset(all_sums, done * 2 * LANES), offset(pairs.inputs, done)
            later = offset(inputs, size) if done + 2 * size <= pairs.size else pairs.inputs
            for pair in range(size if end == runs.groups else 0):
                fetch_outputs(epilogue, pairs.order[done + pair], runs.output, LANES + shift)
            multiply_staged(ahead, apart, step, staged, scales, x, inputs, later, size, first, count, sums)
            done += size

    for side in range(2 if are_neighbours else 1):
        these = columns(epilogue, runs.expert, runs.output + side * LANES, runs.outputs - side * LANES)
        for pair in range(pairs.size):
            sums = offset(all_sums, 2 * pair * LANES)
            finish(epilogue, these, pairs.order[pair], load(sums, side * LANES), load(sums, LANES))


@kernel
def _tile_size(pairs: int, largest: int) -> int:
    """The next tile of this many remaining pairs. Those below the largest are powers of two."""
    if pairs >= largest and (largest, pairs) != (6, 8):  # a last tile of two would leave the multipliers waiting
        return largest
    return 4 if pairs >= 4 else min(pairs, 2)


@kernel
def _transpose_scales(scales: Pointer, stride: int, rows: int, count: int, out: Pointer) -> None:
    """Write a vector of the rows' scales for each of `count` groups."""
    if count >= SCALES_AT_ONCE:
        for start in range(0, count, SCALES_AT_ONCE):
            group = min(start, count - SCALES_AT_ONCE)
            transpose_scales(offset(scales, group), stride, rows, offset(out, group * 2 * LANES))
    else:
        for group in range(count):
            for row in range(LANES):
                out[group * 2 * LANES + row] = total(load(scales, min(row, rows - 1) * stride + group, 1))


@kernel
def _fetch_runs(matrix: Pointer, row: int, apart: int, stride: int) -> None:
    for i in range(0, LANES * stride, per_line(matrix)):
        fetch(matrix, row * stride + i)
        fetch(matrix, (row + apart) * stride + i)
