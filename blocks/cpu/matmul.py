"""Matrix products with a stack of experts: `out[pair] = w[expert of pair] @ x[pair // repeat]`.

A pair is one token and one of the `repeat` experts that it visits, and gives one row of the output. A dense product
has one expert, so its pairs are its tokens. `w` is [E, N, K] as the model holds it, in any storage type, and is never
copied whole. Threads split the outputs. Each product's last arguments are the fields of an `Epilogue`.

The `plan` is an array of four parts:
1. E + 1 offsets: where each expert's pairs start in parts 3 and 4.
2. E + 1 offsets: where each expert's panels start. A panel is the inputs of up to PANEL pairs, transposed.
3. The pairs, sorted by expert.
4. For each of those, where its input starts in x.
"""

from .epilogue import Epilogue, columns, finish
from .helping import NO_ITEM, blocks_per_part, next_item
from .simd import Pointer, kernel, load, offset, scratch, share, splat, store
from .target import GEMV_STREAMS, LANES, PANEL, ROWS
from .target import PANEL_BLOCK_ROWS as BLOCK_ROWS
from .tiles import dot_tile, load_words, outer_tile, per_word, transpose

_BLOCK_WORDS = 512  # with BLOCK_ROWS, the piece of w that waits in the second-level cache while the panels pass
_STRIDE = _BLOCK_WORDS + LANES  # off a power of two, so that its rows don't compete for the same cache sets
_INPUTS = ROWS // 2  # `gemv` takes this many inputs at once: the registers hold their sums for four rows of w


@kernel
def sorted_pairs(plan: Pointer, experts: int) -> tuple[Pointer, Pointer]:
    """Parts 3 and 4 of the plan."""
    return offset(plan, 2 * experts + 2), offset(plan, 2 * experts + 2 + plan[experts])


@kernel
def group(
    part: int,
    parts: int,
    plan: Pointer,
    choices: Pointer,
    routed: int,
    pairs: int,
    experts: int,
    repeat: int,
    x_stride: int,
    out: Pointer,
    n: int,
) -> None:
    """Write the plan, by a counting sort. Pairs with no valid choice get zeros in `out`."""
    panels = offset(plan, experts + 1)
    for expert in range(experts + 1):
        panels[expert] = 0
    for pair in range(pairs):
        expert = choices[pair] if routed else 0
        if 0 <= expert < experts:
            panels[expert] += 1
        else:
            for column in range(0, n, LANES):
                store(out, pair * n + column, splat(0), n - column)
    plan[0] = plan[1] = 0
    for expert in range(1, experts):
        plan[expert + 1] = plan[expert] + panels[expert - 1]
    order = offset(plan, 2 * experts + 2)
    inputs = offset(order, plan[experts] + panels[experts - 1])
    for pair in range(pairs):
        expert = choices[pair] if routed else 0
        if 0 <= expert < experts:
            order[plan[expert + 1]], inputs[plan[expert + 1]] = pair, pair // repeat * x_stride
            plan[expert + 1] += 1
    panels[0] = 0
    for expert in range(experts):
        panels[expert + 1] = panels[expert] + (plan[expert + 1] - plan[expert] + PANEL - 1) // PANEL


@kernel
def gemv(
    part: int,
    parts: int,
    plan: Pointer,
    experts: int,
    x: Pointer,
    w: Pointer,
    k: int,
    ahead: int,
    sums: Pointer,
    *last: Pointer,
) -> None:
    """For a few pairs to an expert, which is memory-bound. `sums` has room for [pairs, N]."""
    epilogue, order = Epilogue(*last), sorted_pairs(plan, experts)[0]
    outputs, n = epilogue.outputs, epilogue.halves * epilogue.outputs
    first, end = share(outputs, LANES, part, parts)
    for expert in range(experts):
        for half in range(epilogue.halves if plan[expert + 1] > plan[expert] else 0):
            weights, own = offset(w, (expert * n + half * outputs) * k), offset(sums, half * outputs)
            _stream_rows(plan, experts, expert, x, weights, first, end, n, k, own, ahead)
        for output in range(first, end if plan[expert + 1] > plan[expert] else first, LANES):
            these = columns(epilogue, expert, output, end - output)
            for at in range(plan[expert], plan[expert + 1]):
                row = offset(sums, order[at] * n + output)
                finish(epilogue, these, order[at], load(row, 0, these.width), load(row, n - outputs, these.width))


