"""The causal depthwise convolution, with its activation and the update of its window, in one launch."""

import triton
import triton.language as tl

from .functions import read


@triton.jit
def _inputs(
    x: tl.tensor, x_stride: tl.tensor, window: tl.tensor, column: tl.tensor, count: tl.tensor, inside: tl.tensor,
    K: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs at these columns. Those before the first come from the window, and pads are zeros."""
    new = read(x + column.to(tl.int64) * x_stride, inside & (column >= 0) & (column < count))
    old = read(window + (column + K - 1) * D, inside & (column < 0))
    return tl.where(column < 0, old, new)


@triton.jit(do_not_specialize=["tokens"])
def convolve(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor | None, window: tl.tensor,
    counts: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    K: tl.constexpr, D: tl.constexpr, SILU: tl.constexpr,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes TOKENS tokens of one row. Only a row's first program may need the window, and it updates it."""
    tiles = tl.cdiv(tokens, TOKENS)
    row, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    column = tile * TOKENS + tl.arange(0, TOKENS)[:, None]
    d = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    count = tl.minimum(tl.load(counts + row), tokens).to(tl.int32)
    x += row * tokens * x_stride + d
    window += row * (K - 1) * D + d

    y = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tap in tl.static_range(K):
        y += _inputs(x, x_stride, window, column + tap - (K - 1), count, d < D, K, D) * read(
            weight + tap * D + d, d < D
        )
    if bias is not None:
        y += read(bias + d, d < D)
    if SILU:
        y *= tl.sigmoid(y)
    tl.store(out + (row * tokens + column) * D + d, y, (column < tokens) & (d < D))

    if tile == 0:
        entry = tl.arange(0, TAPS)[:, None]
        inside = (entry < K - 1) & (d < D)
        latest = _inputs(x, x_stride, window, count - (K - 1) + entry, count, inside, K, D)
        tl.debug_barrier()  # every warp must have read the window before any writes it
        tl.store(window + entry * D, latest, inside)
