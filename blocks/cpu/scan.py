"""The selective scan, fused with its softplus, skip and gate. Channels lie along the lanes, and threads split them."""

from .functions import exp, softplus
from .simd import LOG2_E, Pointer, exp2, fetch, kernel, load, offset, scratch, share, splat, store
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
    """If there are `chunks`, `starts` [chunks, rows, states, channels] gets the state before each."""
    block = 4 * _CHANNELS if length == 1 and states <= 64 else _CHANNELS  # one token reuses nothing: longer runs win
    rates, hidden = scratch(block * states), scratch(block * states)  # both [vector, state, lane]
    first, end = share(channels, LANES, part, parts)
    for turn in range((end - first + block - 1) // block):
        start = first + turn * block
        width = min(block, end - start)
        for n in range(states):
            for d in range(0, width, LANES):
                fetch(state, n * channels + start + d)
                store(rates, d * states + n * LANES, exp(load(a_log, n * channels + start + d, width - d)) * -LOG2_E)
        for row in range(rows):
            kept = offset(state, row * states * channels + start)
            for n in range(states):
                for d in range(0, width, LANES):
                    fetch(kept, (states + n) * channels + d)  # the next row's; its pieces are too short to be foreseen
                    store(hidden, d * states + n * LANES, load(kept, n * channels + d, width - d))
            for t in range(row * length, (row + 1) * length):
                b_t, c_t = offset(b, t * b_stride), offset(c, t * c_stride)
                if chunks and (t - row * length) % SCAN_CHUNK == 0:
                    before = offset(starts, ((t - row * length) // SCAN_CHUNK * rows + row) * states * channels + start)
                    _put(hidden, before, states, channels, width)
                for d in range(0, width, LANES):
                    at, left, y = start + d, width - d, splat(0)
                    if t - row * length < counts[row]:
                        x, g = load(u, t * u_stride + at, left), load(gate, t * gate_stride + at, left)
                        step = softplus(load(dt, t * dt_stride + at, left) + load(dt_bias, at, left))
                        drive, y = step * x, load(skip, at, left) * x
                        for n in range(states):
                            cell = d * states + n * LANES
                            h = exp2(step * load(rates, cell)) * load(hidden, cell) + drive * b_t[n]
                            store(hidden, cell, h)
                            y += h * c_t[n]
                        y *= g / (1 + exp(0 - g))
                    store(out, t * channels + at, y, left)
            _put(hidden, kept, states, channels, width)


@kernel
def _put(hidden: Pointer, state: Pointer, states: int, channels: int, width: int) -> None:
    for n in range(states):
        for d in range(0, width, LANES):
            store(state, n * channels + d, load(hidden, d * states + n * LANES), width - d)
