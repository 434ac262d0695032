"""The inner loops of `batched.py`. The types of the weights and of the input choose the arithmetic.

The depth is taken a *group* at a time. For floats a group is 16 bytes of each row; for integers, see `integers.py`.
Unpacked, a group is several *operands*: vectors of weights, each of which meets one word of each pair's input.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import integers
from .simd import (
    BFLOAT16,
    F32,
    FLOAT16,
    FLOATS,
    I32,
    I64,
    INT,
    PAIR,
    WORDS,
    broadcast,
    multiply_add,
    opaque,
    prefetch,
    primitive,
    read,
    read_columns,
    row_starts,
    shuffle,
    transposed,
    write,
)
from .target import FLOAT_TILE, INTEGER_TILE, LANES, VNNI
from .tiles import add_pairs

SCALES_AT_ONCE = 8


class _Sizes(NamedTuple):
    depth: int  # the values in a group
    elements: int  # of w, in a group of one row
    operands: int
    tile: int  # the most pairs whose sums for two runs fit the registers


def _sizes(w: ir.Value, x: ir.Value) -> _Sizes:
    if x.kind.dtype == PAIR:
        depth, size = integers.group_size(w)
        return _Sizes(depth, size, depth // 4, INTEGER_TILE)
    depth = 128 // w.kind.dtype.bitwidth
    return _Sizes(depth, depth, depth // 2 if x.kind.dtype == BFLOAT16 else depth, FLOAT_TILE)


@primitive(types.UniTuple(INT, 4), None, None)
def group_sizes(builder: ir.IRBuilder, w: ir.Value, x: ir.Value) -> ir.Value:
    return cgutils.pack_array(builder, [I64(size) for size in _sizes(w, x)])


def _widen_float16(builder: ir.IRBuilder, words: Sequence[ir.Value]) -> list[ir.Value]:
    halves = [builder.bitcast(word, ir.VectorType(ir.HalfType(), 2 * LANES)) for word in words]
    return [builder.fpext(shuffle(builder, h, h, range(i, 2 * LANES, 2)), FLOATS) for h in halves for i in (0, 1)]


def _unpack(builder: ir.IRBuilder, w: ir.Value, x: ir.Value, words: list[ir.Value]) -> list[ir.Value]:
    """The operands of a group, from its words."""
    element, words = w.kind.dtype, [builder.bitcast(word, WORDS) for word in words]
    if x.kind.dtype == PAIR:
        words = integers.unpack(builder, w, words)
    elif element == FLOAT16:
        words = _widen_float16(builder, words)
    elif element == BFLOAT16 and x.kind.dtype != BFLOAT16:
        words = [half for word in words for half in (builder.shl(word, WORDS(16)), builder.and_(word, WORDS(-0x10000)))]
    return [builder.bitcast(word, FLOATS) for word in words]


def _alternating(builder: ir.IRBuilder, index: ir.Value, per_group: int, number: int, side: int = 0) -> ir.Value:
    """Where a run's vector `number` of group `index` starts, in an array where two runs' vectors alternate."""
    return builder.add(builder.mul(index, I64(per_group * 2 * LANES)), I64((2 * number + side) * LANES))


@primitive(types.none, None, INT, INT, None)
def transpose_scales(builder: ir.IRBuilder, scales: ir.Value, stride: ir.Value, rows: ir.Value, out: ir.Value) -> None:
    """Write a run's float16 scales for SCALES_AT_ONCE groups."""
    for group, value in enumerate(_widen_float16(builder, read_columns(builder, scales, 0, stride, rows))):
        write(builder, out, I64(group * 2 * LANES), value)