@kernel
def _stream_rows(
    plan: Pointer,
    experts: int,
    expert: int,
    x: Pointer,
    w: Pointer,
    first: int,
    end: int,
    n: int,
    k: int,
    out: Pointer,
    ahead: int,
) -> None:
    """Multiply one expert's pairs by some of its rows. Each weight is read once, in a few long sequential runs."""
    (order, inputs), start, stop = sorted_pairs(plan, experts), plan[expert], plan[expert + 1]
    quarter, last, is_bf16 = (end - first + 3) // 4, end - 1, per_word(x) == 2
    for turn in range(quarter):
        if GEMV_STREAMS == 4 or (not is_bf16 and stop - start > 2):  # four rows at once, one from each quarter
            r0, r1, r2, r3 = turn, turn + quarter, turn + 2 * quarter, turn + 3 * quarter
        else:
            r0, r1, r2, r3 = 2 * turn, 2 * (turn + quarter), 2 * turn + 1, 2 * (turn + quarter) + 1
        rows = (min(first + r0, last), min(first + r1, last), min(first + r2, last), min(first + r3, last))
        at = start
        while at < stop:
            starts, places = _four(inputs, at, stop, 1), _four(order, at, stop, n)
            if is_bf16 and stop - at > 4:
                more_starts, more_places = _four(inputs, at + 4, stop, 1), _four(order, at + 4, stop, n)
                dot_tile(w, rows, x, starts + more_starts, out, places + more_places, k, ahead)
                at += 4
            elif _INPUTS == 4 and stop - at > 2:
                dot_tile(w, rows, x, starts, out, places, k, ahead)
            elif stop - at > 1:
                dot_tile(w, rows, x, starts[:2], out, places[:2], k, ahead)
            else:
                dot_tile(w, rows, x, starts[:1], out, places[:1], k, ahead)
            at += _INPUTS


@kernel
def _four(values: Pointer, at: int, stop: int, scale: int) -> tuple[int, ...]:
    """Four values from `at` on. Past the last one, that is repeated."""
    a, b, c, d = min(at, stop - 1), min(at + 1, stop - 1), min(at + 2, stop - 1), min(at + 3, stop - 1)
    return values[a] * scale, values[b] * scale, values[c] * scale, values[d] * scale


@kernel
def to_bfloat16(part: int, parts: int, x: Pointer, x_stride: int, rows: int, k: int, out: Pointer, words: int) -> None:
    """Round x to bfloat16, as rows of `words` words, each of which holds two values."""
    first, end = share(rows, 1, part, parts)
    for row in range(first, end):
        for word in range(0, words, LANES):
            store(out, row * words + word, load_words(out, x, row * x_stride + 2 * word, k - 2 * word))


@kernel
def pack(
    part: int,
    parts: int,
    plan: Pointer,
    experts: int,
    x: Pointer,
    k: int,
    panels: Pointer,
    words: int,
) -> None:
    """Gather each expert's inputs into panels [words, PANEL], with the pairs along the lanes."""
    inputs, square, values_per_word = sorted_pairs(plan, experts)[1], scratch(LANES * LANES), per_word(panels)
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
                start = inputs[at + min(lane, filled - 1)] + word * values_per_word
                store(square, lane * LANES, load_words(panels, x, start, k - word * values_per_word))
            transpose(square, LANES, offset(target, word * PANEL), PANEL)


