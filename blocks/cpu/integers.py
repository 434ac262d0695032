"""Integer dot products: 8-bit inputs times 8-bit or 4-bit weights, a chunk of the depth at a time.

A chunk is four vectors of bytes. Each 32-bit lane multiplies 16 of its values, which are that lane's group: they share
one scale of the input, and for int4 one scale of the weights. A short last chunk may be only two vectors.

The instructions take one unsigned operand, so weights are multiplied with their zero point added. Each chunk of input
is six vectors: its four of bytes, the sums that take the zero point off again, and the scales.
"""

from collections.abc import Sequence
from functools import reduce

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
        packed = [shuffle(builder, *packed, (start + i for start in starts for i in pair)) for pair in ((0, 1), (2, 3))]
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


def dot(builder: ir.IRBuilder, weights: Sequence[ir.Value], inputs: Sequence[ir.Value], start: ir.Value) -> ir.Value:
    """Each lane's sum of products, added to `start`, as a float."""
    operands = [[builder.bitcast(value, _BYTES) for value in pair] for pair in zip(weights, inputs, strict=True)]
    total = builder.bitcast(start, WORDS)
    if SUMS_IN_16_BITS:  # these additions may wrap around, since `quantize_chunk` sees to it that the true sum fits
        prefix, suffix = ("llvm.x86.avx512", ".512") if LANES == 16 else ("llvm.x86.avx2", "")
        pairs, widen = ("pmaddubs.w", "pmaddw.d") if LANES == 16 else ("pmadd.ub.sw", "pmadd.wd")
        products = [call(builder, f"{prefix}.{pairs}{suffix}", _SHORTS, *pair) for pair in operands]
        shorts = reduce(builder.add, products, builder.bitcast(total, _SHORTS))
        return builder.sitofp(call(builder, f"{prefix}.{widen}{suffix}", WORDS, shorts, _SHORTS(1)), FLOATS)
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
    scale = _scale(builder, values, limits_sums=SUMS_IN_16_BITS and not is_int4)
    inverse, sums = builder.fdiv(FLOATS(1.0), scale), [WORDS(0), WORDS(0)]  # of bytes 0 and 1, and of 2 and 3
    for vector, four in enumerate(values):
        words = WORDS(0)
        for byte, value in enumerate(four):
            shifted = builder.bitcast(builder.fadd(builder.fmul(value, inverse), FLOATS(_SHIFTER)), WORDS)
            sums[byte // 2] = builder.add(sums[byte // 2], builder.sub(shifted, WORDS(_SHIFTER_BITS)))
            words = builder.or_(words, builder.shl(builder.and_(shifted, WORDS(0xFF)), WORDS(8 * byte)))
        write(builder, chunk, I64(vector * LANES), builder.bitcast(words, FLOATS))
    low, high = (builder.mul(total, WORDS(-8 if is_int4 else -128)) for total in sums)
    if SUMS_IN_16_BITS:
        low, high = builder.and_(low, WORDS(0xFFFF)), builder.shl(high, WORDS(16))
    write(builder, chunk, I64(4 * LANES), builder.bitcast(builder.add(low, high), FLOATS))
    write(builder, chunk, I64(5 * LANES), scale)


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
        rows = [[shuffle(builder, *row[i : i + 2], range(size)) for i in range(0, len(row), 2)] for row in rows]
    a, b, c, d = (row[0] for row in rows)
    (ab_low, ab_high), (cd_low, cd_high) = interleave(builder, a, b, 1), interleave(builder, c, d, 1)
    return [*interleave(builder, ab_low, cd_low, 2), *interleave(builder, ab_high, cd_high, 2)]


def _quad_at(builder: ir.IRBuilder, x: ir.Value, index: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(x, [index]), ir.VectorType(ir.FloatType(), 4).as_pointer())


def _scale(builder: ir.IRBuilder, values: Sequence[Sequence[ir.Value]], limits_sums: bool) -> ir.Value:
    """Each lane's scale, which is NaN if one of its values is not finite.

    With `limits_sums`, it is large enough that no int8 weights can overflow a 16-bit sum. Two neighbours are multiplied
    by up to 255 and added with saturation, so they must add up to at most 128. Eight values are multiplied by up to 128
    in one sum, so their magnitudes must add up to at most 255. Rounding adds up to a half to each value.
    """

    def magnitude(value: ir.Value) -> ir.Value:
        return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, value)

    def larger(a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered("<", a, b), b, a)

    pairs = [[four[first : first + 2] for four in values] for first in (0, 2)]
    halves = [[magnitude(value) for pair in half for value in pair] for half in pairs]
    totals, peaks = [reduce(builder.fadd, half) for half in halves], [reduce(larger, half) for half in halves]
    if limits_sums:
        peaks += [reduce(larger, (magnitude(builder.fadd(*pair)) for pair in half)) for half in pairs]
        peaks += [builder.fmul(total, FLOATS(127 / 251)) for total in totals]
    scale = larger(builder.fmul(reduce(larger, peaks), FLOATS(1 / 127)), FLOATS(2.0**-126))
    return builder.fadd(scale, builder.fmul(builder.fadd(*totals), FLOATS(0.0)))
