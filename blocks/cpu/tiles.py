"""The inner loops of matrix products. Python's loops unroll them here, so that the sums stay in registers."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .simd import (
    BFLOAT16,
    FLOATS,
    I32,
    I64,
    INT,
    PAIR,
    broadcast,
    call,
    lane_sums,
    multiply_add,
    prefetch,
    primitive,
    read,
    transposed,
    vector,
    write,
)
from .target import GEMV_STREAMS, LANES, PANEL, ROWS


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def accumulate(builder: Any, sums: Sequence[Any], products: Sequence[tuple[Any, Any]], add: Callable[..., Any]) -> None:
    for cell, (a, b) in zip(sums, products, strict=True):
        builder.store(add(builder, a, b, builder.load(cell)), cell)


def _words(builder: Any, paired: bool, source: Any, element: Any, index: Any, count: Any) -> Any:
    """A vector of floats, or of pairs, from `source[index:]`; with `count`, from that many values."""
    if paired and element == BFLOAT16 and count is None:
        return read(builder, builder.bitcast(builder.gep(source, [index]), I32.as_pointer()), PAIR, I64(0))
    low = read(builder, source, element, index, count)
    if not paired:
        return low
    rest = None if count is None else builder.sub(count, I64(LANES))
    high = read(builder, source, element, builder.add(index, I64(LANES)), rest)
    rounded = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_BFloat(), 2 * LANES), high, low)
    return builder.bitcast(rounded, FLOATS)


def add_pairs(builder: Any, a: Any, b: Any, c: Any) -> Any:
    pairs = [builder.bitcast(value, ir.VectorType(_BFloat(), 2 * LANES)) for value in (a, b)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, c, *pairs)


@primitive(types.none, None, None, None, None, None, None, INT, INT)
def dot_tile(
    builder: Any, w: Any, rows: Any, x: Any, starts: Any, out: Any, places: Any, depth: Any, ahead: Any
) -> None:
    """`out[place + row] = w[row * depth :][:depth] . x[start:][:depth]`, with vectors along the depth.

    `rows`, `starts` and `places` are tuples, the last two of one length. An x of bfloat16 is multiplied in pairs.
    The rows are read GEMV_STREAMS at a time.
    Each read of `w` prefetches the element `ahead` further on.
    """
    rows, starts, places = (cgutils.unpack_tuple(builder, values) for values in (rows, starts, places))
    inputs = [builder.gep(x, [start]) for start in starts]
    paired = x.kind.dtype == BFLOAT16
    width, line = 2 * LANES if paired else LANES, 512 // w.kind.dtype.bitwidth  # elements in a step, a cache line
    together = len(rows) if len(inputs) > 2 and not paired else GEMV_STREAMS  # floats have more to load
    chains = min(2, line // width) if together * len(inputs) <= 4 else 1
    lines, whole = (builder.and_(depth, I64(-size)) for size in (line, width))

    def products(some: Sequence[Any]) -> list[Any]:
        weights = [builder.gep(w, [builder.mul(row, depth)]) for row in some]
        # With few sums, each addition would wait for the last. So alternate steps add to separate sums.
        sums = [
            [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in product(some, inputs)] for _ in range(chains)
        ]

        def step(index: Any, chain: int = 0, count: Any = None) -> None:
            left = [_words(builder, paired, weight, w.kind.dtype, index, count) for weight in weights]
            right = [_words(builder, paired, row, x.kind.dtype, index, count) for row in inputs]
            accumulate(builder, sums[chain], list(product(left, right)), add_pairs if paired else multiply_add)

        with cgutils.for_range_slice(builder, I64(0), lines, I64(line)) as (index, _):
            for weight in weights:
                prefetch(builder, builder.gep(weight, [builder.add(index, ahead)]), locality=3)
            for number in range(line // width):
                step(builder.add(index, I64(number * width)), number % chains)
        with cgutils.for_range_slice(builder, lines, whole, I64(width)) as (index, _):
            step(index)
        with builder.if_then(builder.icmp_signed("<", whole, depth), likely=False):
            step(whole, 0, builder.sub(depth, whole))
        return [reduce(builder.fadd, map(builder.load, cells)) for cells in zip(*sums, strict=True)]

    sums = [value for first in range(0, len(rows), together) for value in products(rows[first : first + together])]
    folded = lane_sums(builder, sums)
    for number, (row, place) in enumerate(product(rows, places)):
        value = builder.extract_element(folded[number // LANES], I32(number % LANES))
        builder.store(value, builder.gep(out, [builder.add(place, row)]))


@primitive(types.none, None, INT, INT, None, INT, INT, None, types.boolean, None, INT)
def outer_tile(
    builder: Any,
    a: Any,
    a_row: Any,
    a_step: Any,
    panel: Any,
    vectors: Any,
    depth: Any,
    out: Any,
    add: Any,
    next_rows: Any = None,
    next_stride: Any = None,
) -> None:
    """`out[r, :] (+)= sum over k of a[r * a_row + k * a_step] * panel[k, :]`, for ROWS rows.

    `panel` and `out` are PANEL wide, of which the first `vectors` vectors count. If the panel holds pairs, so does `a`.
    Meanwhile it prefetches the same depth of ROWS more rows, `next_stride` elements apart from `next_rows`.
    """

    def prefetch_next_rows(k: Any) -> None:
        along = builder.mul(builder.and_(k, I64(-ROWS)), I64(2 if panel.kind.dtype == PAIR else 1))
        across = builder.mul(builder.and_(k, I64(ROWS - 1)), next_stride)
        prefetch(builder, builder.gep(next_rows, [builder.add(across, along)]), locality=2)

    each_step = None if next_rows is None else prefetch_next_rows
    _outer_products(builder, a, a_row, a_step, panel, I64(PANEL), vectors, depth, out, I64(PANEL), add, each_step)


@primitive(types.none, None, INT, INT, None, INT, INT, INT, None, INT, types.boolean)
def strided_tile(builder: Any, *arguments: Any) -> None:
    """`strided_tile(a, a_row, a_step, panel, panel_stride, vectors, depth, out, out_stride, add)`.

    It is `outer_tile`, for a `panel` and an `out` whose rows lie the given strides apart.
    """
    _outer_products(builder, *arguments)


def _outer_products(
    builder: Any,
    a: Any,
    a_row: Any,
    a_step: Any,
    panel: Any,
    panel_stride: Any,
    vectors: Any,
    depth: Any,
    out: Any,
    out_stride: Any,
    add: Any,
    each_step: Callable[[Any], None] | None = None,
) -> None:
    add_product = add_pairs if panel.kind.dtype == PAIR else multiply_add
    for width in (1, 2, 3):
        with builder.if_then(builder.icmp_signed("==", vectors, I64(width))):
            sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(ROWS * width)]
            with cgutils.for_range(builder, depth) as loop:
                k = loop.index
                if each_step is not None:
                    each_step(k)
                line = builder.gep(panel, [builder.mul(k, panel_stride)])
                column = builder.gep(a, [builder.mul(k, a_step)])
                right = [read(builder, line, panel.kind.dtype, I64(number * LANES)) for number in range(width)]
                for row in range(ROWS):
                    left = broadcast(builder, builder.load(builder.gep(column, [builder.mul(I64(row), a_row)])))
                    accumulate(builder, sums[row * width : (row + 1) * width], [(b, left) for b in right], add_product)
            places = [
                builder.add(builder.mul(I64(row), out_stride), I64(number * LANES))
                for row, number in product(range(ROWS), range(width))
            ]
            with builder.if_then(add):
                for place, cell in zip(places, sums, strict=True):
                    builder.store(builder.fadd(builder.load(cell), read(builder, out, types.float32, place)), cell)
            for place, cell in zip(places, sums, strict=True):
                write(builder, out, place, builder.load(cell))


@primitive(types.none, None, INT, None, INT)
def transpose(builder: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
    """Transpose a square of LANES x LANES words."""
    rows = [read(builder, source, source.kind.dtype, builder.mul(I64(row), source_stride)) for row in range(LANES)]
    for row, value in enumerate(transposed(builder, rows)):
        write(builder, target, builder.mul(I64(row), target_stride), value)


@primitive(INT, None)
def per_word(builder: Any, panel: Any) -> Any:
    """The values in each word of a panel or an input: 1, or 2 for pairs."""
    return I64(2 if panel.kind.dtype in (PAIR, BFLOAT16) else 1)


@primitive(vector, None, None, INT, INT)
def load_words(builder: Any, panel: Any, source: Any, index: Any, count: Any = None) -> Any:
    """A vector of words in the form that `panel` holds, from `source[index:]`; with `count`, from that many values."""
    return _words(builder, panel.kind.dtype == PAIR, source, source.kind.dtype, index, count)
