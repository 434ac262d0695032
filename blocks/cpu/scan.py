"""The selective scan, fused with its softplus, skip and gate. Channels lie along the lanes, and threads split them."""

from .functions import exp, softplus
from .helping import NO_ITEM, blocks_per_part, next_item
from .simd import LOG2_E, Pointer, exp2, fetch, kernel, load, offset, scratch, share, store
from .small_matrices import copy_rows, fetch_rows, fill_zeros
from .target import LANES, SCAN_CHUNK

_CHANNELS = 128  # scanned together, so that their decays and states stay in the first-level cache


@kernel
def scan(
    part: int,
    parts: int,
    claims: Pointer,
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
    in_place = length == 1
    block = 4 * _CHANNELS if in_place and states <= 64 else _CHANNELS
    rates, hidden = scratch(states * block), scratch(states * block)
    steps, drives, y = scratch(block), scratch(block), scratch(block)
    blocks, item = blocks_per_part(channels, block, parts), NO_ITEM
    while True:
        item = next_item(claims, part, parts, blocks, item)
        if item == NO_ITEM:
            return
        first, end = share(channels, LANES, item // blocks, parts)
        start = first + item % blocks * block
        width = min(block, end - start)
        if width <= 0:
            continue
        fetch_rows(offset(a_log, start), channels, states, width)
        fetch_rows(offset(skip, start), 0, 1, width)
        fetch_rows(offset(dt_bias, start), 0, 1, width)
        for n in range(states):
            for d in range(0, width, LANES):
                fetch(state, n * channels + start + d)
                store(rates, n * block + d, exp(load(a_log, n * channels + start + d, width - d)) * -LOG2_E)
        for row in range(rows):
            real = max(0, min(counts[row], length))
            for token in range(row * length + real, (row + 1) * length):
                fill_zeros(offset(out, token * channels + start), width)
            if real == 0:
                continue
            row_state = offset(state, row * states * channels + start)
            h, stride = (row_state, channels) if in_place else (hidden, block)
            ahead = states * channels if in_place and row + 1 < rows else 0  # to the next row's state
            if not in_place:
                copy_rows(hidden, block, row_state, channels, states, width)
            for t in range(real):
                token = row * length + t
                if chunks and t % SCAN_CHUNK == 0:
                    checkpoint = offset(starts, (t // SCAN_CHUNK * rows + row) * states * channels + start)
                    copy_rows(checkpoint, channels, h, stride, states, width)
                for d in range(0, width, LANES):
                    at, left = start + d, width - d
                    x = load(u, token * u_stride + at, left)
                    step = softplus(load(dt, token * dt_stride + at, left) + load(dt_bias, at, left))
                    store(steps, d, step)
                    store(drives, d, step * x)
                    store(y, d, load(skip, at, left) * x)
                for n in range(states):
                    b_n, c_n = b[token * b_stride + n], c[token * c_stride + n]
                    _advance(offset(h, n * stride), ahead, offset(rates, n * block), steps, drives, b_n, c_n, y, width)
                for d in range(0, width, LANES):
                    g = load(gate, token * gate_stride + start + d, width - d)
                    store(out, token * channels + start + d, load(y, d) * (g / (1 + exp(0 - g))), width - d)
            if not in_place:
                copy_rows(row_state, channels, hidden, block, states, width)


@kernel
def _advance(
    h: Pointer, ahead: int, rates: Pointer, steps: Pointer, drives: Pointer, b: float, c: float, y: Pointer, width: int
) -> None:
    """Move one state of `width` channels on by a token, and add what it gives to y. It prefetches `ahead` of h."""
    for d in range(0, width, LANES):
        fetch(h, ahead + d)
        updated = exp2(load(steps, d) * load(rates, d)) * load(h, d, width - d) + load(drives, d) * b
        store(h, d, updated, width - d)
        store(y, d, load(y, d) + updated * c)
