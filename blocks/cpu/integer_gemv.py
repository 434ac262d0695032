"""Products of quantised weights with a few pairs to an expert, which are bound by memory. See `matmul.py` for the plan.

Memory is read fastest in order. So a *run* of LANES rows is taken as one sequence of groups, LANES at a time, with one
in each lane, and a vector may hold the end of one row and the start of the next. Rows must have at least LANES groups.
The input is stored in lines, as `integers.py` describes.
"""

from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import integers
from .epilogue import Epilogue, columns, finish
from .matmul import sorted_pairs
from .simd import (
    FLOAT16,
    FLOATS,
    I32,
    I64,
    INT,
    WORDS,
    Pointer,
    broadcast,
    divide_up,
    kernel,
    lane_sums,
    offset,
    prefetch,
    primitive,
    read,
    scratch,
    share,
    vector,
    write,
)
from .target import GEMV_PAIRS, GEMV_PREFETCH, GEMV_STREAMS, LANES

_SQUARE = LANES * LANES  # a vector of sums for each row of a run


@kernel
def gemv(
    part: int,
    parts: int,
    plan: Pointer,
    experts: int,
    x: Pointer,
    line: int,
    floats: Pointer,
    floats_stride: int,
    unrounded: int,
    w: Pointer,
    group_scales: Pointer,
    k: int,
    *last: Pointer,
) -> None:
    """Threads split the outputs, of which there must be at least LANES. `group_scales` is read only for int4.

    A thread reads several streams at once: equal segments of its outputs, and if gated, those in both halves.
    If `unrounded` is not zero, each thread first rounds that many rows of `floats`, into its own part of x.
    """
    epilogue, (order, inputs) = Epilogue(*last), sorted_pairs(plan, experts)
    outputs, halves, sums = epilogue.outputs, epilogue.halves, scratch((GEMV_PAIRS * GEMV_STREAMS + 1) * _SQUARE)
    (first, end), segments = share(outputs, LANES, part, parts), GEMV_STREAMS // halves
    segment = divide_up(end - first, segments * LANES) * LANES
    depth = integers.group_depth(w)
    x = offset(x, part * unrounded * (depth // 4 + 2) * line)
    integers.quantize(0, 1, floats, floats_stride, unrounded, k // depth, w, x, line)
    for expert in range(experts):
        start, stop, matrix = plan[expert], plan[expert + 1], expert * halves * outputs
        for output in range(first, first + segment if stop > start else first, LANES):
            # A run that would pass the end starts earlier, and its first rows are computed in vain.
            a, b = min(output, end - LANES), min(output + segment, end - LANES)
            if halves == 2:
                rows = a, a + outputs, b, b + outputs
            else:
                rows = a, b, min(output + 2 * segment, end - LANES), min(output + 3 * segment, end - LANES)
            for at in range(start, stop, GEMV_PAIRS):
                pairs = min(GEMV_PAIRS, stop - at)
                _multiply_runs(w, group_scales, k, matrix, rows, x, line, offset(inputs, at), pairs, sums)
                for number in range(min(segments, divide_up(end - output, segment))):
                    wanted = output + number * segment
                    these, skipped = columns(epilogue, expert, wanted, end - wanted), max(0, wanted + LANES - end)
                    for pair in range(pairs):
                        own = offset(sums, (pair * GEMV_STREAMS + number * halves) * _SQUARE + skipped * LANES)
                        totals = _row_totals(own)
                        second = _row_totals(offset(own, _SQUARE)) if halves == 2 else totals
                        finish(epilogue, these, order[at + pair], totals, second)


@primitive(vector, None)
def _row_totals(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    return lane_sums(builder, [read(builder, sums, types.float32, I64(row * LANES)) for row in range(LANES)])[0]


@primitive(types.none, None, None, INT, INT, None, None, INT, None, INT, None)
def _multiply_runs(
    builder: ir.IRBuilder,
    w: ir.Value,
    scales: ir.Value,
    k: ir.Value,
    matrix: ir.Value,
    rows: ir.Value,
    x: ir.Value,
    line: ir.Value,
    inputs: ir.Value,
    pairs: ir.Value,
    sums: ir.Value,
) -> None:
    """Multiply the runs that start at these `rows` past `matrix`. `sums` is [pairs, GEMV_STREAMS, LANES, LANES]."""
    is_int4, (depth, size) = integers.is_int4(w), integers.group_size(w)
    groups = builder.udiv(k, I64(depth))
    starts = [builder.mul(builder.add(matrix, row), groups) for row in cgutils.unpack_tuple(builder, rows)]

    def read_weights(group: ir.Value) -> tuple[list[ir.Value], ir.Value | None]:
        source, own_scales = builder.gep(w, [builder.mul(group, I64(size))]), builder.gep(scales, [group])
        for ahead in range(GEMV_PREFETCH, GEMV_PREFETCH + LANES * size, 64):
            prefetch(builder, builder.gep(source, [I64(ahead)]), locality=3)
        if is_int4:
            prefetch(builder, builder.gep(own_scales, [I64(GEMV_PREFETCH // size)]), locality=3)
        words = integers.read_groups(builder, source, size // 4, None)
        return integers.unpack(builder, w, words), read(builder, own_scales, FLOAT16, I64(0)) if is_int4 else None

    def emit(count: int) -> None:
        own_x = [builder.gep(x, [builder.load(builder.gep(inputs, [I64(pair)]))]) for pair in range(count)]
        keys = list(product(range(count), range(GEMV_STREAMS)))
        cells = {key: cgutils.alloca_once_value(builder, FLOATS(None)) for key in keys}
        column, out = cgutils.alloca_once_value(builder, I64(0)), cgutils.alloca_once_value(builder, sums)
        with cgutils.for_range(builder, groups) as loop:
            first, products = builder.load(column), {}  # the first lane's group, counted within its row
            for stream in range(GEMV_STREAMS):
                weights, weight_scale = read_weights(builder.add(starts[stream], builder.mul(loop.index, I64(LANES))))
                for pair in range(count):
                    places = (builder.add(first, builder.mul(line, I64(i))) for i in range(len(weights) + 2))
                    *values, total, scale = (read(builder, own_x[pair], x.kind.dtype, place) for place in places)
                    for weight, value in zip(weights, values, strict=True):
                        total = integers.add_products(builder, weight, value, total)
                    factor = scale if weight_scale is None else builder.fmul(scale, weight_scale)
                    products[pair, stream] = builder.fmul(integers.to_float(builder, total, scale), factor)

            left = builder.sub(groups, first)
            with builder.if_else(builder.icmp_signed(">", left, I64(LANES))) as (within_row, at_its_end):
                with within_row:
                    for key, cell in cells.items():
                        builder.store(builder.fadd(builder.load(cell), products[key]), cell)
                    builder.store(builder.add(first, I64(LANES)), column)
                with at_its_end:
                    lanes, row_sums = WORDS(list(range(LANES))), builder.load(out)
                    in_row = builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(left, I32)))
                    for number, (key, cell) in enumerate(cells.items()):
                        total = builder.fadd(builder.load(cell), builder.select(in_row, products[key], FLOATS(None)))
                        write(builder, row_sums, I64(number * _SQUARE), total)
                        builder.store(builder.select(in_row, FLOATS(None), products[key]), cell)
                    builder.store(builder.sub(I64(LANES), left), column)
                    builder.store(builder.gep(row_sums, [I64(LANES)]), out)

    for count in range(1, GEMV_PAIRS + 1):
        with builder.if_then(builder.icmp_signed("==", pairs, I64(count))):
            emit(count)
