"""The product kernels' inner loops with nothing around them, to measure the processor's arithmetic."""

from blockloom.blocks.cpu.batched_tiles import multiply_staged
from blockloom.blocks.cpu.simd import Pointer, kernel, offset
from blockloom.blocks.cpu.target import LANES, PANEL, ROWS
from blockloom.blocks.cpu.tiles import outer_tile


@kernel
def spin(part: int, parts: int, a: Pointer, panel: Pointer, depth: int, rounds: int, sink: Pointer) -> None:
    for _ in range(rounds):
        outer_tile(a, 1, ROWS, panel, 3, depth, offset(sink, part * ROWS * PANEL), True)


@kernel
def spin_integers(
    part: int,
    parts: int,
    w: Pointer,
    staged: Pointer,
    x: Pointer,
    inputs: Pointer,
    pairs: int,
    groups: int,
    rounds: int,
    sink: Pointer,
) -> None:
    sums = offset(sink, part * pairs * 2 * LANES)
    for _ in range(rounds):
        multiply_staged(w, 0, 0, staged, staged, x, inputs, inputs, pairs, 1, groups, sums)
