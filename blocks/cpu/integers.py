"""Integer dot products: 8-bit inputs times 8-bit or 4-bit weights, a group of the depth at a time.

A group's values share one scale of the input, and for int4 one scale of the weights. The instructions take one unsigned
operand, so weights are multiplied with their zero point added.

A group of the input is a word for each four values, then the sum that takes the zero point off again, then the scale.
The same word of LANES groups makes one vector, and all the vectors of those groups are a *chunk*. For `batched.py`, a
token's chunks follow each other. For `integer_gemv.py`, the same word of all its groups makes a *line*. A line then
starts over, so that a whole vector can be read from any group on.
"""

from collections.abc import Sequence
from functools import partial, reduce

from llvmlite import ir
from numba import types

from .simd import (
    FLOATS,
    I16,
    I32,
    I64,
    INT,
    PAIR,
    WORDS,
    Pointer,
    call,
    deinterleaved,
    divide_up,
    kernel,
    load,
    offset,
    primitive,
    read,
    read_columns,
    share,
    shuffle,
    store,
    write,
)
from .target import INT4_GROUP, INT8_GROUP, LANES, SUMS_IN_16_BITS, VNNI

_BYTES, _SHORTS = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(I16, 2 * LANES)
_SHIFTER, _SHIFTER_BITS = 1.5 * 2**23, 0x4B400000  # adding it to x leaves round(x) in the low bits
_X86_PREFIX, _X86_SUFFIX = ("llvm.x86.avx512", ".512") if LANES == 16 else ("llvm.x86.avx2", "")


def is_int4(w: ir.Value) -> bool:
    return bool(w.kind.dtype == types.uint8)


def group_size(w: ir.Value) -> tuple[int, int]:
    """The values in a group of these weights, and their bytes."""
    return (INT4_GROUP, INT4_GROUP // 2) if is_int4(w) else (INT8_GROUP, INT8_GROUP)


@primitive(INT, None)
def group_depth(builder: ir.IRBuilder, w: ir.Value) -> ir.Value:
    return I64(group_size(w)[0])


@primitive(types.boolean, None)
def has_group_scales(builder: ir.IRBuilder, w: ir.Value) -> ir.Value:
    return ir.IntType(1)(is_int4(w))


def read_groups(builder: ir.IRBuilder, start: ir.Value, words: int, groups: ir.Value | None) -> list[ir.Value]:
    """LANES groups of this many `words` that follow each other, with a group in each lane.

    Past `groups`, the last is repeated.
    """
    start = builder.bitcast(start, I32.as_pointer())
    if LANES == 16 and groups is None:  # AVX-512 takes any lanes of two vectors in one step
        vectors = [read(builder, start, PAIR, I64(number * LANES)) for number in range(words)]
        return [builder.bitcast(vector, WORDS) for vector in deinterleaved(builder, vectors)]
    return [word for column in range(0, words, 4) for word in read_columns(builder, start, column, I64(words), groups)]


def unpack(builder: ir.IRBuilder, w: ir.Value, words: Sequence[ir.Value]) -> list[ir.Value]:
    """A group's words as unsigned bytes. Those of int4 hold 16 weights in their low bits, and then 16 in the high."""
    if is_int4(w):
        return [builder.and_(builder.lshr(word, WORDS(bits)), WORDS(0x0F0F0F0F)) for bits in (0, 4) for word in words]
    return [builder.xor(word, WORDS(-0x7F7F7F80)) for word in words]


def add_products(builder: ir.IRBuilder, weights: ir.Value, inputs: ir.Value, total: ir.Value) -> ir.Value:
    """Add each lane's four products to its `total`."""
    unsigned, signed, total = (builder.bitcast(value, WORDS) for value in (weights, inputs, total))
    if VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, unsigned, signed)
    unsigned, signed = builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)
    if SUMS_IN_16_BITS:  # the addition may wrap around, since `_least_step` sees to it that the true sum fits
        name = f"{_X86_PREFIX}.{'pmaddubs.w' if LANES == 16 else 'pmadd.ub.sw'}{_X86_SUFFIX}"
        total = builder.add(builder.bitcast(total, _SHORTS), call(builder, name, _SHORTS, unsigned, signed))
        # Without the fence, LLVM reorders a tile's additions, and then runs out of registers.
        return call(builder, f"llvm.arithmetic.fence.v{LANES}f32", FLOATS, builder.bitcast(total, FLOATS))
    wide = ir.VectorType(I32, 4 * LANES)
    products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    parts = (shuffle(builder, products, products, range(byte, 4 * LANES, 4)) for byte in range(4))
    return reduce(builder.add, parts, total)


