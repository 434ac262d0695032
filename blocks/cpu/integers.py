"""Integer dot products: 8-bit inputs times 8-bit or 4-bit weights, a chunk of the depth at a time.

A chunk is four vectors of bytes. Each 32-bit lane multiplies 16 of its values, which are that lane's group: they share
one scale of the input, and for int4 one scale of the weights. A short last chunk may be only two vectors.

The instructions take one unsigned operand, so weights are multiplied with their zero point added. Each chunk of input
is six vectors: its four of bytes, the sums that take the zero point off again, and the scales.
"""

from collections.abc import Sequence
from functools import partial, reduce

from llvmlite import ir

from .simd import FLOATS, I16, I32, I64, PAIR, WORDS, call, interleave, read, shuffle, write
from .target import LANES, SUMS_IN_16_BITS, VNNI

_BYTES, _SHORTS = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(I16, 2 * LANES)
_SHIFTER, _SHIFTER_BITS = 1.5 * 2**23, 0x4B400000  # adding it to x leaves round(x) in the low bits


def _source_index(is_int4: bool, vectors: int, vector: int, lane: int) -> int:
    """Which of a chunk's values is the first of the four in this lane of this vector. It follows `unpack_int4`."""
    if not is_int4:
        return 4 * (vector * LANES + lane)
    group, word = lane // 4, lane % 4
    if vectors == 4:
        group, word = group + word // 2 * (LANES // 4), vector // 2 * 2 + word % 2
    return 32 * group + 16 * (vector % 2) + 4 * word


def unpack_int8(builder: ir.IRBuilder, row: ir.Value, vectors: int, count: ir.Value | None) -> list[ir.Value]:
    """A chunk of weights, as unsigned bytes. With `count`, only that many weights are read."""
    return [builder.xor(words, WORDS(-0x7F7F7F80)) for words in _read_words(builder, row, vectors, count, 4)]


