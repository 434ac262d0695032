"""Latent attention, in the two forms that `ops/latent_attention.py` describes. Scores are kept in base 2.

q is [B * T, H, own + shared] with rows `q_stride` apart, `latents` is [B, S, rank + shared], `up` is
[H, own + width, rank], and out is [B * T, H, width]. `own` and `shared` are the two parts of a key, and `width` is the
size of a value.
"""

import math

from .attention_panels import KEYS, panel_bounds, to_lanes
from .online_softmax import add_keys, finish_panel, panel_at, panel_size, start_panel, store_result, whole_vectors
from .simd import LOG2_E, Pointer, fetch, kernel, load, offset, scratch, share, splat, store
from .small_matrices import copy_rows, fill_zeros
from .target import LANES, PANEL, ROWS
from .tiles import dot_tile, strided_tile

_SPAN = 2 * KEYS  # the entries that are expanded together, so that each piece of `up` is transposed once for them all


@kernel
def absorb(
    part: int,
    parts: int,
    q: Pointer,
    q_stride: int,
    up: Pointer,
    out: Pointer,
    tokens: int,
    heads: int,
    rank: int,
    own: int,
    shared: int,
    width: int,
) -> None:
    """`out` [B * T, H, rank + shared] gets the queries that score the cache as it is. Threads split the heads."""
    first, end = share(heads, 1, part, parts)
    fours, whole = own - own % 4, rank - rank % LANES
    for head in range(first, end):
        weights = offset(up, head * (own + width) * rank)
        for token in range(tokens):
            x = offset(q, token * q_stride + head * (own + shared))
            y = offset(out, (token * heads + head) * (rank + shared))
            fill_zeros(y, rank)
            for n in range(0, fours, 4):
                w, a, b, c, d = (
                    offset(weights, n * rank),
                    splat(x[n]),
                    splat(x[n + 1]),
                    splat(x[n + 2]),
                    splat(x[n + 3]),
                )
                for i in range(0, whole, LANES):
                    fetch(w, 4 * (rank + i))  # the next four rows
                    total = load(y, i) + a * load(w, i) + b * load(w, rank + i)
                    store(y, i, total + c * load(w, 2 * rank + i) + d * load(w, 3 * rank + i))
            for n in range(0 if whole < rank else fours, own):  # what that loop left over
                for i in range(whole if n < fours else 0, rank, LANES):
                    store(y, i, load(y, i, rank - i) + load(weights, n * rank + i, rank - i) * x[n], rank - i)
            copy_rows(offset(y, rank), 0, offset(x, own), 0, 1, shared)


@kernel
def project_values(
    part: int,
    parts: int,
    attended: Pointer,
    up: Pointer,
    out: Pointer,
    tokens: int,
    heads: int,
    rank: int,
    own: int,
    shared: int,
    width: int,
) -> None:
    """From the attended latent vectors, [B * T, H, rank], to the values. Threads split the heads."""
    first, end = share(heads, 1, part, parts)
    for head in range(first, end):
        weights = offset(up, (head * (own + width) + own) * rank)
        for p in range(0, width, 4):
            four = (p, min(p + 1, width - 1), min(p + 2, width - 1), min(p + 3, width - 1))
            for token in range(0, tokens, 2):  # two at a time; an odd last one is done twice
                a, b = token * heads + head, min(token + 1, tokens - 1) * heads + head
                dot_tile(weights, four, attended, (a * rank, b * rank), out, (a * width, b * width), rank, 4 * rank)


@kernel
def expanded(
    part: int,
    parts: int,
    q: Pointer,
    q_stride: int,
    latents: Pointer,
    up: Pointer,
    kv_end: Pointer,
    counts: Pointer,
    workspace: Pointer,
    out: Pointer,
    rows: int,
    length: int,
    heads: int,
    entries: int,
    rank: int,
    own: int,
    shared: int,
    width: int,
) -> None:
    """Threads split the heads. For one head at a time, each expands the filled entries and attends over them.

    `workspace` [parts, S + ROWS, stride] holds each entry's value and then its key.
    """
    d, padded, stride = own + shared, whole_vectors(rank), whole_vectors(width + own + shared)
    panel, scale = panel_at(scratch(panel_size(d, width)), d, width), LOG2_E / math.sqrt(d)
    span, up_rows, up_lanes = scratch(_SPAN * padded), scratch(PANEL * padded), scratch(padded * PANEL)
    values = offset(workspace, part * (entries + ROWS) * stride)
    for turn in range((rows * heads - part + parts - 1) // parts):
        row, head = (turn * parts + part) // heads, (turn * parts + part) % heads
        token, tokens, filled = row * length, max(0, min(counts[row], length)), 0
        for t in range(tokens):
            filled = max(filled, min(kv_end[token + t], entries))
        weights = offset(up, head * (own + width) * rank)
        for key in range(0, filled, _SPAN):
            cached, into = offset(latents, (row * entries + key) * (rank + shared)), offset(values, key * stride)
            sizes = (min(_SPAN, filled - key), rank, own, shared, width)
            _expand(into, stride, cached, weights, span, up_rows, up_lanes, sizes)

        for first in range(0, length, PANEL):
            real = max(0, min(PANEL, tokens - first))
            vectors = (real + LANES - 1) // LANES
            _, end = panel_bounds(kv_end, kv_end, 0, token, first, real, 1, entries, panel.starts, panel.ends)
            start_panel(panel, offset(q, token * q_stride + head * d), q_stride, first, real, 1, scale, d, width)
            for key in range(0, end, KEYS):
                v = offset(values, key * stride)
                add_keys(panel, vectors, offset(v, width), v, stride, key, min(KEYS, end - key), 0, 0.0, d, width)
            finish_panel(panel, vectors, width)
            for lane in range(min(PANEL, length - first)):
                result = offset(out, ((token + first + lane) * heads + head) * width)
                store_result(panel, lane, lane < real and panel.ends[lane] > 0, result, width)


@kernel
def _expand(
    out: Pointer,
    stride: int,
    cached: Pointer,
    weights: Pointer,
    span: Pointer,
    up_rows: Pointer,
    up_lanes: Pointer,
    sizes: tuple[int, int, int, int, int],
) -> None:
    """One head's value and key for `count` entries, and up to ROWS more. The last three pointers are temporaries."""
    count, rank, own, shared, width = sizes
    padded, outputs = whole_vectors(rank), own + width
    for j in range((count + ROWS - 1) // ROWS * ROWS):
        copy_rows(offset(span, j * padded), 0, offset(cached, min(j, count - 1) * (rank + shared)), 0, 1, rank)
    for column in range(0, outputs, PANEL):
        vectors = whole_vectors(min(PANEL, outputs - column)) // LANES
        for lane in range(vectors * LANES):  # `up` holds the key's rows first, and `out` the value
            source = offset(weights, (column + lane + own) % outputs * rank)
            copy_rows(offset(up_rows, lane * padded), 0, source, 0, 1, rank)
        to_lanes(up_rows, up_lanes, vectors, padded)
        for j in range(0, count, ROWS):
            into = offset(out, j * stride + column)
            strided_tile(offset(span, j * padded), padded, 1, up_lanes, PANEL, vectors, rank, into, stride, False)
    copy_rows(offset(out, outputs), stride, offset(cached, rank), rank + shared, count, shared)
