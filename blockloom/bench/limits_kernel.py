"""The product kernels' inner loops with nothing around them, to measure the processor's arithmetic."""

from blockloom.blocks.cpu.batched_tiles import MOST_PAIRS, add_products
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
    rows: Pointer,
    count: int,
    depth: int,
    chunks: Pointer,
    pairs: int,
    rounds: int,
    sink: Pointer,
) -> None:
    own = offset(sink, part * count * MOST_PAIRS * LANES)
    for _ in range(rounds):
        add_products(w, own, depth, rows, count, depth, chunks, pairs, own, True, w, (0, 0), 0)