def in_order(builder: ir.IRBuilder, total: ir.Value) -> ir.Value:
    """The same total, computed before any later load. It costs no instruction.

    With x86's integer products, LLVM would move all of a tile's loads to its start, and then run out of registers.
    """
    if not VNNI and not SUMS_IN_16_BITS:
        return total
    constraints = f"={'v' if LANES == 16 else 'x'},0,~{{memory}}"  # in and out in one vector register
    return builder.asm(ir.FunctionType(total.type, [total.type]), "", constraints, [total], side_effect=True)


def to_float(builder: ir.IRBuilder, total: ir.Value, scale: ir.Value) -> ir.Value:
    """A group's `total`, as a float that is still to be multiplied by the input's `scale`."""
    if SUMS_IN_16_BITS:  # see `_two_step_scale`
        name = f"{_X86_PREFIX}.{'pmaddw.d' if LANES == 16 else 'pmadd.wd'}{_X86_SUFFIX}"
        total = call(builder, name, WORDS, builder.bitcast(total, _SHORTS), builder.bitcast(scale, _SHORTS))
    return builder.sitofp(total, FLOATS)


@kernel
def quantize(
    part: int, parts: int, x: Pointer, x_stride: int, rows: int, groups: int, w: Pointer, out: Pointer, line: int
) -> None:
    """Round the rows of x for weights like `w`: into lines that lie `line` words apart, or if that is zero, chunks."""
    depth, chunks = group_depth(w), divide_up(groups, LANES)
    (first, end), words = share(rows, 1, part, parts), depth // 4 + 2
    for row in range(first, end):
        own = offset(out, row * words * (line or chunks * LANES))
        for group in range(0, groups, LANES):
            source, target = offset(x, row * x_stride + group * depth), offset(own, group if line else group * words)
            _quantize_chunk(w, source, groups - group, target, line or LANES)
        for word in range(words if line and groups % LANES else 0):
            store(own, word * line + groups, load(own, word * line))


