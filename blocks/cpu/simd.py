"""A float32 vector type for Numba, as wide as the processor's registers.

Numba's own vectoriser handles neither 16-bit floats nor register tiles, so kernels spell their vectors out.
Arithmetic on a vector and a scalar applies the scalar to every lane.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model, type_callable

from .target import FAST_MASKS, LANES

# Numba has no 16-bit floats, so the element type of a pointer says how to read its bits.
BFLOAT16, FLOAT16, PAIR = types.uint16, types.int16, types.uint32  # a pair is two bfloat16 in one word

OPTIONS = {"_nrt": False, "error_model": "numpy"}  # no allocation and no exceptions, so no need of a runtime
kernel = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS)

# For annotations; Numba infers the real types.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
LOG2_E = math.log2(math.e)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


vector = VectorType()


@register_model(VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


# Emitters: these build LLVM instructions, for the primitives below and for `tiles`.


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def interleave(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, run: int) -> list[ir.Value]:
    """Runs of one or two lanes from a and b in turn, within each four lanes: from the low two, then the high two."""
    order = (0, LANES, 1, LANES + 1) if run == 1 else (0, 1, LANES, LANES + 1)
    return [shuffle(builder, a, b, (start + i for start in range(half, LANES, 4) for i in order)) for half in (0, 2)]


def lane_sums(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Vectors whose lanes are, in order, the sums of the given ones. Each step makes one vector of two."""
    for step in range(LANES.bit_length() - 1):
        pairs = list(zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False))
        if step < 2:
            parts = [interleave(builder, a, b, step + 1) for a, b in pairs]
        else:  # the even and the odd runs of four lanes
            orders = [[i for i in range(2 * LANES) if i // 4 % 2 == parity] for parity in (0, 1)]
            parts = [[shuffle(builder, a, b, order) for order in orders] for a, b in pairs]
        vectors = [builder.fadd(*part) for part in parts]
    return vectors


def broadcast(builder: Any, scalar: Any) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, one, one, [0] * LANES)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def prefetch(builder: Any, address: Any, locality: int) -> None:
    address = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))


def opaque(builder: ir.IRBuilder, index: ir.Value) -> ir.Value:
    """The same loop index. LLVM then adds it to each pointer, where it would keep a running copy of every one."""
    return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [index], side_effect=False)


def _lanes_at(builder: Any, pointer: Any, index: Any, element: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(element, LANES).as_pointer())


def _first_lanes(builder: Any, count: Any) -> Any:
    count = builder.trunc(call(builder, "llvm.smin.i64", I64, count, I64(LANES)), I32)
    return builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, count))


def _whole_or_masked(builder: Any, count: Any, whole: Callable[[], None], masked: Callable[[], None]) -> None:
    """Emit the access to `count` lanes. Without AVX-512, a masked access costs many plain ones, so branch around it."""
    if count is None:
        whole()
    elif FAST_MASKS:
        masked()
    else:
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (is_whole, is_partial):
            with is_whole:
                whole()
            with is_partial:
                masked()


def _memory_type(element: Any) -> tuple[Any, str]:
    return (F32, "f32") if element == types.float32 else (ir.IntType(element.bitwidth), f"i{element.bitwidth}")


def read(builder: Any, pointer: Any, element: Any, index: Any, count: Any = None) -> Any:
    """A vector of `element`s as float32; pairs keep their bits. Lanes from `count` on are zero, and are not read."""
    stored, suffix = _memory_type(element)
    address = _lanes_at(builder, pointer, index, stored)
    kind = ir.VectorType(stored, LANES)
    loaded = cgutils.alloca_once(builder, kind)

    def whole() -> None:
        builder.store(builder.load(address, align=1), loaded)

    def masked() -> None:
        name, mask = f"llvm.masked.load.v{LANES}{suffix}.p0", _first_lanes(builder, count)
        builder.store(call(builder, name, kind, address, I32(1), mask, kind(None)), loaded)

    _whole_or_masked(builder, count, whole, masked)
    raw = builder.load(loaded)
    if element == BFLOAT16:
        raw = builder.shl(builder.zext(raw, WORDS), WORDS(16))
    elif element == FLOAT16:
        raw = builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    elif element == types.int8:
        raw = builder.sitofp(raw, FLOATS)
    return builder.bitcast(raw, FLOATS)


