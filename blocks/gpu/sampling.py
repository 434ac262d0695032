"""Sampling in one launch, with no sort. A row pays for a search only if it asks for top-k or top-p.

A token's *gap* is how far its logit lies below the largest, and its *weight* is its probability over the largest one.
"""

import triton
import triton.language as tl

_INF = tl.constexpr(float("inf"))


@triton.jit
def _gaps(logits: tl.tensor, best: tl.tensor, start: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, BLOCK)
    return best - tl.load(logits + token, token < V, -_INF).to(tl.float32)


@triton.jit
def _weights(gaps: tl.tensor, temperature: tl.tensor, limit: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Zero for the tokens whose gap is above `limit`, or whose weight is below `least`."""
    weights = tl.exp(-gaps / temperature)
    return tl.where((gaps <= limit) & (weights >= least), weights, 0.0)


@triton.jit
def _total(
    logits: tl.tensor, best: tl.tensor, temperature: tl.tensor, limit: tl.tensor, least: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, V, BLOCK):
        sums += _weights(_gaps(logits, best, start, V, BLOCK), temperature, limit, least)
    return tl.sum(sums, 0)


@triton.jit
def _cut_off(
    logits: tl.tensor, best: tl.tensor, temperature: tl.tensor | None, high: tl.tensor, target: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The smallest gap, up to `high`, within which the weights add up to `target`; with no temperature, the tokens.

    It is a bisection. Each bound moves on to the nearest gap that a token has, so a dozen passes usually do.
    """
    low = tl.zeros((), tl.float32)
    while low < high:
        middle = low + (high - low) / 2
        middle = tl.where(middle < high, middle, low)  # between neighbouring floats, it may have been rounded up
        sums, below, above = (
            tl.zeros((BLOCK,), tl.float32),
            tl.zeros((BLOCK,), tl.float32),
            tl.full((BLOCK,), _INF, tl.float32),
        )
        for start in range(0, V, BLOCK):
            gaps = _gaps(logits, best, start, V, BLOCK)
            within = gaps <= middle
            if temperature is None:
                sums += within.to(tl.float32)
            else:
                sums += _weights(gaps, temperature, middle, 0.0)
            below = tl.maximum(below, tl.where(within, gaps, 0.0))
            above = tl.minimum(above, tl.where(within, _INF, gaps))
        is_enough = tl.sum(sums, 0) >= target
        low, high = tl.where(is_enough, low, tl.min(above, 0)), tl.where(is_enough, tl.max(below, 0), high)
    return high


@triton.jit
def _draw(
    logits: tl.tensor, best: tl.tensor, temperature: tl.tensor, limit: tl.tensor, least: tl.tensor, target: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The last kept token before which the weights add up to no more than `target`. Its block is found first."""
    passed, before, first = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, V, BLOCK):
        own = tl.sum(_weights(_gaps(logits, best, start, V, BLOCK), temperature, limit, least), 0)
        is_reached = (own > 0) & (passed <= target)
        first, before = tl.where(is_reached, start, first), tl.where(is_reached, passed, before)
        passed += own
    weights, token = _weights(_gaps(logits, best, first, V, BLOCK), temperature, limit, least), tl.arange(0, BLOCK)
    last = tl.max(tl.where(weights > 0, token, 0), 0)  # in case rounding leaves the block's sum just short
    return first + tl.min(tl.where((weights > 0) & (before + tl.cumsum(weights, 0) > target), token, last), 0)


@triton.jit
def sample(
    logits: tl.tensor, stride: tl.tensor, settings: tl.tensor, out: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program chooses one row's token, by the rules of `engine/sampling.py`."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    settings += row * 5
    highest, lowest = tl.full((BLOCK,), -_INF, tl.float32), tl.full((BLOCK,), _INF, tl.float32)
    where_highest = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, V, BLOCK):
        token = start + tl.arange(0, BLOCK)
        values = tl.load(logits + token, token < V, -_INF).to(tl.float32)
        values = tl.where(values == values, values, _INF)  # NaN spoils a row as infinity does
        where_highest = tl.where(values > highest, token, where_highest)
        highest = tl.maximum(highest, values)
        lowest = tl.minimum(lowest, tl.where(values > -_INF, values, _INF))
    best = tl.max(highest, 0)
    chosen = tl.min(tl.where(highest == best, where_highest, V), 0)

    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    if tl.abs(best) == _INF:
        chosen = -1
    elif temperature > 0:
        temperature, limit = tl.maximum(temperature, 1e-30), best - tl.min(lowest, 0)
        if top_k > 0:
            limit = _cut_off(logits, best, None, limit, top_k, V, BLOCK)
        if top_p < 1:
            target = top_p * _total(logits, best, temperature, limit, 0.0, V, BLOCK)
            limit = _cut_off(logits, best, temperature, limit, target, V, BLOCK)
        min_p, noise = tl.load(settings + 3), tl.load(settings + 4)
        target = noise * _total(logits, best, temperature, limit, min_p, V, BLOCK)
        chosen = _draw(logits, best, temperature, limit, min_p, target, V, BLOCK)
    tl.store(out + row, chosen)
