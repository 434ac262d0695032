"""The torch ops that launch the kernels of the convolution and of linear attention. `ops.py` has the rules."""

import torch
from torch import Tensor

from . import runtime, tiles
from .runtime import op, strided
from .tiles import ceil_div


@op(
    "(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) window, Tensor counts, bool with_silu) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)
def causal_conv(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor, with_silu: bool
) -> None:
    """`causal_conv`, for a contiguous window."""
    (rows, tokens, channels), taps = x.shape, len(weight)
    tile = tiles.convolution(tokens, taps, channels)
    grid = rows * ceil_div(tokens, tile["TOKENS"]), ceil_div(channels, tile["CHANNELS"])
    weights = weight.contiguous(), None if bias is None else bias.contiguous()
    operands = *strided(x), *weights, window, counts.contiguous(), out, tokens
    runtime.launch("conv:convolve", grid, *operands, K=taps, D=channels, SILU=with_silu, **tile)


@op(
    "(Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor rate, Tensor(a!) state, Tensor counts, bool delta,"
    " float? l2_eps) -> Tensor",
    lambda q, k, v, log_decay, rate, state, *_: state.new_empty(v.shape),
)
def linear_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    state: Tensor,
    counts: Tensor,
    delta: bool,
    l2_eps: float | None,
) -> None:
    """`linear_attention`, for a contiguous state. With `l2_eps`, it first scales q and k as `gated_delta_rule` does."""
    (rows, heads, depth, width), (tokens, groups) = state.shape, k.shape[1:3]
    decays = depth if log_decay.ndim == 4 else 1
    sizes = {"H": heads, "G": groups, "N": depth, "DECAYS": decays}
    queries_and_keys = *strided(q, inner=2), *strided(k, inner=2)
    vectors = *queries_and_keys, *strided(v, inner=2)
    log_decay, rate, counts = log_decay.contiguous(), rate.contiguous(), counts.contiguous()
    if tokens <= tiles.FEW_TOKENS or v.dtype == torch.float32 or l2_eps is not None:
        tile = tiles.recurrent_step(depth, width)
        grid = rows * heads, ceil_div(width, tile["COLUMNS"])
        operands = *vectors, log_decay, rate, counts, state, out, tokens
        runtime.launch("linear_attention:step", grid, *operands, P=width, DELTA=delta, L2_EPS=l2_eps, **sizes, **tile)
        return

    tile = tiles.within_chunks(depth)
    programs = rows * ceil_div(tokens, tile["CHUNK"]) * heads
    from_start, to_end = (state.new_empty(programs, tile["CHUNK"], decays) for _ in range(2))
    scores = state.new_empty(programs, tile["CHUNK"], tile["CHUNK"])
    prepared = from_start, to_end, scores, scores.new_empty(scores.shape) if delta else None
    inputs = *queries_and_keys, log_decay, rate, counts, tokens, *prepared
    runtime.launch("linear_attention:within_chunks", (programs,), *inputs, **sizes, **tile)
    tile = tiles.across_chunks(depth, width, decays)
    grid = rows * heads, ceil_div(width, tile["COLUMNS"])
    carried = *vectors, rate, counts, state, out, tokens, *prepared
    runtime.launch("linear_attention:across_chunks", grid, *carried, P=width, **sizes, **tile)
