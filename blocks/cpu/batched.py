"""Products for batches too small to fill a panel, and with quantised weights for all larger ones too.

`matmul.py` describes the plan. Each lane of a vector is one row of the weights, and each input value is broadcast to
all lanes. So any number of pairs fills the vectors, and no sum has to be added up across lanes. The LANES rows of one
vector are a *run*. Two runs at a time are *staged* for all pairs: transposed and unpacked into the first-level cache.
"""

from typing import NamedTuple

from .batched_tiles import SCALES_AT_ONCE, group_sizes, multiply_staged, stage, transpose_scales
from .epilogue import Epilogue, columns, finish
from .integers import has_group_scales
from .matmul import sorted_pairs
from .simd import Pointer, divide_up, fetch, kernel, load, offset, per_line, scratch, share, total
from .target import LANES

_STAGED_VECTORS = 384
_MOST_PAIRS = 256  # in one pass over the weights; their inputs wait in the second-level cache


class Run(NamedTuple):
    w: Pointer  # its first row
    scales: Pointer  # that row's, for int4
    rows: int  # the first LANES of them count


class Scratch(NamedTuple):
    """Room for two runs. In each array, their vectors alternate."""

    staged: Pointer
    scales: Pointer  # a vector for each staged group
    sums: Pointer  # a vector for each pair


@kernel
def multiply(
    part: int,
    parts: int,
    plan: Pointer,
    experts: int,
    x: Pointer,
    w: Pointer,
    group_scales: Pointer,
    k: int,
    *last: Pointer,
) -> None:
    """Threads split the outputs. `group_scales` is read only for int4.

    The two runs are neighbours, or if the product is gated, the same outputs in each half of the matrix.
    """
    epilogue, (order, inputs) = Epilogue(*last), sorted_pairs(plan, experts)
    outputs, halves, (depth, elements, _, _) = epilogue.outputs, epilogue.halves, group_sizes(w, x)
    memory = Scratch(
        scratch(_STAGED_VECTORS * LANES), scratch(_STAGED_VECTORS * LANES // 8), scratch(_MOST_PAIRS * 2 * LANES)
    )
    (first, end), groups = share(outputs, LANES, part, parts), k // depth
    stride, width, apart = groups * elements, 2 * LANES // halves, outputs if halves == 2 else LANES

    for expert in range(experts if first < end else 0):
        for start in range(plan[expert], plan[expert + 1], _MOST_PAIRS):
            pairs, matrix = min(plan[expert + 1] - start, _MOST_PAIRS), expert * halves * outputs
            _fetch_runs(w, matrix + first, apart, stride)
            _fetch_runs(group_scales, matrix + first, apart, groups if has_group_scales(w) else 0)
            for number in range(divide_up(end - first, width)):
                output = first + number * width
                row, shift = matrix + output, apart if halves == 2 or output + LANES < end else 0
                left = Run(offset(w, row * stride), offset(group_scales, row * groups), end - output)
                right_rows = left.rows if halves == 2 else left.rows - shift
                right = Run(offset(left.w, shift * stride), offset(left.scales, shift * groups), right_rows)
                upcoming = width if output + width < end else 0
                _fetch_runs(group_scales, row + upcoming, apart, groups if has_group_scales(w) else 0)
                ahead = offset(left.w, upcoming * stride)
                _multiply_runs(left, right, groups, x, offset(inputs, start), pairs, memory, ahead, apart * stride)

                for side in range(min(2 // halves, divide_up(end - output, LANES))):
                    these = columns(epilogue, expert, output + side * LANES, end - output - side * LANES)
                    for pair in range(pairs):
                        sums = offset(memory.sums, 2 * pair * LANES)
                        finish(epilogue, these, order[start + pair], load(sums, side * LANES), load(sums, LANES))


@kernel
def _multiply_runs(
    left: Run,
    right: Run,
    groups: int,
    x: Pointer,
    inputs: Pointer,
    pairs: int,
    memory: Scratch,
    ahead: Pointer,
    apart: int,
) -> None:
    """Leave the products in `memory.sums`, and meanwhile prefetch the next two runs: at `ahead`, and `apart` from it.

    The prefetches are spread evenly, so that memory is busy for as long as the multipliers are.
    """
    _, elements, operands, tile = group_sizes(left.w, x)
    room = _STAGED_VECTORS if pairs > 8 else _STAGED_VECTORS // 2  # with few, prefetched weights need the cache more
    blocks = divide_up(groups, room // (2 * operands))
    step = divide_up(LANES * elements, divide_up(pairs, tile) + 1)  # staging counts as one more tile
    for block in range(blocks):
        first, end = share(groups, 4, block, blocks)  # so that only the last has a part of a vector
        cursor = offset(ahead, first * LANES * elements)
        for side in range(2):
            run, staged = right if side else left, offset(memory.staged, side * LANES)
            if has_group_scales(run.w):
                scales = offset(memory.scales, side * LANES)
                _transpose_scales(offset(run.scales, first), groups, run.rows, end - first, scales)
            weights, own = offset(run.w, first * elements), offset(cursor, side * apart)
            stage(weights, x, groups * elements, run.rows, end - first, staged, own, step)
        done = 0
        while done < pairs:
            cursor, size = offset(cursor, (end - first) * step), _tile_size(pairs - done, tile)
            sums, own_inputs = offset(memory.sums, done * 2 * LANES), offset(inputs, done)
            multiply_staged(
                cursor, apart, step, memory.staged, memory.scales, x, own_inputs, size, first, end - first, sums
            )
            done += size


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
