"""The product kernels' inner loops with nothing around them, to measure the processor's arithmetic.

Each part has `items` of `rounds` each. Threads help each other, so the rates of unequal cores add up.
"""

from blockloom.blocks.cpu.batched_tiles import multiply_staged
from blockloom.blocks.cpu.helping import NO_ITEM, next_item
from blockloom.blocks.cpu.simd import Pointer, kernel, offset
from blockloom.blocks.cpu.target import LANES, PANEL, ROWS
from blockloom.blocks.cpu.tiles import outer_tile


@kernel
def spin(
    part: int,
    parts: int,
    claims: Pointer,
    a: Pointer,
    panel: Pointer,
    depth: int,
    items: int,
    rounds: int,
    sink: Pointer,
) -> None:
    item = next_item(claims, part, parts, items, NO_ITEM)
    while item != NO_ITEM:
        for _ in range(rounds):
            outer_tile(a, 1, ROWS, panel, 3, depth, offset(sink, part * ROWS * PANEL), True)
        item = next_item(claims, part, parts, items, item)


@kernel
def spin_integers(
    part: int,
    parts: int,
    claims: Pointer,
    w: Pointer,
    staged: Pointer,
    x: Pointer,
    inputs: Pointer,
    pairs: int,
    groups: int,
    items: int,
    rounds: int,
    sink: Pointer,
) -> None:
    sums = offset(sink, part * pairs * 2 * LANES)
    item = next_item(claims, part, parts, items, NO_ITEM)
    while item != NO_ITEM:
        for _ in range(rounds):
            multiply_staged(w, 0, 0, staged, staged, x, inputs, inputs, pairs, 1, groups, sums)
        item = next_item(claims, part, parts, items, item)