def transposed(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """The columns of a square of LANES vectors. Of only four vectors, those of each square of 4 x 4 lanes."""
    fours = []
    for a, b, c, d in zip(rows[::4], rows[1::4], rows[2::4], rows[3::4], strict=True):
        (ab_low, ab_high), (cd_low, cd_high) = interleave(builder, a, b, 1), interleave(builder, c, d, 1)
        fours.append([*interleave(builder, ab_low, cd_low, 2), *interleave(builder, ab_high, cd_high, 2)])
    columns = [deinterleaved(builder, [four[column] for four in fours], run=4) for column in range(4)]
    return [columns[column][four] for four in range(len(fours)) for column in range(4)]


def deinterleaved(builder: ir.IRBuilder, vectors: list[ir.Value], run: int = 1) -> list[ir.Value]:
    """Deal out the runs of lanes in these vectors, in order, to as many new vectors."""
    orders = [[i for i in range(2 * LANES) if i // run % 2 == parity] for parity in (0, 1)]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [shuffle(builder, a, b, order) for order in orders for a, b in pairs]
    return vectors


def read_columns(
    builder: ir.IRBuilder, matrix: ir.Value, column: int, stride: ir.Value, rows: ir.Value | None
) -> list[ir.Value]:
    """Four vectors of words: 16 bytes from `column` on, with a row in each lane. Past `rows`, the last is repeated."""
    quads = []
    for row in row_starts(builder, matrix, stride, rows):
        address = builder.bitcast(builder.gep(row, [I64(column)]), ir.VectorType(I32, 4).as_pointer())
        quads.append(builder.load(address, align=1))
    parts = [quads[first::4] for first in range(4)]
    while len(parts[0]) > 1:
        size = 2 * parts[0][0].type.count
        parts = [[shuffle(builder, p[i], p[i + 1], range(size)) for i in range(0, len(p), 2)] for p in parts]
    return transposed(builder, [part[0] for part in parts])


def row_starts(builder: ir.IRBuilder, matrix: ir.Value, stride: ir.Value, rows: ir.Value | None) -> list[ir.Value]:
    """Of LANES rows. Past `rows`, the last is repeated."""
    numbers = [I64(lane) for lane in range(LANES)]
    if rows is not None:
        numbers = [call(builder, "llvm.smin.i64", I64, number, builder.sub(rows, I64(1))) for number in numbers]
    return [builder.gep(matrix, [builder.mul(number, stride)]) for number in numbers]


def write(builder: Any, pointer: Any, index: Any, value: Any, count: Any = None) -> None:
    """Store a vector's bits to elements as wide as its lanes; with `count`, only that many lanes."""
    address = _lanes_at(builder, pointer, index, value.type.element)

    def whole() -> None:
        builder.store(value, address, align=1)

    def masked() -> None:
        name = f"llvm.masked.store.v{LANES}{value.type.element.intrinsic_name}.p0"
        call(builder, name, ir.VoidType(), value, address, I32(1), _first_lanes(builder, count))

    _whole_or_masked(builder, count, whole, masked)


def _narrowed(builder: ir.IRBuilder, value: ir.Value, element: types.Type) -> ir.Value:
    """The bits of these floats as `element`s. It rounds to the nearest, and ties to even, as torch does."""
    shorts = ir.VectorType(I16, LANES)
    if element == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES)), shorts)
    if element != BFLOAT16:
        return value
    bits = builder.bitcast(value, WORDS)
    is_odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    rounded = builder.lshr(builder.add(bits, builder.add(is_odd, WORDS(0x7FFF))), WORDS(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), WORDS(0x7FC0), rounded), shorts)


# Primitives: what kernels call.


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels.

    A parameter is the type that its argument is cast to, or None for any: such a value comes with its `.kind`.
    `result` is a type, or the index of the argument whose type it shares.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def function(*arguments: Any) -> Any:
            raise TypeError(f"{emit.__name__} runs only inside a kernel")

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            cast = []
            for value, kind, wanted in zip(values, signature.args, parameters, strict=False):
                if wanted is None:
                    value.kind = kind
                elif wanted == vector and kind != vector:
                    value = broadcast(builder, context.cast(builder, value, kind, types.float32))
                else:
                    value = context.cast(builder, value, kind, wanted)
                cast.append(value)
            value = emit(builder, *cast)
            return context.get_dummy_value() if value is None else value

        class Typing(AbstractTemplate):
            key = function

            def generic(self, kinds: Any, named: Any) -> Any:
                kinds = [types.unliteral(kind) for kind in kinds]
                return (kinds[result] if isinstance(result, int) else result)(*kinds)

        function.__name__, function.__doc__ = emit.__name__, emit.__doc__
        infer_global(function, types.Function(Typing))
        lower_builtin(function, types.VarArg(types.Any))(lower)
        return function

    return decorate


