"""The selective scan, fused with its softplus, skip and gate. Channels lie along the lanes, and threads split them."""

from .functions import exp, softplus
from .simd import LOG2_E, Pointer, Vector, exp2, fetch, kernel, load, offset, scratch, share, splat, store
from .small_matrices import copy_rows, fetch_rows, fill_zeros
from .target import LANES, SCAN_CHUNK

_CHANNELS = 128  # scanned together, so that their decays and states stay in the first-level cache


@kernel
def scan(
    part: int,
    parts: int,
    u: Pointer,
    u_stride: int,
    dt: Pointer,
    dt_stride: int,
    b: Pointer,
    b_stride: int,
    c: Pointer,
    c_stride: int,
    gate: Pointer,
    gate_stride: int,
    a_log: Pointer,
    skip: Pointer,
    dt_bias: Pointer,
    state: Pointer,
    counts: Pointer,
    out: Pointer,
    starts: Pointer,
    chunks: int,
    rows: int,
    length: int,
    states: int,
    channels: int,
) -> None:
    """If `chunks` is not zero, `starts` [chunks, rows, states, channels] gets the state before each chunk."""
    # A single token reuses nothing, so it gains more from reading memory in long runs than from staying in the cache.
    block = 4 * _CHANNELS if length == 1 and states <= 64 else _CHANNELS
    rates, hidden = scratch(block * states), scratch(block * states)  # both [vector, state, lane]
    first, end = share(channels, LANES, part, parts)
    for number in range((end - first + block - 1) // block):
        start = first + number * block
        width = min(block, end - start)
        fetch_rows(offset(a_log, start), channels, states, width)
        fetch_rows(offset(skip, start), 0, 1, width)
        fetch_rows(offset(dt_bias, start), 0, 1, width)
        for n in range(states):
            for d in range(0, width, LANES):
                fetch(state, n * channels + start + d)
                store(rates, d * states + n * LANES, exp(load(a_log, n * channels + start + d, width - d)) * -LOG2_E)
        for row in range(rows):
            real = max(0, min(counts[row], length))
            for token in range(row * length + real, (row + 1) * length):
                fill_zeros(offset(out, token * channels + start), width)
            if real == 0:
                continue
            row_state = offset(state, row * states * channels + start)
            in_place = length == 1  # a copy in the cache pays only for several tokens
            for n in range(0 if in_place else states):
                for d in range(0, width, LANES):
                    store(hidden, d * states + n * LANES, load(row_state, n * channels + d, width - d))
            for t in range(real):
                token = row * length + t
                b_t, c_t = offset(b, token * b_stride), offset(c, token * c_stride)
                if chunks and t % SCAN_CHUNK == 0:
                    checkpoint = offset(starts, (t // SCAN_CHUNK * rows + row) * states * channels + start)
                    if in_place:
                        copy_rows(checkpoint, channels, row_state, channels, states, width)
                    else:
                        _store_state(hidden, checkpoint, states, channels, width)
                for d in range(0, width, LANES):
                    at, left = start + d, width - d
                    x, g = load(u, token * u_stride + at, left), load(gate, token * gate_stride + at, left)
                    step = softplus(load(dt, token * dt_stride + at, left) + load(dt_bias, at, left))
                    drive, y = step * x, load(skip, at, left) * x
                    rate = offset(rates, d * states)
                    if in_place:
                        for n in range(states if row + 1 < rows else 0):  # prefetch the next row's state
                            fetch(row_state, (states + n) * channels + d)
                        y += _advance(offset(row_state, d), channels, left, rate, step, drive, b_t, c_t, states)
                    else:
                        y += _advance(offset(hidden, d * states), LANES, LANES, rate, step, drive, b_t, c_t, states)
                    store(out, token * channels + at, y * (g / (1 + exp(0 - g))), left)
            if not in_place:
                _store_state(hidden, row_state, states, channels, width)


@kernel
def _advance(
    h: Pointer,
    stride: int,
    lanes: int,
    rates: Pointer,
    step: Vector,
    drive: Vector,
    b: Pointer,
    c: Pointer,
    states: int,
) -> Vector:
    """Move the states of a vector of channels on by one token, and read them out. They lie `stride` apart."""
    y = splat(0)
    for n in range(states):
        updated = exp2(step * load(rates, n * LANES)) * load(h, n * stride, lanes) + drive * b[n]
        store(h, n * stride, updated, lanes)
        y += updated * c[n]
    return y


@kernel
def _store_state(hidden: Pointer, state: Pointer, states: int, channels: int, width: int) -> None:
    for n in range(states):
        for d in range(0, width, LANES):
            store(state, n * channels + d, load(hidden, d * states + n * LANES), width - d)
