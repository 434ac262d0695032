"""Sampling on a CPU. Top-k and top-p find their cut-off by bisection, which is far cheaper than a sort.

A token's *gap* is how far its logit lies below the largest, and its *weight* is its probability over the largest one.
Each filter moves the tokens that it keeps to the front, in order of id, so that later passes are short.
"""

import numpy as np

from blockloom.blocks.cpu.simd import (
    LOG2_E,
    Pointer,
    Vector,
    exp2,
    if_less,
    kernel,
    lane_numbers,
    largest,
    load,
    offset,
    share,
    splat,
    store,
    total,
)
from blockloom.blocks.cpu.target import LANES

_LARGEST_FLOAT = 0x7F7FFFFF  # its bits; floats from zero up are ordered as their bits are
_LARGEST_GAP = float(np.finfo(np.float32).max)  # a banned token's is infinite
_ROUGH_RANGE, _ROUGH_PASSES = 64.0, 6  # these find a cut-off to within a gap of 1


@kernel
def _within(gaps: Pointer, weights: Pointer, size: int, limit: float, by_count: bool) -> float:
    """The number or the total weight of the tokens whose gap is at most `limit`."""
    sums = splat(0)
    for i in range(0, size, LANES):
        sums += if_less(limit, load(gaps, i), 0, splat(1) if by_count else load(weights, i))
    return total(sums)


@kernel
def _smallest_limit(gaps: Pointer, weights: Pointer, size: int, needed: float, by_count: bool) -> float:
    """The smallest gap within which that number or weight is reached."""
    low, high = 0, _LARGEST_FLOAT
    while low < high:
        middle = (low + high) // 2
        if _within(gaps, weights, size, np.int32(middle).view(np.float32), by_count) >= needed:
            high = middle
        else:
            low = middle + 1
    return np.int32(low).view(np.float32)  # type: ignore[return-value]


@kernel
def _rough_limit(gaps: Pointer, weights: Pointer, size: int, needed: float, by_count: bool) -> float:
    """A gap within which that number or weight is reached, in far fewer passes than the smallest takes."""
    low, high = 0.0, _ROUGH_RANGE
    for _ in range(_ROUGH_PASSES):
        middle = (low + high) / 2
        if _within(gaps, weights, size, middle, by_count) >= needed:
            high = middle
        else:
            low = middle
    return high if high < _ROUGH_RANGE else _LARGEST_GAP


@kernel
def _keep_within(gaps: Pointer, weights: Pointer, ids: Pointer, size: int, limit: float) -> int:
    """Move the tokens whose gap is at most `limit` to the front. Returns their number."""
    kept = 0
    for start in range(0, size, LANES):
        if largest(if_less(limit, load(gaps, start), 0, 1)) > 0:
            for i in range(start, start + LANES):
                gaps[kept], weights[kept], ids[kept] = gaps[i], weights[i], ids[i]
                kept += gaps[i] <= limit
    for i in range(kept, -(-kept // LANES) * LANES):
        gaps[i] = np.inf
    return kept


@kernel
def _keep_likeliest(gaps: Pointer, weights: Pointer, ids: Pointer, size: int, needed: float, by_count: bool) -> int:
    size = _keep_within(gaps, weights, ids, size, _rough_limit(gaps, weights, size, needed, by_count))
    return _keep_within(gaps, weights, ids, size, _smallest_limit(gaps, weights, size, needed, by_count))


@kernel
def _load_logits(logits: Pointer, index: int, size: int) -> Vector:
    """Lanes past the end are -inf."""
    if size - index >= LANES:
        return load(logits, index)
    return if_less(lane_numbers(), size - index, load(logits, index, size - index), -np.inf)


@kernel
def _argmax(logits: Pointer, size: int) -> int:
    """The first of the largest, or -1 if that is not finite or any is NaN."""
    maxima, vectors, invalid = splat(-np.inf), splat(0), splat(0)  # for each lane; `vectors` held the maxima
    for i in range(0, size, LANES):
        values = _load_logits(logits, i, size)
        maxima, vectors = if_less(maxima, values, values, maxima), if_less(maxima, values, i // LANES, vectors)
        invalid = if_less(values, np.inf, invalid, 1)
    maximum = largest(maxima)
    if largest(invalid) > 0 or maximum == -np.inf:
        return -1
    start = int(-largest(if_less(maxima, maximum, -np.inf, 0 - vectors))) * LANES
    for i in range(start, min(start + LANES, size)):
        if logits[i] == maximum:
            return i
    return -1


@kernel
def sample(
    part: int,
    parts: int,
    logits: Pointer,
    rows: int,
    size: int,
    settings: Pointer,
    work: Pointer,
    work_ids: Pointer,
    padded: int,
    out: Pointer,
) -> None:
    gaps, weights = offset(work, 2 * part * padded), offset(work, (2 * part + 1) * padded)
    ids = offset(work_ids, part * padded)
    first, end = share(rows, 1, part, parts)
    for row in range(first, end):
        scores, own = offset(logits, row * size), offset(settings, row * 5)
        temperature, top_k, top_p, min_p, noise = own[0], own[1], own[2], own[3], own[4]
        out[row] = best = _argmax(scores, size)
        if temperature == 0 or best < 0:
            continue
        for i in range(0, size, LANES):
            gap = scores[best] - _load_logits(scores, i, size)
            store(gaps, i, gap)
            store(weights, i, exp2(gap * (-LOG2_E / max(temperature, 1e-30))))
        for i in range(size):
            ids[i] = i
        kept = size
        if 0 < top_k < size:
            kept = _keep_likeliest(gaps, weights, ids, kept, top_k, True)
        if top_p < 1:
            needed = top_p * _within(gaps, weights, kept, _LARGEST_GAP, False)
            kept = _keep_likeliest(gaps, weights, ids, kept, needed, False)
        if min_p > 0:
            for i in range(0, kept, LANES):
                store(weights, i, if_less(load(weights, i), min_p, 0, load(weights, i)))
        left = noise * np.float64(_within(gaps, weights, kept, _LARGEST_GAP, False))
        for i in range(kept):
            if weights[i] > 0:
                out[row] = ids[i]
                left -= weights[i]
                if left < 0:
                    break