def _operator(instruction: str, *operators: Any) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            value if kind == vector else broadcast(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(*operands, flags=("contract",))

    for symbol in operators:
        type_callable(symbol)(lambda _: lambda a, b: vector if vector in (a, b) else None)
        for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(symbol, *kinds)(lower)


_operator("fadd", operator.add, operator.iadd)
_operator("fsub", operator.sub, operator.isub)
_operator("fmul", operator.mul, operator.imul)
_operator("fdiv", operator.truediv)

INT = types.int64


@primitive(vector, None, INT, INT)
def load(builder: Any, pointer: Any, index: Any, count: Any = None) -> Any:
    """`load(pointer, index[, count])`: see `read`."""
    return read(builder, pointer, pointer.kind.dtype, index, count)


@primitive(types.none, None, INT, vector, INT)
def store(builder: Any, pointer: Any, index: Any, value: Any, count: Any = None) -> None:
    """`store(pointer, index, value[, count])`: see `write`. A pointer to 16-bit floats gets them rounded."""
    write(builder, pointer, index, _narrowed(builder, value, pointer.kind.dtype), count)


@primitive(types.none, None, INT)
def fetch(builder: Any, pointer: Any, index: Any) -> None:
    """Prefetch an element that will be needed soon. It need not exist."""
    prefetch(builder, builder.gep(pointer, [index]), locality=2)


@primitive(0, None, INT)
def offset(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.gep(pointer, [index])


@primitive(types.CPointer(types.float32), INT)
def scratch(builder: Any, count: Any) -> Any:
    """Room for `count` floats on the stack, until the kernel returns. Not for use inside a loop."""
    memory = builder.alloca(F32, count)
    memory.align = 64
    return memory


@primitive(types.CPointer(INT), INT)
def integer_scratch(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.alloca(I64, count)


@primitive(INT, None)
def per_line(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """The elements in a cache line."""
    return I64(512 // pointer.kind.dtype.bitwidth)


@primitive(vector, vector)
def splat(builder: Any, value: Any) -> Any:
    return value


@primitive(vector)
def lane_numbers(builder: Any) -> Any:
    return FLOATS([float(lane) for lane in range(LANES)])


@primitive(vector, vector, vector, vector, vector)
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive(types.float32, vector)
def total(builder: Any, value: Any) -> Any:
    return _fold(builder, value, builder.fadd)


@primitive(types.float32, vector)
def largest(builder: Any, value: Any) -> Any:
    return _fold(builder, value, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


def _fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := value.type.count // 2) > 0:
        value = combine(*(shuffle(builder, value, value, range(start, start + half)) for start in (0, half)))
    return builder.extract_element(value, I32(0))


_EXP2 = (
    1.0,
    0.693146978,
    0.240222421,
    0.0555073374,
    0.00967151266,
    0.00132647269,
)  # fitted on [-0.5, 0.5], to a relative 1e-7


@primitive(vector, vector)
def exp2(builder: Any, x: Any) -> Any:
    """Two to the power x, for x up to 127. Exactly zero from -127 down."""
    x = builder.select(builder.fcmp_ordered("<", x, FLOATS(-127.0)), FLOATS(-127.0), x)
    shifter = FLOATS(1.5 * 2**23 + 127)  # adding it leaves round(x) + 127 in the low bits
    shifted = builder.fadd(x, shifter)
    fraction = builder.fsub(x, builder.fsub(shifted, shifter))
    series = FLOATS(_EXP2[-1])
    for coefficient in reversed(_EXP2[:-1]):
        series = multiply_add(builder, series, fraction, FLOATS(coefficient))
    return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS))


@kernel
def divide_up(a: int, b: int) -> int:
    return (a + b - 1) // b


@kernel
def share(count: int, step: int, part: int, parts: int) -> tuple[int, int]:
    """This part's range of `count` items, cut at multiples of `step`."""
    steps = (count + step - 1) // step
    return steps * part // parts * step, min(count, steps * (part + 1) // parts * step)
