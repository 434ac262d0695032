"""Operations on matrices small enough to stay in cache. Each matrix is a pointer and the stride between its rows."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .simd import (
    FLOATS,
    I64,
    INT,
    Pointer,
    broadcast,
    call,
    fetch,
    kernel,
    load,
    multiply_add,
    offset,
    per_line,
    primitive,
    read,
    splat,
    store,
    total,
    write,
)
from .target import LANES, ROWS
from .tiles import transpose

_TILE_ROWS, _TILE_VECTORS = 4, ROWS // 2  # a tile of sums takes half of the registers, and divides the usual head sizes


@primitive(types.none, None, INT, None, INT, INT, None, INT, INT, INT, INT, types.float32, None)
def _gemm(builder: Any, *arguments: Any) -> None:
    """Call the function that `_emit_gemm` writes. Inlining it at each use would multiply the time to compile."""
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, "blockloom_gemm")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        _emit_gemm(ir.IRBuilder(function.append_basic_block()), *function.args)
    builder.call(function, arguments)


def _emit_gemm(
    builder: Any,
    out: Any,
    out_stride: Any,
    a: Any,
    a_stride: Any,
    a_step: Any,
    b: Any,
    b_stride: Any,
    rows: Any,
    depth: Any,
    columns: Any,
    beta: Any,
    c: Any,
) -> None:
    """`out[r, :] = beta * c[r, :] + sum over i of a[r * a_stride + i * a_step] * b[i, :]`.

    `c` has the stride of `out`, and is not read if `beta` is zero.
    """
    last_row = builder.sub(rows, I64(1))
    adds, factor = builder.fcmp_unordered("!=", beta, beta.type(0)), broadcast(builder, beta)

    def row_of(matrix: Any, row: Any, stride: Any) -> Any:
        return builder.gep(matrix, [builder.mul(row, stride)])

    def tile(first_row: Any, column: Any, vectors: int, count: Any) -> None:
        indices = [builder.add(column, I64(number * LANES)) for number in range(vectors)]
        tile_rows = [builder.add(first_row, I64(number)) for number in range(_TILE_ROWS)]
        # A tile that reaches past the last row computes that row again, and does not store the result.
        a_rows = [row_of(a, call(builder, "llvm.smin.i64", I64, row, last_row), a_stride) for row in tile_rows]
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in indices] for _ in tile_rows]
        with cgutils.for_range(builder, depth) as loop:
            right = [read(builder, row_of(b, loop.index, b_stride), types.float32, index, count) for index in indices]
            for a_row, cells in zip(a_rows, sums, strict=True):
                left = broadcast(builder, builder.load(row_of(a_row, loop.index, a_step)))
                for cell, value in zip(cells, right, strict=True):
                    builder.store(multiply_add(builder, left, value, builder.load(cell)), cell)
        for row, cells in zip(tile_rows, sums, strict=True):
            with builder.if_then(builder.icmp_signed("<", row, rows), likely=True):
                with builder.if_then(adds):
                    for cell, index in zip(cells, indices, strict=True):
                        old = read(builder, row_of(c, row, out_stride), types.float32, index, count)
                        builder.store(multiply_add(builder, factor, old, builder.load(cell)), cell)
                for cell, index in zip(cells, indices, strict=True):
                    write(builder, row_of(out, row, out_stride), index, builder.load(cell), count)

    # Whole tiles first, then single vectors, then the columns that don't fill a vector.
    whole_tiles, whole_vectors = (builder.and_(columns, I64(-size)) for size in (_TILE_VECTORS * LANES, LANES))
    with cgutils.for_range_slice(builder, I64(0), rows, I64(_TILE_ROWS)) as (first_row, _):
        with cgutils.for_range_slice(builder, I64(0), whole_tiles, I64(_TILE_VECTORS * LANES)) as (column, _):
            tile(first_row, column, _TILE_VECTORS, None)
        with cgutils.for_range_slice(builder, whole_tiles, whole_vectors, I64(LANES)) as (column, _):
            tile(first_row, column, 1, None)
        with builder.if_then(builder.icmp_signed("<", whole_vectors, columns)):
            tile(first_row, whole_vectors, 1, builder.sub(columns, whole_vectors))
    builder.ret_void()


@kernel
def matmul(
    out: Pointer,
    out_stride: int,
    a: Pointer,
    a_stride: int,
    b: Pointer,
    b_stride: int,
    shape: tuple[int, int, int],
    beta: float,
) -> None:
    """`out = beta * out + a @ b`. The `shape` is (M, K, N), for a [M, K] and b [K, N]."""
    _gemm(out, out_stride, a, a_stride, 1, b, b_stride, shape[0], shape[1], shape[2], beta, out)


@kernel
def matmul_transposed(
    out: Pointer,
    out_stride: int,
    a: Pointer,
    a_stride: int,
    b: Pointer,
    b_stride: int,
    shape: tuple[int, int, int],
    beta: float,
    c: Pointer,
) -> None:
    """`out = beta * c + a.T @ b`. The `shape` is (M, K, N), for a [K, M] and b [K, N]. `c` has the stride of `out`."""
    _gemm(out, out_stride, a, 1, a_stride, b, b_stride, shape[0], shape[1], shape[2], beta, c)


@kernel
def fill_zeros(out: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(out, i, splat(0), count - i)


@kernel
def copy_rows(out: Pointer, out_stride: int, x: Pointer, x_stride: int, rows: int, columns: int) -> None:
    for row in range(rows):
        for i in range(0, columns, LANES):
            store(out, row * out_stride + i, load(x, row * x_stride + i, columns - i), columns - i)


@kernel
def fetch_rows(x: Pointer, x_stride: int, rows: int, columns: int) -> None:
    """Prefetch them all at once. The processor cannot predict short rows, and would wait for each in turn."""
    for i in range(0, columns, per_line(x)):
        for row in range(rows):
            fetch(x, row * x_stride + i)


@kernel
def scale_rows(out: Pointer, out_stride: int, x: Pointer, x_stride: int, by: Pointer, rows: int, columns: int) -> None:
    """`out[r, :] = by[r] * x[r, :]`."""
    for row in range(rows):
        factor = by[row]
        for i in range(0, columns, LANES):
            store(out, row * out_stride + i, load(x, row * x_stride + i, columns - i) * factor, columns - i)


@kernel
def copy_transposed(out: Pointer, out_stride: int, x: Pointer, x_stride: int, rows: int, columns: int) -> None:
    """`out = x.T`, for x [rows, columns]."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            source, target = offset(x, row * x_stride + column), offset(out, column * out_stride + row)
            if row + LANES <= rows and column + LANES <= columns:
                transpose(source, x_stride, target, out_stride)
            else:
                for r in range(min(LANES, rows - row)):
                    for c in range(min(LANES, columns - column)):
                        target[c * out_stride + r] = source[r * x_stride + c]


@kernel
def dot(x: Pointer, y: Pointer, count: int) -> float:
    """It keeps four sums, so that an addition need not wait for the one before."""
    first = second = third = fourth = splat(0)
    unrolled = count - count % (4 * LANES)
    for i in range(0, unrolled, 4 * LANES):
        first += load(x, i) * load(y, i)
        second += load(x, i + LANES) * load(y, i + LANES)
        third += load(x, i + 2 * LANES) * load(y, i + 2 * LANES)
        fourth += load(x, i + 3 * LANES) * load(y, i + 3 * LANES)
    for i in range(unrolled, count, LANES):
        first += load(x, i, count - i) * load(y, i, count - i)
    return total((first + second) + (third + fourth))