@primitive(types.none, None, None, INT, None, INT)
def _quantize_chunk(
    builder: ir.IRBuilder, w: ir.Value, x: ir.Value, groups: ir.Value, chunk: ir.Value, stride: ir.Value
) -> None:
    """Write a chunk's vectors `stride` words apart, from the floats at `x`. Past `groups`, the last one is repeated."""
    depth, _ = group_size(w)
    words = [builder.bitcast(word, FLOATS) for word in read_groups(builder, x, depth, groups)]
    values = [words[first : first + 4] for first in range(0, depth, 4)]  # by word of the result, and then by byte
    halves = [[four[first : first + 2] for four in values] for first in (0, 2)]  # bytes 0 and 1, and bytes 2 and 3
    steps = [_least_step(builder, half, limits_sums=SUMS_IN_16_BITS and not is_int4(w)) for half in halves]
    nan_or_zero = builder.fmul(builder.fadd(*steps), FLOATS(0.0))
    if SUMS_IN_16_BITS:
        scale, steps = _two_step_scale(builder, *steps)
    else:
        scale = _larger(builder, *steps)
        steps = [scale, scale]
    inverses, sums = [builder.fdiv(FLOATS(1.0), step) for step in steps], [WORDS(0), WORDS(0)]
    for vector, four in enumerate(values):
        words = WORDS(0)
        for byte, value in enumerate(four):
            shifted = builder.bitcast(builder.fadd(builder.fmul(value, inverses[byte // 2]), FLOATS(_SHIFTER)), WORDS)
            sums[byte // 2] = builder.add(sums[byte // 2], builder.sub(shifted, WORDS(_SHIFTER_BITS)))
            words = builder.or_(words, builder.shl(builder.and_(shifted, WORDS(0xFF)), WORDS(8 * byte)))
        write(builder, chunk, builder.mul(stride, I64(vector)), builder.bitcast(words, FLOATS))
    low, high = (builder.mul(total, WORDS(-8 if is_int4(w) else -128)) for total in sums)
    if SUMS_IN_16_BITS:
        low, high = builder.and_(low, WORDS(0xFFFF)), builder.shl(high, WORDS(16))
    write(builder, chunk, builder.mul(stride, I64(len(values))), builder.bitcast(builder.add(low, high), FLOATS))
    write(builder, chunk, builder.mul(stride, I64(len(values) + 1)), builder.fadd(scale, nan_or_zero))


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def _least_step(builder: ir.IRBuilder, pairs: Sequence[Sequence[ir.Value]], limits_sums: bool) -> ir.Value:
    """In each lane, the smallest step in which these pairs of neighbours may be counted. NaN if one is not finite.

    With `limits_sums`, it is large enough that no int8 weights can overflow a 16-bit sum. Two neighbours are multiplied
    by up to 255 and added with saturation, so they must add up to at most 128. Eight values are multiplied by up to 128
    in one sum, so their magnitudes must add up to at most 255. Rounding adds up to a half to each value.
    """

    def magnitude(value: ir.Value) -> ir.Value:
        return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, value)

    peaks = [magnitude(value) for pair in pairs for value in pair]
    total = reduce(builder.fadd, peaks)
    if limits_sums:
        peaks += [magnitude(builder.fadd(*pair)) for pair in pairs]
        peaks.append(builder.fmul(total, FLOATS(127 / 251)))
    peak = reduce(partial(_larger, builder), [*peaks, FLOATS(2.0**-90)])
    return builder.fadd(builder.fmul(peak, FLOATS(1 / 127)), builder.fmul(total, FLOATS(0.0)))


def _two_step_scale(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
    """A scale that gives a lane's two 16-bit sums steps of their own, and those steps: `low` and `high` or more.

    The instruction that adds the two sums first multiplies each by a 16-bit factor. The factors are the two halves of
    the scale's own bits, so they cost no load, and a sum's step is its factor times the scale. The high half holds the
    exponent and is near 2**14. The low half hardly changes the scale, so it can be any number below 2**15.
    """

    def high_half(value: ir.Value) -> ir.Value:
        return builder.lshr(builder.bitcast(value, WORDS), WORDS(16))

    least_high_factor = builder.sitofp(high_half(builder.fmul(high, FLOATS(2.0**-15))), FLOATS)
    least_scale = _larger(builder, builder.fdiv(high, least_high_factor), builder.fmul(low, FLOATS(1 / 32760)))
    high_factor = builder.add(high_half(least_scale), WORDS(1))  # rounded up
    high_bits = builder.shl(high_factor, WORDS(16))
    shifted = builder.fadd(builder.fdiv(low, builder.bitcast(high_bits, FLOATS)), FLOATS(_SHIFTER + 1))
    low_factor = builder.and_(builder.bitcast(shifted, WORDS), WORDS(0x7FFF))  # rounded to the nearest, plus one
    scale = builder.bitcast(builder.or_(high_bits, low_factor), FLOATS)
    return scale, [builder.fmul(scale, builder.sitofp(factor, FLOATS)) for factor in (low_factor, high_factor)]
