"""What attention's forward and backward kernels share.

The queries of one row that share a key head are numbered token by token. A panel is up to PANEL consecutive ones, laid
along the lanes of the vectors, so that the softmax needs no sum across lanes. `padded` is the head size d, rounded up
to whole vectors.
"""

from .functions import tanh
from .simd import Pointer, Vector, if_less, kernel, largest, load, offset, store
from .target import LANES, PANEL, ROWS
from .tiles import transpose

KEYS = 64  # in a block
HIDDEN = -1e30  # the score of a masked key; finite, so that differences are too


@kernel
def query_start(first_token: int, query: int, group: int, repeat: int, token_stride: int, head_stride: int) -> int:
    """Where a query stands in a tensor [B * T, H, ...]. `first_token` is the first of its row."""
    return (first_token + query // repeat) * token_stride + (group * repeat + query % repeat) * head_stride


@kernel
def real_queries(real_tokens: int, length: int, repeat: int, first: int) -> int:
    """How many queries of the panel that starts at number `first` are not pads."""
    return max(0, min(PANEL, min(real_tokens, length) * repeat - first))


@kernel
def panel_bounds(
    kv_end: Pointer,
    kv_start: Pointer,
    bounded: int,
    first_token: int,
    first: int,
    real: int,
    repeat: int,
    entries: int,
    starts: Pointer,
    ends: Pointer,
) -> tuple[int, int]:
    """Fill `starts` and `ends` for the `real` queries from `first` on, and return the range that covers them all.

    The lanes that are left over in the last vector repeat the last query.
    """
    oldest, end = entries, 0
    for lane in range((real + LANES - 1) // LANES * LANES):
        token = first_token + (first + min(lane, real - 1)) // repeat
        low, high = max(0, kv_start[token]) if bounded else 0, min(kv_end[token], entries)
        starts[lane], ends[lane] = low, high
        oldest, end = min(oldest, low), max(end, high)
    return min(oldest, end), end


@kernel
def key_blocks(sinks: int, oldest: int, end: int) -> int:
    """How many blocks cover the sinks and the entries from `oldest` to `end`."""
    return (min(sinks, oldest) + KEYS - 1) // KEYS + (end - oldest + KEYS - 1) // KEYS


@kernel
def key_block(block: int, sinks: int, oldest: int, end: int) -> tuple[int, int]:
    """The first entry and the size of one of those blocks."""
    sink_end = min(sinks, oldest)
    if block * KEYS < sink_end:
        return block * KEYS, min(KEYS, sink_end - block * KEYS)
    key = oldest + (block - (sink_end + KEYS - 1) // KEYS) * KEYS
    return key, min(KEYS, end - key)


@kernel
def copy_keys(source: Pointer, block: Pointer, count: int, d: int, padded: int) -> None:
    """Copy `count` keys or values to a float32 block, and repeat the last to make whole tiles of ROWS."""
    whole = d // LANES * LANES
    for j in range((count + ROWS - 1) // ROWS * ROWS):
        start = min(j, count - 1) * d
        for i in range(0, whole, LANES):
            store(block, j * padded + i, load(source, start + i))
        if whole < d:
            store(block, j * padded + whole, load(source, start + whole, d - whole))


@kernel
def cap_scores(scores: Pointer, count: int, step: int, cap: float) -> None:
    """Apply the soft cap, unless it is zero, to `count` vectors of scores that lie `step` apart."""
    for at in range(0, count * step if cap else 0, step):
        store(scores, at, tanh(load(scores, at) * (1 / cap)) * cap)


@kernel
def mask_scores(scores: Pointer, key: int, count: int, starts: Vector, ends: Vector, sinks: int) -> None:
    """In one vector of queries' scores for a block, hide the keys that they don't see."""
    low, high = starts - key, ends - key
    if largest(low) > 0 or largest(0 - high) > -count:
        for j in range(count):
            score = if_less(j, high, load(scores, j * PANEL), HIDDEN)
            store(scores, j * PANEL, score if key + j < sinks else if_less(j, low, HIDDEN, score))


@kernel
def to_lanes(rows: Pointer, lanes: Pointer, vectors: int, padded: int) -> None:
    """Transpose [queries, padded] to [padded, PANEL]."""
    for lane in range(0, vectors * LANES, LANES):
        for i in range(0, padded, LANES):
            transpose(offset(rows, lane * padded + i), padded, offset(lanes, i * PANEL + lane), PANEL)


@kernel
def from_lanes(lanes: Pointer, rows: Pointer, vectors: int, padded: int) -> None:
    """The reverse of `to_lanes`."""
    for lane in range(0, vectors * LANES, LANES):
        for i in range(0, padded, LANES):
            transpose(offset(lanes, i * PANEL + lane), PANEL, offset(rows, lane * padded + i), padded)
