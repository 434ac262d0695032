"""The selective scan, fused with its time step, skip connection and gate. A chunk's states never leave registers."""

import triton
import triton.language as tl

from .functions import LOG2_E, read


@triton.jit
def _compose(decay: tl.tensor, drive: tl.tensor, next_decay: tl.tensor, next_drive: tl.tensor) -> tuple[tl.tensor, ...]:
    """Two steps of `h = decay * h + drive` as one."""
    return decay * next_decay, drive * next_decay + next_drive


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The last term corrects the rounding of `1 + small`, which would cost a small time step most of its digits."""
    small = tl.exp(-tl.abs(x))
    kept = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.log(1 + small) + (small - kept) / (1 + small)


@triton.jit(do_not_specialize=["tokens"])
def scan(
    u: tl.tensor, u_stride: tl.tensor, dt: tl.tensor, dt_stride: tl.tensor, b: tl.tensor, b_stride: tl.tensor,
    c: tl.tensor, c_stride: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    a_log: tl.tensor, skip: tl.tensor, dt_bias: tl.tensor,
    state: tl.tensor, row_stride: tl.tensor, state_stride: tl.tensor, channel_stride: tl.tensor,
    counts: tl.tensor, out: tl.tensor, starts: tl.tensor | None, tokens: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr, STATES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """A program scans CHANNELS channels of one row, with an associative scan within each CHUNK. Pads get zeros.

    A CHUNK of 1 is the decode step's update. `starts` [rows, chunks, N, D] gets the state before each chunk.
    """
    row = (tl.program_id(0) // tl.cdiv(D, CHANNELS)).to(tl.int64)
    d = tl.program_id(0) % tl.cdiv(D, CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    n, t = tl.arange(0, STATES), tl.arange(0, CHUNK)
    cells = (n < N)[:, None] & (d < D)
    state += row * row_stride + n.to(tl.int64)[:, None] * state_stride + d.to(tl.int64) * channel_stride
    count = tl.load(counts + row)
    h = read(state, cells & (count > 0))  # [STATES, CHANNELS]; an idle row's state is neither read nor written
    a = -tl.exp(read(a_log + n[:, None] * D + d, cells)) * LOG2_E
    skip_weight, bias = read(skip + d, d < D), read(dt_bias + d, d < D)

    for start in tl.range(0, tokens, CHUNK, num_stages=3 if CHUNK > 1 else 1):
        if starts is not None:
            tl.store(starts + ((row * tl.cdiv(tokens, CHUNK) + start // CHUNK) * N + n[:, None]) * D + d, h, cells)
        column = (start + t)[:, None]
        token, real = row * tokens + column, (column < count) & (column < tokens)
        wide, narrow = real & (d < D), real & (n < N)[None, :]
        inputs = read(u + token * u_stride + d, wide)  # [CHUNK, CHANNELS]
        step = _softplus(read(dt + token * dt_stride + d, wide) + bias)
        step = tl.where(real, step, 0.0)  # a step of zero leaves the state as it is
        b_t = read(b + token * b_stride + n[None, :], narrow)  # [CHUNK, STATES]
        c_t = read(c + token * c_stride + n[None, :], narrow)
        gates = read(gate + token * gate_stride + d, wide)

        decay = tl.exp2(step[:, None, :] * a[None, :, :])  # [CHUNK, STATES, CHANNELS]
        drive = (step * inputs)[:, None, :] * b_t[:, :, None]
        if CHUNK > 1:
            decay, drive = tl.associative_scan((decay, drive), 0, _compose)
        states = decay * h[None, :, :] + drive
        h = tl.sum(tl.where((t == CHUNK - 1)[:, None, None], states, 0.0), 0)
        y = tl.sum(states * c_t[:, :, None], 1) + skip_weight * inputs
        tl.store(out + token * D + d, y * gates * tl.sigmoid(gates), (column < tokens) & (d < D))

    tl.debug_barrier()  # several warps may read one cell, and all must have done so before one writes it
    tl.store(state, h, cells & (count > 0))


@triton.jit(do_not_specialize=["tokens"])
def backward(
    u: tl.tensor, u_stride: tl.tensor, dt: tl.tensor, dt_stride: tl.tensor, b: tl.tensor, b_stride: tl.tensor,
    c: tl.tensor, c_stride: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    a_log: tl.tensor, skip: tl.tensor, dt_bias: tl.tensor, counts: tl.tensor, starts: tl.tensor, d_out: tl.tensor,
    d_u: tl.tensor, d_dt: tl.tensor, d_gate: tl.tensor, d_bc: tl.tensor, sums: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr, STATES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """The same programs, from the last chunk to the first. Each writes its own share of a sum, so none needs atomics.

    `d_bc` is [programs, tokens, 2, N], and `sums` [rows, N + 2, D] gets the gradients of `a_log`, `skip` and `dt_bias`.
    """
    program = tl.program_id(0).to(tl.int64)
    row, chunks = program // tl.cdiv(D, CHANNELS), tl.cdiv(tokens, CHUNK)
    d = tl.program_id(0) % tl.cdiv(D, CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    n, t = tl.arange(0, STATES), tl.arange(0, CHUNK)
    cells = (n < N)[:, None] & (d < D)
    a = -tl.exp(read(a_log + n[:, None] * D + d, cells))[None, :, :]
    skip_weight, bias = read(skip + d, d < D), read(dt_bias + d, d < D)
    count = tl.minimum(tl.load(counts + row), tokens)
    d_next, d_a = tl.zeros((STATES, CHANNELS), tl.float32), tl.zeros((STATES, CHANNELS), tl.float32)
    d_skip, d_bias = tl.zeros((1, CHANNELS), tl.float32), tl.zeros((1, CHANNELS), tl.float32)

    for done in range(chunks):
        chunk = chunks - 1 - done
        column = (chunk * CHUNK + t)[:, None]
        token, real, followed = row * tokens + column, column < count, column + 1 < count
        wide, narrow = real & (d < D), real & (n < N)[None, :]
        inputs, gates = read(u + token * u_stride + d, wide), read(gate + token * gate_stride + d, wide)
        raw = read(dt + token * dt_stride + d, wide) + bias
        step = tl.where(real, _softplus(raw), 0.0)
        next_step = tl.where(followed, _softplus(read(dt + (token + 1) * dt_stride + d, followed & wide) + bias), 0.0)
        b_t = read(b + token * b_stride + n[None, :], narrow)[:, :, None]
        c_t = read(c + token * c_stride + n[None, :], narrow)[:, :, None]
        d_gated, sigmoid = read(d_out + token * D + d, wide), tl.sigmoid(gates)
        d_y = d_gated * gates * sigmoid

        drive = (step * inputs)[:, None, :] * b_t
        decay, states = tl.associative_scan((tl.exp2(step[:, None, :] * a * LOG2_E), drive), 0, _compose)
        states += decay * read(starts + ((row * chunks + chunk) * N + n[:, None]) * D + d, cells)[None, :, :]
        # The states' gradients obey the same recurrence, reversed, with each decay moved one token earlier.
        later = tl.exp2(next_step[:, None, :] * a * LOG2_E)
        later, d_states = tl.associative_scan((later, d_y[:, None, :] * c_t), 0, _compose, reverse=True)
        d_states += later * d_next[None, :, :]
        d_next = tl.sum(tl.where((t == 0)[:, None, None], d_states, 0.0), 0)

        d_exponent, d_drive = d_states * (states - drive) * a, tl.sum(d_states * b_t, 1)
        d_raw = tl.where(real, (tl.sum(d_exponent, 1) + d_drive * inputs) * tl.sigmoid(raw), 0.0)
        y = tl.sum(states * c_t, 1) + skip_weight * inputs
        d_a += tl.sum(d_exponent * step[:, None, :], 0)
        d_skip += tl.sum(d_y * inputs, 0, keep_dims=True)
        d_bias += tl.sum(d_raw, 0, keep_dims=True)
        place, exists = token * D + d, (column < tokens) & (d < D)
        tl.store(d_u + place, d_y * skip_weight + d_drive * step, exists)
        tl.store(d_dt + place, d_raw, exists)
        tl.store(d_gate + place, d_gated * y * sigmoid * (1 + gates * (1 - sigmoid)), exists)
        pair, listed = d_bc + (program * tokens + column) * 2 * N + n[None, :], (column < tokens) & (n < N)[None, :]
        tl.store(pair, tl.sum(d_states * (step * inputs)[:, None, :], 2), listed)
        tl.store(pair + N, tl.sum(states * d_y[:, None, :], 2), listed)

    sums += row * (N + 2) * D + d
    tl.store(sums + n[:, None] * D, d_a, cells)
    tl.store(sums + N * D, d_skip, d < D)
    tl.store(sums + (N + 1) * D, d_bias, d < D)
