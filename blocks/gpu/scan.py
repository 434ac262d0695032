"""The selective scan, fused with its time step, skip connection and gate. A chunk's states never leave registers."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _then(decay: tl.tensor, drive: tl.tensor, next_decay: tl.tensor, next_drive: tl.tensor) -> tuple[tl.tensor, ...]:
    """Two steps of `h = decay * h + drive` as one."""
    return decay * next_decay, drive * next_decay + next_drive


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Time steps are small, so this makes up for what rounding `1 + small` loses."""
    small = tl.exp(-tl.abs(x))
    kept = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.log(1 + small) + (small - kept) / (1 + small)


@triton.jit
def _read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def scan(
    u: tl.tensor, u_stride: tl.tensor, dt: tl.tensor, dt_stride: tl.tensor, b: tl.tensor, b_stride: tl.tensor,
    c: tl.tensor, c_stride: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor,
    a_log: tl.tensor, skip: tl.tensor, dt_bias: tl.tensor,
    state: tl.tensor, row_stride: tl.tensor, state_stride: tl.tensor, channel_stride: tl.tensor,
    counts: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, CHUNK: tl.constexpr, STATES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes CHANNELS of one row through all tokens, associatively within each CHUNK. Pads get zeros.

    A CHUNK of 1 is the decode step's update.
    """
    row = (tl.program_id(0) // tl.cdiv(D, CHANNELS)).to(tl.int64)
    d = tl.program_id(0) % tl.cdiv(D, CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    n, t = tl.arange(0, STATES), tl.arange(0, CHUNK)
    cells = (n < N)[:, None] & (d < D)
    state += row * row_stride + n.to(tl.int64)[:, None] * state_stride + d.to(tl.int64) * channel_stride
    h = _read(state, cells)  # [STATES, CHANNELS]
    a = -tl.exp(_read(a_log + n[:, None] * D + d, cells)) * _LOG2_E
    passed, bias, count = _read(skip + d, d < D), _read(dt_bias + d, d < D), tl.load(counts + row)

    for start in tl.range(0, tokens, CHUNK, num_stages=3 if CHUNK > 1 else 1):
        column = (start + t)[:, None]
        token, real = row * tokens + column, (column < count) & (column < tokens)
        wide, narrow = real & (d < D), real & (n < N)[None, :]
        inputs = _read(u + token * u_stride + d, wide)  # [CHUNK, CHANNELS]
        step = _softplus(_read(dt + token * dt_stride + d, wide) + bias)
        step = tl.where(real, step, 0.0)  # a step of zero leaves the state as it is
        into = _read(b + token * b_stride + n[None, :], narrow)  # [CHUNK, STATES]
        out_of = _read(c + token * c_stride + n[None, :], narrow)
        gates = _read(gate + token * gate_stride + d, wide)

        decay = tl.exp2(step[:, None, :] * a[None, :, :])  # [CHUNK, STATES, CHANNELS]
        drive = (step * inputs)[:, None, :] * into[:, :, None]
        if CHUNK > 1:
            decay, drive = tl.associative_scan((decay, drive), 0, _then)
        states = decay * h[None, :, :] + drive
        h = tl.sum(tl.where((t == CHUNK - 1)[:, None, None], states, 0.0), 0)
        y = tl.sum(states * out_of[:, :, None], 1) + passed * inputs
        tl.store(out + token * D + d, y * gates * tl.sigmoid(gates), (column < tokens) & (d < D))

    tl.debug_barrier()  # several warps may read one cell, and all must have done so before one writes it
    tl.store(state, h, cells)
