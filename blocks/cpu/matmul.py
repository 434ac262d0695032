"""Kernels for `out[job] = w[expert of job] @ x[job // repeat]`. A dense product has one expert.

`w` is [E, N, K] as the model holds it, in any storage type, and is never copied whole. Threads split N. The `plan`
lists the jobs by expert: E + 1 starts of the experts' jobs, E + 1 starts of their panels, then the jobs.
"""

from .simd import Pointer, kernel, load, offset, scratch, share, splat, store
from .target import LANES, PANEL, ROWS
from .tiles import dot_tile, load_words, outer_tile, per_word, transpose

_BLOCK_ROWS, _BLOCK_WORDS = 128, 512  # the piece of w that waits in the second-level cache while the panels pass
_STRIDE = _BLOCK_WORDS + LANES  # off a power of two, so that its rows don't compete for the same cache sets
_MANY = ROWS == 8  # registers enough for four jobs at a time


@kernel
def group(
    part: int, parts: int, plan: Pointer, choices: Pointer, routed: int, jobs: int, experts: int, out: Pointer, n: int
) -> None:
    """Write the plan, by a counting sort. Jobs with no valid choice get zeros in `out`."""
    panels, order = offset(plan, experts + 1), offset(plan, 2 * experts + 2)
    for expert in range(experts + 1):
        panels[expert] = 0
    for job in range(jobs):
        expert = choices[job] if routed else 0
        if 0 <= expert < experts:
            panels[expert] += 1
        else:
            for column in range(0, n, LANES):
                store(out, job * n + column, splat(0), n - column)
    plan[0] = plan[1] = 0
    for expert in range(1, experts):
        plan[expert + 1] = plan[expert] + panels[expert - 1]
    for job in range(jobs):
        expert = choices[job] if routed else 0
        if 0 <= expert < experts:
            order[plan[expert + 1]] = job
            plan[expert + 1] += 1
    panels[0] = 0
    for expert in range(experts):
        panels[expert + 1] = panels[expert] + (plan[expert + 1] - plan[expert] + PANEL - 1) // PANEL


