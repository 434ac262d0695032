"""Linear attention, a few tokens at a time, so that nearly all of the work is matrix products with the state.

Threads split the heads. A head's state is [depth, width] and stays where it is; values lie along the lanes.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from .simd import (
    FLOATS,
    I64,
    INT,
    LOG2_E,
    Pointer,
    broadcast,
    exp2,
    if_less,
    kernel,
    lane_numbers,
    load,
    multiply_add,
    offset,
    primitive,
    read,
    scratch,
    share,
    splat,
    store,
    write,
)
from .target import LANES, ROWS
from .tiles import dot_tile

_CHUNK = 16  # tokens; the work among them grows with its square, and that of storing the state with its inverse
_TILE = 4  # rows of sums in registers
_STRIP = ROWS // 2 * LANES  # their columns: with half of the registers, a whole number of strips fills a usual head
_TINY = 1e-20  # smaller decays count as zero, since denormal numbers are slow


@primitive(types.none, None, INT, INT, None, INT, INT, None, INT, INT, INT, None)
def _product(
    builder: Any,
    a: Any,
    a_row: Any,
    a_step: Any,
    b: Any,
    b_row: Any,
    depth: Any,
    out: Any,
    out_row: Any,
    rows: Any,
    columns: Any,
    keep: Any = None,
) -> None:
    """`out[r, :] = keep[r] * out[r, :] + sum over i of a[r * a_row + i * a_step] * b[i, :]`, for one tile.

    Only the first `rows` and `columns` are written, though `a` is read for a whole tile. No `keep` means zero.
    """

    def scalar(pointer: Any, index: Any) -> Any:
        return broadcast(builder, builder.load(builder.gep(pointer, [index])))

    def emit(masked: bool) -> None:
        lanes = [(I64(at), builder.sub(columns, I64(at)) if masked else None) for at in range(0, _STRIP, LANES)]
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in lanes] for _ in range(_TILE)]
        with cgutils.for_range(builder, depth) as loop:
            line, column = (builder.gep(x, [builder.mul(loop.index, step)]) for x, step in ((b, b_row), (a, a_step)))
            right = [read(builder, line, types.float32, *lane) for lane in lanes]
            for row, cells in enumerate(sums):
                left = scalar(column, builder.mul(I64(row), a_row))
                for cell, value in zip(cells, right, strict=True):
                    builder.store(multiply_add(builder, left, value, builder.load(cell)), cell)
        for row, cells in enumerate(sums):
            with builder.if_then(builder.icmp_signed("<", I64(row), rows), likely=True):
                line = builder.gep(out, [builder.mul(I64(row), out_row)])
                factor = None if keep is None else scalar(keep, I64(row))
                for cell, (at, count) in zip(cells, lanes, strict=True):
                    value = builder.load(cell)
                    if factor is not None:
                        value = multiply_add(builder, factor, read(builder, line, types.float32, at, count), value)
                    write(builder, line, at, value, count)

    with builder.if_else(builder.icmp_signed("<", columns, I64(_STRIP))) as branches:
        for branch, masked in zip(branches, (True, False), strict=True):
            with branch:
                emit(masked)


@kernel
def _gather(x: Pointer, stride: int, count: int, depth: int, out: Pointer) -> None:
    """Copy `count` queries or keys to dense rows, and repeat the last to fill its tile."""
    for t in range((count + _TILE - 1) // _TILE * _TILE):
        for i in range(0, depth, LANES):
            store(out, t * depth + i, load(x, min(t, count - 1) * stride + i, depth - i), depth - i)


@kernel
def _scores(x: Pointer, keys: Pointer, count: int, depth: int, out: Pointer) -> None:
    """`out[t, s] = x[t] . keys[s]`, for the tiles on and below the diagonal."""
    for t in range(0, count, _TILE):
        starts = (t * depth, (t + 1) * depth, (t + 2) * depth, (t + 3) * depth)
        places = (t * _CHUNK, (t + 1) * _CHUNK, (t + 2) * _CHUNK, (t + 3) * _CHUNK)
        for s in range(0, t + 1, _TILE):
            dot_tile(keys, (s, s + 1, s + 2, s + 3), x, starts, out, places, depth, 0)


@kernel
def _decays(log_decay: Pointer, stride: int, count: int, from_start: Pointer, between: Pointer) -> None:
    """What is left at each token t of the chunk's first state, and, in `between[t, s]`, of what token s wrote."""
    for t in range(_CHUNK):
        from_start[t] = log_decay[t * stride] if t < count else 0
    for s in range(0, _CHUNK, LANES):
        store(from_start, s, exp2(load(from_start, s) * LOG2_E))
    for s in range(0, _CHUNK, LANES):
        token, left = lane_numbers() + s, splat(0)
        for t in range(count):
            left = if_less(token, t, left * from_start[t], if_less(t, token, 0, 1))
            left = if_less(left, _TINY, 0, left)
            store(between, t * _CHUNK + s, left)
    for t in range(1, count):
        from_start[t] *= from_start[t - 1]
        if from_start[t] < _TINY:
            from_start[t] = 0


