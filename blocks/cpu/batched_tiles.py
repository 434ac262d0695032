"""The inner loops of `batched.py`. The type of the input's chunks says whether they are integers."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import integers
from .simd import (
    BFLOAT16,
    F32,
    FLOATS,
    I64,
    INT,
    PAIR,
    WORDS,
    lane_sums,
    multiply_add,
    prefetch,
    primitive,
    read,
    shuffle,
    vector,
    write,
)
from .target import FLOAT_CHUNK, INTEGER_CHUNK, LANES, ROWS

_Emit = Callable[[int, ir.Value | None], None]
"""Emits the code for a chunk of 4 or 2 vectors; with a count, for one that has only so many values."""

STREAMS, RUN = 4, 8  # a block is a run of consecutive rows from each stream
BLOCK_ROWS = STREAMS * RUN
MOST_PAIRS = 8
_MANY_REGISTERS = ROWS == 8


class _Sizes(NamedTuple):
    depth: int  # the values in a chunk
    words: int  # that a chunk of input takes
    per_element: int  # the weights in an element of w
    largest_tile: int  # in pairs

    @property
    def is_integer(self) -> bool:
        return (self.depth, self.words) == INTEGER_CHUNK


def _sizes(w: ir.Value, chunks: ir.Value) -> _Sizes:
    if chunks.kind.dtype == PAIR:
        return _Sizes(*INTEGER_CHUNK, 2 if w.kind.dtype == types.uint8 else 1, MOST_PAIRS)
    return _Sizes(*FLOAT_CHUNK, 1, MOST_PAIRS if _MANY_REGISTERS else 4)


def _tile_rows(is_integer: bool, pairs: int) -> int:
    """As many as the registers hold, beside their sums."""
    if not is_integer:
        return 3
    return 2 if _MANY_REGISTERS or pairs == 1 else 1


@primitive(types.UniTuple(INT, 4), None, None)
def chunk_sizes(builder: ir.IRBuilder, w: ir.Value, chunks: ir.Value) -> ir.Value:
    return cgutils.pack_array(builder, [I64(size) for size in _sizes(w, chunks)])


def _last_chunk(builder: ir.IRBuilder, left: ir.Value, depth: int, emit: _Emit) -> None:
    """Emit the code for a chunk of which only `left` values exist. Exactly half of one is common, and needs no mask."""
    with builder.if_else(builder.icmp_signed("==", left, I64(depth // 2))) as (is_half, is_other):
        with is_half:
            emit(2, None)
        with is_other:
            emit(4, left)


def _read_vector(
    builder: ir.IRBuilder, chunk: ir.Value, element: types.Type, number: int, count: ir.Value | None
) -> ir.Value:
    start = I64(number * LANES)
    return read(builder, chunk, element, start, None if count is None else builder.sub(count, start))


def _is_deinterleaved(element: types.Type, count: ir.Value | None) -> bool:
    """Whether every two vectors of a chunk hold the even values and then the odd. So bfloat16 widens in one step."""
    return element == BFLOAT16 and count is None


def _read_weights(
    builder: ir.IRBuilder, chunk: ir.Value, element: types.Type, number: int, count: ir.Value | None
) -> ir.Value:
    if not _is_deinterleaved(element, count):
        return _read_vector(builder, chunk, element, number, count)
    address = builder.bitcast(builder.gep(chunk, [I64(number // 2 * 2 * LANES)]), WORDS.as_pointer())
    words = builder.load(address, align=1)
    return builder.bitcast(
        builder.and_(words, WORDS(-0x10000)) if number % 2 else builder.shl(words, WORDS(16)), FLOATS
    )


@primitive(types.none, None, None, INT, None)
def prepare_chunk(builder: ir.IRBuilder, w: ir.Value, x: ir.Value, left: ir.Value, chunk: ir.Value) -> None:
    """Write a chunk of input from `x`, of which `left` values remain."""
    sizes = _sizes(w, chunk)

    def emit(vectors: int, count: ir.Value | None) -> None:
        if sizes.is_integer:
            integers.quantize_chunk(builder, sizes.per_element == 2, x, vectors, count, chunk)
            return
        values = [_read_vector(builder, x, types.float32, number, count) for number in range(vectors)]
        if _is_deinterleaved(w.kind.dtype, count):
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [shuffle(builder, *pair, range(first, 2 * LANES, 2)) for pair in pairs for first in (0, 1)]
        for number, value in enumerate(values):
            write(builder, chunk, I64(number * LANES), value)

    with builder.if_else(builder.icmp_signed(">=", left, I64(sizes.depth)), likely=True) as (is_whole, is_last):
        with is_whole:
            emit(4, None)
        with is_last:
            _last_chunk(builder, left, sizes.depth, emit)


@primitive(types.none, None, None, INT, None, INT, INT, None, INT, None, types.boolean, None, None, types.float32)
def add_products(
    builder: ir.IRBuilder,
    w: ir.Value,
    scales: ir.Value,
    k: ir.Value,
    rows: ir.Value,
    count: ir.Value,
    depth: ir.Value,
    chunks: ir.Value,
    pairs: ir.Value,
    sums: ir.Value,
    add: ir.Value,
    ahead: ir.Value,
    streams: ir.Value,
    pace: ir.Value,
) -> None:
    """Multiply `depth` columns of the `count` listed `rows` of w [N, k] by a tile of pairs.

    It writes, or with `add` adds, the vectors of sums to [rows, MOST_PAIRS, LANES]. For each byte that it reads, it
    prefetches `pace` bytes: from `ahead`, from the two offsets `streams`, and from the sum of these.
    """
    sizes, (near, far) = _sizes(w, chunks), cgutils.unpack_tuple(builder, streams)
    stride, scale_stride = builder.udiv(k, I64(sizes.per_element)), builder.udiv(k, I64(32))
    cursor = cgutils.alloca_once_value(builder, ahead)

    def prefetch_for(elements: int) -> None:
        rounds = -(-elements * w.kind.dtype.bitwidth // (512 * STREAMS))  # so that no cache line is skipped
        step = builder.fptosi(builder.fadd(builder.fmul(pace, F32(elements / STREAMS / rounds)), F32(0.9)), I64)
        for _ in range(rounds):
            start = builder.load(cursor)
            for shift in (I64(0), near, far, builder.add(near, far)):
                prefetch(builder, builder.gep(start, [shift]), locality=2)
            builder.store(builder.gep(start, [step]), cursor)

    def emit(size: int, tile_rows: int) -> None:
        with cgutils.for_range_slice(builder, I64(0), count, I64(tile_rows)) as (first, _):
            numbers = [builder.load(builder.gep(rows, [builder.add(first, I64(row))])) for row in range(tile_rows)]
            tile = _Tile(
                builder,
                sizes,
                w.kind.dtype,
                [builder.gep(w, [builder.mul(row, stride)]) for row in numbers],
                [builder.gep(scales, [builder.mul(row, scale_stride)]) for row in numbers],
                chunks,
                size,
            )
            own = builder.gep(sums, [builder.mul(first, I64(MOST_PAIRS * LANES))])
            places = {(row, pair): I64((row * MOST_PAIRS + pair) * LANES) for row, pair in tile.sums}
            with builder.if_then(add):
                for key, cell in tile.sums.items():
                    builder.store(read(builder, own, types.float32, places[key]), cell)

            def add_chunk(index: ir.Value, vectors: int, count: ir.Value | None) -> None:
                prefetch_for(tile_rows * sizes.depth * vectors // 4 // sizes.per_element)
                tile.add_chunk(index, vectors, count)

            whole, left = builder.udiv(depth, I64(sizes.depth)), builder.urem(depth, I64(sizes.depth))
            with cgutils.for_range(builder, whole) as loop:
                add_chunk(loop.index, 4, None)
            with builder.if_then(builder.icmp_signed(">", left, I64(0))):
                _last_chunk(builder, left, sizes.depth, partial(add_chunk, whole))
            for key, cell in tile.sums.items():
                write(builder, own, places[key], builder.load(cell))

    for size in (size for size in (1, 2, 4, 8) if size <= sizes.largest_tile):
        with builder.if_then(builder.icmp_signed("==", pairs, I64(size))):
            emit(size, _tile_rows(sizes.is_integer, size))


class _Tile:
    """The sums of some rows of weights for some pairs, in registers."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        sizes: _Sizes,
        element: types.Type,
        rows: list[ir.Value],
        scales: list[ir.Value],
        chunks: ir.Value,
        pairs: int,
    ) -> None:
        self.builder, self.sizes, self.element = builder, sizes, element
        self.rows, self.scales, self.chunks, self.pairs = rows, scales, chunks, pairs
        keys = product(range(len(rows)), range(pairs))
        self.sums = {key: cgutils.alloca_once_value(builder, FLOATS(None)) for key in keys}

    def add_chunk(self, index: ir.Value, vectors: int, count: ir.Value | None) -> None:
        builder, sizes = self.builder, self.sizes

        def at_chunk(start: ir.Value, size: int) -> ir.Value:
            return builder.gep(start, [builder.mul(index, I64(size))])

        rows = [at_chunk(row, sizes.depth // sizes.per_element) for row in self.rows]
        inputs = at_chunk(self.chunks, self.pairs * sizes.words)
        if sizes.is_integer:
            scales = [at_chunk(row, sizes.depth // 32) for row in self.scales]
            self._add_integers(rows, scales, inputs, vectors, count)
            return
        for number in range(vectors):
            weights = [_read_weights(builder, row, self.element, number, count) for row in rows]
            for pair in range(self.pairs):
                values = read(builder, inputs, types.float32, I64(pair * sizes.words + number * LANES))
                for row, weight in enumerate(weights):
                    self._add(row, pair, weight, values)

    def _add_integers(
        self, rows: list[ir.Value], scales: list[ir.Value], inputs: ir.Value, vectors: int, count: ir.Value | None
    ) -> None:
        builder, words, is_int4 = self.builder, self.sizes.words, self.sizes.per_element == 2
        unpack = integers.unpack_int4 if is_int4 else integers.unpack_int8
        weights = [unpack(builder, row, vectors, count) for row in rows]
        weight_scales = [integers.int4_scales(builder, row, vectors, count) for row in scales if is_int4]
        for pair in range(self.pairs):
            places = range(pair * words, (pair + 1) * words, LANES)
            *values, start, scale = (read(builder, inputs, PAIR, I64(place)) for place in places)
            for row, unpacked in enumerate(weights):
                products = integers.dot(builder, unpacked, values[:vectors], start, scale)
                self._add(row, pair, products, builder.fmul(scale, weight_scales[row]) if is_int4 else scale)

    def _add(self, row: int, pair: int, a: ir.Value, b: ir.Value) -> None:
        cell = self.sums[row, pair]
        self.builder.store(multiply_add(self.builder, a, b, self.builder.load(cell)), cell)


@primitive(vector, None)
def row_totals(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    """One pair's totals for a run of rows of `sums`, or as many as fill a vector."""
    vectors = [read(builder, sums, types.float32, I64(row * MOST_PAIRS * LANES)) for row in range(min(RUN, LANES))]
    return lane_sums(builder, vectors)[0]