def unpack_int4(builder: ir.IRBuilder, row: ir.Value, vectors: int, count: ir.Value | None) -> list[ir.Value]:
    """The same for int4, whose groups of 32 are 16 bytes: 16 weights in the low bits, then 16 in the high."""
    packed = _read_words(builder, row, vectors // 2, count, 8)
    if vectors == 4:  # two lanes for each group, in both vectors
        starts = [start + side for start in range(0, LANES, 4) for side in (0, LANES)]
        orders = [[start + i for start in starts for i in pair] for pair in ((0, 1), (2, 3))]
        packed = [shuffle(builder, packed[0], packed[1], order) for order in orders]
    return [builder.and_(builder.lshr(words, WORDS(bits)), WORDS(0x0F0F0F0F)) for words in packed for bits in (0, 4)]


def int4_scales(builder: ir.IRBuilder, scales: ir.Value, vectors: int, count: ir.Value | None) -> ir.Value:
    """The float16 scale of each lane's weights. Past `count` weights, the last scale is repeated."""
    groups = vectors * LANES // 8
    kind = ir.VectorType(I16, groups)
    if count is None:
        stored = builder.load(builder.bitcast(scales, kind.as_pointer()), align=1)
    else:
        stored, last = kind(ir.Undefined), builder.sub(builder.lshr(count, I64(5)), I64(1))
        for group in range(groups):
            address = builder.gep(scales, [call(builder, "llvm.smin.i64", I64, last, I64(group))])
            stored = builder.insert_element(stored, builder.load(address), I32(group))
    spread = shuffle(builder, stored, stored, (_source_index(True, vectors, 0, lane) // 32 for lane in range(LANES)))
    return builder.fpext(builder.bitcast(spread, ir.VectorType(ir.HalfType(), LANES)), FLOATS)


def _read_words(
    builder: ir.IRBuilder, row: ir.Value, vectors: int, count: ir.Value | None, per_word: int
) -> list[ir.Value]:
    words, results = builder.bitcast(row, I32.as_pointer()), []
    for start in range(0, vectors * LANES, LANES):
        left = None if count is None else builder.sub(builder.sdiv(count, I64(per_word)), I64(start))
        results.append(builder.bitcast(read(builder, words, PAIR, I64(start), left), WORDS))
    return results


def dot(
    builder: ir.IRBuilder, weights: Sequence[ir.Value], inputs: Sequence[ir.Value], start: ir.Value, scale: ir.Value
) -> ir.Value:
    """Each lane's sum of products, added to `start`, as a float that is still to be multiplied by `scale`."""
    operands = [[builder.bitcast(value, _BYTES) for value in pair] for pair in zip(weights, inputs, strict=True)]
    total = builder.bitcast(start, WORDS)
    if SUMS_IN_16_BITS:  # these additions may wrap around, since `quantize_chunk` sees to it that the true sum fits
        prefix, suffix = ("llvm.x86.avx512", ".512") if LANES == 16 else ("llvm.x86.avx2", "")
        pairs, widen = ("pmaddubs.w", "pmaddw.d") if LANES == 16 else ("pmadd.ub.sw", "pmadd.wd")
        products = [call(builder, f"{prefix}.{pairs}{suffix}", _SHORTS, *pair) for pair in operands]
        shorts = reduce(builder.add, products, builder.bitcast(total, _SHORTS))
        factors = builder.bitcast(scale, _SHORTS)  # see `_two_step_scale`
        return builder.sitofp(call(builder, f"{prefix}.{widen}{suffix}", WORDS, shorts, factors), FLOATS)
    for unsigned, signed in operands:
        if VNNI:
            words = (builder.bitcast(value, WORDS) for value in (unsigned, signed))
            total = call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, total, *words)
        else:
            wide = ir.VectorType(I32, 4 * LANES)
            products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
            parts = (shuffle(builder, products, products, range(byte, 4 * LANES, 4)) for byte in range(4))
            total = reduce(builder.add, parts, total)
    return builder.sitofp(total, FLOATS)


def quantize_chunk(
    builder: ir.IRBuilder, is_int4: bool, x: ir.Value, vectors: int, count: ir.Value | None, chunk: ir.Value
) -> None:
    """Write a chunk of input from the floats at `x`. With `count`, the values past that many are zero."""
    values = [_by_byte(builder, is_int4, x, vectors, vector, count) for vector in range(vectors)]
    halves = [[four[first : first + 2] for four in values] for first in (0, 2)]  # bytes 0 and 1, and bytes 2 and 3
    steps = [_least_step(builder, half, limits_sums=SUMS_IN_16_BITS and not is_int4) for half in halves]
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
        write(builder, chunk, I64(vector * LANES), builder.bitcast(words, FLOATS))
    low, high = (builder.mul(total, WORDS(-8 if is_int4 else -128)) for total in sums)
    if SUMS_IN_16_BITS:
        low, high = builder.and_(low, WORDS(0xFFFF)), builder.shl(high, WORDS(16))
    write(builder, chunk, I64(4 * LANES), builder.bitcast(builder.add(low, high), FLOATS))
    write(builder, chunk, I64(5 * LANES), builder.fadd(scale, nan_or_zero))


def _by_byte(
    builder: ir.IRBuilder, is_int4: bool, x: ir.Value, vectors: int, vector: int, count: ir.Value | None
) -> list[ir.Value]:
    """The floats that become one vector of bytes: for each of a lane's four bytes, a vector."""
    quads = []
    for lane in range(LANES):
        start = I64(_source_index(is_int4, vectors, vector, lane))
        if count is None:
            quads.append(builder.load(_quad_at(builder, x, start), align=1))
        else:  # the count is a multiple of four
            exists = builder.icmp_signed("<", start, count)
            quad = builder.load(_quad_at(builder, x, builder.select(exists, start, I64(0))), align=1)
            quads.append(builder.select(exists, quad, quad.type(None)))
    rows = [quads[first::4] for first in range(4)]
    while len(rows[0]) > 1:
        size = 2 * rows[0][0].type.count
        rows = [[shuffle(builder, row[i], row[i + 1], range(size)) for i in range(0, len(row), 2)] for row in rows]
    a, b, c, d = (row[0] for row in rows)
    (ab_low, ab_high), (cd_low, cd_high) = interleave(builder, a, b, 1), interleave(builder, c, d, 1)
    return [*interleave(builder, ab_low, cd_low, 2), *interleave(builder, ab_high, cd_high, 2)]


def _quad_at(builder: ir.IRBuilder, x: ir.Value, index: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(x, [index]), ir.VectorType(ir.FloatType(), 4).as_pointer())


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