@kernel
def multiply(
    part: int,
    parts: int,
    claims: Pointer,
    plan: Pointer,
    experts: int,
    panels: Pointer,
    words: int,
    w: Pointer,
    k: int,
    partial: Pointer,
    *last: Pointer,
) -> None:
    """For many pairs to an expert, which is compute-bound: each weight is broadcast over a panel of them.

    An item is a block of one expert's rows. A gated block holds rows of both halves. Where the depth takes several
    blocks, each panel's sums wait in `partial` [parts, panels, BLOCK_ROWS, PANEL].
    """
    epilogue, order, values_per_word = Epilogue(*last), sorted_pairs(plan, experts)[0], per_word(panels)
    block, squares = scratch(BLOCK_ROWS * _STRIDE), scratch(2 * LANES * LANES)
    half_rows, own = BLOCK_ROWS // epilogue.halves, offset(partial, part * plan[2 * experts + 1] * BLOCK_ROWS * PANEL)
    blocks, item = blocks_per_part(epilogue.outputs, half_rows, parts), NO_ITEM
    while True:
        item = next_item(claims, part, parts, experts * blocks, item)
        if item == NO_ITEM:
            return
        first, end = share(epilogue.outputs, LANES, item // (experts * blocks), parts)
        expert, output = item // blocks % experts, first + item % blocks * half_rows
        rows = min(half_rows, end - output)
        for word in range(0, words if rows > 0 else 0, _BLOCK_WORDS):
            depth = min(_BLOCK_WORDS, (k + values_per_word - 1) // values_per_word - word)
            panel, sums = offset(panels, (plan[experts + 1 + expert] * words + word) * PANEL), own
            for at in range(plan[expert], plan[expert + 1], PANEL):
                filled, is_first_panel = min(PANEL, plan[expert + 1] - at), at == plan[expert]
                vectors = (filled + LANES - 1) // LANES
                for half in range(epilogue.halves):
                    row = (expert * epilogue.halves + half) * epilogue.outputs + output
                    for r in range(0, rows, ROWS):
                        source = offset(w, (row + r) * k + word * values_per_word)
                        tile = offset(block, (half * half_rows + r) * _STRIDE)
                        if is_first_panel:
                            _convert(panels, source, k, rows - r, k - word * values_per_word, depth, tile)
                        stride = k if is_first_panel else 0  # later panels have nothing to prefetch
                        into, ahead = offset(sums, (half * half_rows + r) * PANEL), offset(source, ROWS * stride)
                        outer_tile(tile, _STRIDE, 1, panel, vectors, depth, into, word > 0, ahead, stride)
                if word + _BLOCK_WORDS >= words:
                    _finish_panel(epilogue, sums, offset(order, at), filled, expert, output, rows, squares)
                panel = offset(panel, words * PANEL)
                sums = offset(sums, BLOCK_ROWS * PANEL if words > _BLOCK_WORDS else 0)


@kernel
def _convert(panels: Pointer, source: Pointer, k: int, rows: int, values: int, depth: int, tile: Pointer) -> None:
    """Copy ROWS rows of weights in the panels' form. Past the last row, that one is repeated."""
    values_per_word = per_word(panels)
    whole = min(depth, values // values_per_word) // LANES * LANES
    for r in range(ROWS):
        start = min(r, rows - 1) * k
        for word in range(0, whole, LANES):
            store(tile, r * _STRIDE + word, load_words(panels, source, start + word * values_per_word))
        if whole < depth:
            store(
                tile,
                r * _STRIDE + whole,
                load_words(panels, source, start + whole * values_per_word, values - whole * values_per_word),
            )


@kernel
def _finish_panel(
    epilogue: Epilogue,
    sums: Pointer,
    pairs: Pointer,
    filled: int,
    expert: int,
    output: int,
    rows: int,
    squares: Pointer,
) -> None:
    """Transpose sums [BLOCK_ROWS, PANEL], a square at a time, and write their outputs."""
    for first in range(0, filled, LANES):
        for r in range(0, rows, LANES):
            for half in range(epilogue.halves):
                source = offset(sums, (half * BLOCK_ROWS // 2 + r) * PANEL + first)
                transpose(source, PANEL, offset(squares, half * LANES), 2 * LANES)
            these = columns(epilogue, expert, output + r, rows - r)
            for lane in range(min(LANES, filled - first)):
                own = offset(squares, 2 * lane * LANES)
                finish(epilogue, these, pairs[first + lane], load(own, 0), load(own, LANES))