def _prefetch_group(
    builder: ir.IRBuilder, ahead: ir.Value, x: ir.Value, stream: ir.Value, step: ir.Value, group: ir.Value
) -> None:
    """Prefetch the `step` elements that are this group's share. They are at most half of what it has in one run."""
    lines = max(1, LANES * _sizes(ahead, x).elements * ahead.kind.dtype.bitwidth // 1024)
    start = builder.gep(ahead, [builder.add(stream, builder.mul(group, step))])
    for line in range(lines):
        prefetch(builder, builder.gep(start, [builder.udiv(builder.mul(step, I64(line)), I64(lines))]), locality=3)


@primitive(types.none, None, None, INT, INT, INT, None, None, INT)
def stage(
    builder: ir.IRBuilder,
    w: ir.Value,
    x: ir.Value,
    stride: ir.Value,
    rows: ir.Value,
    groups: ir.Value,
    out: ir.Value,
    ahead: ir.Value,
    step: ir.Value,
) -> None:
    """Write the operands of a run's first `groups`, and prefetch from `ahead`. `x` is here for its type."""
    words = _sizes(w, x).elements * w.kind.dtype.bitwidth // 32  # in a group; a vector holds one or more groups
    starts = [builder.bitcast(start, I32.as_pointer()) for start in row_starts(builder, w, stride, rows)]

    def stage_vector(first: ir.Value, count: ir.Value | None) -> None:
        column = builder.mul(first, I64(words))
        columns = transposed(builder, [read(builder, start, PAIR, column, count) for start in starts])
        for number in range(LANES // words):
            group = builder.add(first, I64(number))
            with builder.if_then(builder.icmp_signed("<", group, groups) if count else cgutils.true_bit):
                _prefetch_group(builder, ahead, x, I64(0), step, group)
                operands = _unpack(builder, w, x, columns[number * words : (number + 1) * words])
                for index, operand in enumerate(operands):
                    write(builder, out, _alternating(builder, group, len(operands), index), operand)

    whole = builder.and_(groups, I64(-(LANES // words)))
    with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES // words)) as (first, _):
        stage_vector(opaque(builder, first), None)
    with builder.if_then(builder.icmp_signed("<", whole, groups)):
        stage_vector(whole, builder.mul(builder.sub(groups, whole), I64(words)))


class _Work(NamedTuple):
    ahead: ir.Value  # weights to prefetch: `step` elements for each group, from here and from `apart` further on
    apart: ir.Value
    step: ir.Value
    staged: ir.Value
    scales: ir.Value
    x: ir.Value
    inputs: ir.Value  # where each pair's input starts in x
    next_inputs: ir.Value  # the same for as many pairs of a later tile; integers are prefetched from there
    pairs: ir.Value
    first: ir.Value  # the number of the first staged group; unless it is zero, the products are added to `sums`
    groups: ir.Value
    sums: ir.Value


@primitive(types.none, None, INT, INT, None, None, None, None, None, INT, INT, INT, None)
def multiply_staged(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Multiply two staged runs by a tile of pairs. The arguments are the fields of a `_Work`."""
    work = _Work(*arguments)
    largest = _sizes(work.ahead, work.x).tile
    for pairs in [size for size in (1, 2, 4) if size < largest] + [largest]:
        with builder.if_then(builder.icmp_signed("==", work.pairs, I64(pairs))):
            tile = _Tile(builder, work, pairs)
            with cgutils.for_range(builder, work.groups) as loop:
                for stream in (I64(0), work.apart):
                    _prefetch_group(builder, work.ahead, work.x, stream, work.step, loop.index)
                (tile.add_integers if work.x.kind.dtype == PAIR else tile.add_floats)(loop.index)
            tile.store()


class _Tile:
    """The sums of two runs for some pairs, in registers."""

    def __init__(self, builder: ir.IRBuilder, work: _Work, pairs: int) -> None:
        self.builder, self.work, self.operands = builder, work, _sizes(work.ahead, work.x).operands
        self.inputs, self.next_inputs = (self._rows(starts, pairs) for starts in (work.inputs, work.next_inputs))
        self.sums = {key: cgutils.alloca_once_value(builder, FLOATS(None)) for key in product(range(pairs), (0, 1))}
        with builder.if_then(builder.icmp_signed(">", work.first, I64(0))):
            for number, cell in enumerate(self.sums.values()):
                builder.store(read(builder, work.sums, types.float32, I64(number * LANES)), cell)

    def store(self) -> None:
        for number, cell in enumerate(self.sums.values()):
            write(self.builder, self.work.sums, I64(number * LANES), self.builder.load(cell))

    def _prefetch_inputs(self, index: ir.Value) -> None:
        """This group's share of the chunks that a later tile reads for the staged groups."""
        builder, work, words = self.builder, self.work, self.operands + 2
        first = builder.and_(work.first, I64(-LANES))
        end = builder.and_(builder.add(builder.add(work.first, work.groups), I64(LANES - 1)), I64(-LANES))
        step = builder.udiv(builder.mul(builder.sub(end, first), I64(words)), work.groups)
        word = builder.add(builder.mul(first, I64(words)), builder.mul(index, step))
        for row in self.next_inputs:
            prefetch(builder, builder.gep(row, [word]), locality=3)

    def add_floats(self, index: ir.Value) -> None:
        builder = self.builder
        start = builder.mul(builder.add(self.work.first, index), I64(self.operands))
        add = add_pairs if self.work.x.kind.dtype == BFLOAT16 else multiply_add
        for number in range(self.operands):
            weights = self._vectors(self.work.staged, index, self.operands, number)
            for (pair, side), cell in self.sums.items():
                value = self._input(pair, start, number)
                builder.store(add(builder, weights[side], value, builder.load(cell)), cell)

    def add_integers(self, index: ir.Value) -> None:
        builder, operands = self.builder, self.operands
        if integers.is_int4(self.work.ahead) or not VNNI:  # a group of int8 is otherwise too quick to hide the cost
            self._prefetch_inputs(index)
        group = builder.add(self.work.first, index)
        chunk, lane = builder.udiv(group, I64(LANES)), builder.urem(group, I64(LANES))
        start = builder.add(builder.mul(chunk, I64((operands + 2) * LANES)), lane)
        totals = {(pair, side): self._input(pair, start, operands * LANES) for pair, side in self.sums}
        for number in range(operands):
            weights = self._vectors(self.work.staged, index, operands, number)
            for pair, side in self.sums:
                value = self._input(pair, start, number * LANES)
                totals[pair, side] = integers.add_products(builder, weights[side], value, totals[pair, side])
            totals = {key: integers.in_order(builder, total) for key, total in totals.items()}
        weight_scales = self._vectors(self.work.scales, index, 1, 0) if integers.is_int4(self.work.ahead) else None
        for (pair, side), cell in self.sums.items():
            scale = self._input(pair, start, (operands + 1) * LANES)
            factor = builder.fmul(scale, weight_scales[side]) if weight_scales else scale
            total = integers.to_float(builder, totals[pair, side], scale)
            builder.store(multiply_add(builder, total, factor, builder.load(cell)), cell)

    def _rows(self, starts: ir.Value, pairs: int) -> list[ir.Value]:
        """A pointer to the words of each pair's input."""
        builder = self.builder
        rows = (builder.gep(self.work.x, [builder.load(builder.gep(starts, [I64(pair)]))]) for pair in range(pairs))
        return [builder.bitcast(row, F32.as_pointer()) for row in rows]

    def _vectors(self, array: ir.Value, index: ir.Value, per_group: int, number: int) -> list[ir.Value]:
        """One of a group's vectors, for both runs."""
        places = (_alternating(self.builder, index, per_group, number, side) for side in (0, 1))
        return [read(self.builder, array, types.float32, place) for place in places]

    def _input(self, pair: int, start: ir.Value, number: int) -> ir.Value:
        """Word `start + number` of a pair's input, in every lane."""
        builder = self.builder
        return broadcast(builder, builder.load(builder.gep(builder.gep(self.inputs[pair], [start]), [I64(number)])))