@kernel
def stream(
    part: int,
    parts: int,
    plan: Pointer,
    experts: int,
    x: Pointer,
    x_stride: int,
    repeat: int,
    w: Pointer,
    n: int,
    k: int,
    out: Pointer,
    ahead: int,
) -> None:
    """For a few jobs to an expert, where memory sets the pace: read each weight once, in four long streams."""
    first, end = share(n, LANES, part, parts)
    quarter = (end - first + 3) // 4
    order = offset(plan, 2 * experts + 2)
    for expert in range(experts):
        weights, stop = offset(w, expert * n * k), plan[expert + 1]
        if plan[expert] == stop:
            continue
        for row in range(first, first + quarter):
            rows = (row, min(row + quarter, end - 1), min(row + 2 * quarter, end - 1), min(row + 3 * quarter, end - 1))
            at = plan[expert]
            while at < stop:
                a, b = order[at], order[min(at + 1, stop - 1)]
                xa, xb = (
                    (a // repeat * x_stride, b // repeat * x_stride) if repeat > 1 else (a * x_stride, b * x_stride)
                )
                if _MANY and stop - at > 2:
                    c, d = order[at + 2], order[min(at + 3, stop - 1)]
                    starts = (xa, xb, c // repeat * x_stride, d // repeat * x_stride)
                    dot_tile(weights, rows, x, starts, out, (a * n, b * n, c * n, d * n), k, ahead)
                    at += 4
                elif stop - at > 1:
                    dot_tile(weights, rows, x, (xa, xb), out, (a * n, b * n), k, ahead)
                    at += 2
                else:
                    dot_tile(weights, rows, x, (xa,), out, (a * n,), k, ahead)
                    at += 1


@kernel
def pack(
    part: int,
    parts: int,
    plan: Pointer,
    experts: int,
    x: Pointer,
    x_stride: int,
    repeat: int,
    k: int,
    panels: Pointer,
    words: int,
) -> None:
    """Gather each expert's inputs into panels [words, PANEL], with the jobs along the lanes."""
    order, square, wide = offset(plan, 2 * experts + 2), scratch(LANES * LANES), per_word(panels)
    first, end = share(3 * plan[2 * experts + 1], 1, part, parts)
    expert = 0
    for column in range(first, end):  # the vectors of all panels
        while column >= 3 * plan[experts + 2 + expert]:
            expert += 1
        at = plan[expert] + (column - 3 * plan[experts + 1 + expert]) * LANES
        filled = min(LANES, plan[expert + 1] - at)
        target = offset(panels, column // 3 * words * PANEL + column % 3 * LANES)
        for word in range(0, words if filled > 0 else 0, LANES):
            for lane in range(LANES):
                start = order[at + min(lane, filled - 1)] // repeat * x_stride + word * wide
                store(square, lane * LANES, load_words(panels, x, start, k - word * wide))
            transpose(square, LANES, offset(target, word * PANEL), PANEL)


@kernel
def multiply(
    part: int,
    parts: int,
    plan: Pointer,
    experts: int,
    panels: Pointer,
    words: int,
    w: Pointer,
    n: int,
    k: int,
    out: Pointer,
) -> None:
    """For many jobs to an expert, where arithmetic sets the pace: each weight is broadcast over a panel of them."""
    block, sums, square = scratch(_BLOCK_ROWS * _STRIDE), scratch(_BLOCK_ROWS * PANEL), scratch(LANES * LANES)
    order, wide = offset(plan, 2 * experts + 2), per_word(panels)
    first, end = share(n, LANES, part, parts)
    for expert in range(experts):
        for row in range(first, end, _BLOCK_ROWS):
            rows = min(_BLOCK_ROWS, end - row)
            for word in range(0, words, _BLOCK_WORDS):
                depth = min(_BLOCK_WORDS, (k + wide - 1) // wide - word)
                source = offset(w, (expert * n + row) * k + word * wide)
                panel = offset(panels, (plan[experts + 1 + expert] * words + word) * PANEL)
                for at in range(plan[expert], plan[expert + 1], PANEL):
                    filled, fresh = min(PANEL, plan[expert + 1] - at), at == plan[expert]
                    vectors = (filled + LANES - 1) // LANES
                    for r in range(0, rows, ROWS):
                        tile, ahead = offset(block, r * _STRIDE), offset(source, (r + ROWS) * k if fresh else 0)
                        if fresh:
                            _convert(panels, offset(source, r * k), k, rows - r, k - word * wide, depth, tile)
                        into = offset(sums, r * PANEL)
                        outer_tile(tile, _STRIDE, 1, panel, vectors, depth, into, False, ahead, k if fresh else 0)
                    _scatter(sums, rows, offset(order, at), filled, offset(out, row), n, word > 0, square)
                    panel = offset(panel, words * PANEL)


@kernel
def _convert(panels: Pointer, source: Pointer, k: int, rows: int, values: int, depth: int, tile: Pointer) -> None:
    """Copy ROWS rows of weights in the panels' form. Past the last row, that one is repeated."""
    wide = per_word(panels)
    whole = min(depth, values // wide) // LANES * LANES
    for r in range(ROWS):
        start = min(r, rows - 1) * k
        for word in range(0, whole, LANES):
            store(tile, r * _STRIDE + word, load_words(panels, source, start + word * wide))
        if whole < depth:
            store(tile, r * _STRIDE + whole, load_words(panels, source, start + whole * wide, values - whole * wide))


@kernel
def _scatter(
    sums: Pointer, rows: int, jobs: Pointer, filled: int, out: Pointer, n: int, add: bool, square: Pointer
) -> None:
    """Write or add sums [rows, PANEL] to the outputs of their jobs."""
    for first in range(0, filled, LANES):
        for r in range(0, rows, LANES):
            transpose(offset(sums, r * PANEL + first), PANEL, square, LANES)
            for lane in range(min(LANES, filled - first)):
                place, value = jobs[first + lane] * n + r, load(square, lane * LANES)
                if add:
                    value += load(out, place, rows - r)
                if rows - r >= LANES:
                    store(out, place, value)
                else:
                    store(out, place, value, rows - r)