@kernel
def attend(
    part: int,
    parts: int,
    q: Pointer,
    q_stride: int,
    k: Pointer,
    k_stride: int,
    v: Pointer,
    v_stride: int,
    log_decay: Pointer,
    decay_stride: int,
    rate: Pointer,
    rate_stride: int,
    state: Pointer,
    counts: Pointer,
    delta: int,
    out: Pointer,
    rows: int,
    length: int,
    groups: int,
    heads: int,
    depth: int,
    width: int,
) -> None:
    queries, keys, writes = scratch(_CHUNK * depth), scratch(_CHUNK * depth + _TILE), scratch(_CHUNK * _STRIP)
    square, repeat, out_stride = _CHUNK * _CHUNK, heads // groups, heads * width
    scores, overlaps, between, weights = scratch(square), scratch(square), scratch(square), scratch(square)
    from_start, to_end = scratch(_CHUNK), scratch(LANES)
    first, end = share(rows * heads, 1, part, parts)
    for row in range(first // heads, (end + heads - 1) // heads):
        low, high = max(0, first - row * heads), min(heads, end - row * heads)
        real = max(0, min(counts[row], length))
        for token in range(row * length + real, (row + 1) * length):
            for i in range(low * width, high * width, LANES):
                store(out, token * out_stride + i, splat(0), high * width - i)
        for start in range(0, real, _CHUNK):
            token, count = row * length + start, min(_CHUNK, real - start)
            for head in range(low, high):
                if head == low or head % repeat == 0:
                    _gather(offset(q, token * q_stride + head // repeat * depth), q_stride, count, depth, queries)
                    _gather(offset(k, token * k_stride + head // repeat * depth), k_stride, count, depth, keys)
                    _scores(queries, keys, count, depth, scores)
                    if delta:
                        _scores(keys, keys, count, depth, overlaps)
                _decays(offset(log_decay, token * decay_stride + head), decay_stride, count, from_start, between)
                for i in range(0, count * _CHUNK, LANES):
                    store(weights, i, load(between, i) * load(scores, i))
                store(to_end, 0, splat(from_start[count - 1]))

                for column in range(0, width, _STRIP):
                    h, left = offset(state, (row * heads + head) * depth * width + column), min(_STRIP, width - column)
                    values = offset(v, token * v_stride + head * width + column)
                    # What each token writes. The delta rule takes off what the state and earlier writes recall.
                    for t in range(0, count if delta else 0, _TILE):
                        recalls = offset(writes, t * _STRIP)
                        _product(offset(keys, t * depth), depth, 1, h, width, depth, recalls, _STRIP, _TILE, left)
                    for t in range(count):
                        for i in range(0, left, LANES):
                            value = load(values, t * v_stride + i, left - i)
                            if delta:
                                value -= load(writes, t * _STRIP + i, left - i) * from_start[t]
                                for s in range(t):
                                    overlap = between[t * _CHUNK + s] * overlaps[t * _CHUNK + s]
                                    value -= load(writes, s * _STRIP + i) * overlap
                            store(writes, t * _STRIP + i, value * rate[(token + t) * rate_stride + head])
                    # What each token reads, from the state and from the writes up to its own.
                    for t in range(0, count, _TILE):
                        y = offset(out, (token + t) * out_stride + head * width + column)
                        seen, mix, fades = min(count, t + _TILE), offset(weights, t * _CHUNK), offset(from_start, t)
                        _product(offset(queries, t * depth), depth, 1, h, width, depth, y, out_stride, count - t, left)
                        _product(mix, _CHUNK, 1, writes, _STRIP, seen, y, out_stride, count - t, left, fades)
                    # The state after the chunk.
                    for t in range(count):
                        lasting = between[(count - 1) * _CHUNK + t]
                        for i in range(t * _STRIP, t * _STRIP + left, LANES):
                            store(writes, i, load(writes, i) * lasting)
                    for n in range(0, depth, _TILE):
                        tile = offset(h, n * width)
                        _product(offset(keys, n), 1, depth, writes, _STRIP, count, tile, width, depth - n, left, to_end)
