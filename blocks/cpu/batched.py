"""Products for quantised weights, and for batches too small to fill a panel. `matmul.py` describes the plan.

Vectors lie along the depth, so any number of pairs fills them. The weights are unpacked in registers, once for a tile
of several pairs. `prepare` first copies each pair's input into chunks: as floats, or as `integers.py` describes. The
chunks lie in the order that they are read: by tile, then along the depth, then by pair.
"""

from .batched_tiles import BLOCK_ROWS, MOST_PAIRS, RUN, STREAMS, add_products, chunk_sizes, prepare_chunk, row_totals
from .epilogue import Epilogue, columns, finish
from .matmul import sorted_pairs
from .simd import Pointer, fetch, integer_scratch, kernel, offset, per_line, scratch, share
from .target import LANES

_LISTED_ROWS = BLOCK_ROWS + 2  # the last tile of rows may pass the block's end
_CACHED_WORDS = 4096  # of a tile's input; this much waits in the first-level cache while a block of rows passes


@kernel
def _tile_size(pairs: int, largest: int) -> int:
    """The next tile of this many remaining pairs. Tiles come in powers of two."""
    while largest > pairs:
        largest //= 2
    return largest


@kernel
def prepare(
    part: int, parts: int, plan: Pointer, experts: int, x: Pointer, w: Pointer, k: int, chunks: Pointer
) -> None:
    """Threads split the pairs. `w` is here for its type."""
    inputs, (depth, words, _, largest) = sorted_pairs(plan, experts)[1], chunk_sizes(w, chunks)
    (first, end), count = share(plan[experts], 1, part, parts), (k + depth - 1) // depth
    for expert in range(experts):
        tile = plan[expert]
        while tile < plan[expert + 1]:
            size = _tile_size(plan[expert + 1] - tile, largest)
            for at in range(max(first, tile), min(end, tile + size)):
                for chunk in range(count):
                    target = offset(chunks, (tile * count + chunk * size + at - tile) * words)
                    prepare_chunk(w, offset(x, inputs[at] + chunk * depth), k - chunk * depth, target)
            tile += size


@kernel
def multiply(
    part: int,
    parts: int,
    plan: Pointer,
    experts: int,
    chunks: Pointer,
    w: Pointer,
    group_scales: Pointer,
    k: int,
    *last: Pointer,
) -> None:
    """Threads split the outputs. `group_scales` is read only for int4.

    A core reads memory fastest in several streams at once. So each block of rows is a run from each of STREAMS places:
    the quarters of a thread's rows, or if the product is gated, the halves of its rows in each half of the matrix.
    """
    epilogue, order = Epilogue(*last), sorted_pairs(plan, experts)[0]
    outputs, halves, segments = epilogue.outputs, epilogue.halves, STREAMS // epilogue.halves
    sums, rows = scratch(_LISTED_ROWS * MOST_PAIRS * LANES), integer_scratch(_LISTED_ROWS)
    depth, words, per_element, largest = chunk_sizes(w, chunks)
    (first, end), stride, groups = share(outputs, RUN, part, parts), k // per_element, k // 32
    segment = (end - first + segments * RUN - 1) // (segments * RUN) * RUN
    apart = (outputs, segment) if halves == 2 else (segment, 2 * segment)  # in rows; their sum is the fourth stream's
    count = 0
    for expert in range(experts):
        start, stop = plan[expert], plan[expert + 1]
        for output in range(first, first + segment if stop > start else first, RUN):
            row = expert * halves * outputs + output
            weights, scales = offset(w, row * stride), offset(group_scales, row * groups)
            if output == first:
                _fetch_runs(weights, apart, stride)
            if output == first or output + (segments - 1) * segment + RUN > end:
                count = _list_rows(rows, end - output, segment, halves, outputs)
            if per_element == 2:
                _fetch_runs(offset(scales, RUN * groups), apart, groups)
            tile, share_of_pair = start, 1 / (stop - start)
            while tile < stop:
                size = _tile_size(stop - tile, largest)
                inputs = offset(chunks, tile * ((k + depth - 1) // depth) * words)
                ahead = offset(weights, int(RUN * stride * (1 + (tile - start) * share_of_pair)))
                _multiply_block(weights, scales, rows, count, k, inputs, size, sums, ahead, apart, size * share_of_pair)
                for number in range(count // RUN if halves == 1 else count // (2 * RUN)):
                    own, at = offset(sums, number * halves * RUN * MOST_PAIRS * LANES), output + number * segment
                    _finish_run(epilogue, own, offset(order, tile), size, expert, at, min(RUN, end - at))
                tile += size


@kernel
def _list_rows(rows: Pointer, remaining: int, segment: int, halves: int, outputs: int) -> int:
    """List a block's rows, counted from its first, and return how many. A short run repeats its last row."""
    count, shift = 0, 0
    while count < BLOCK_ROWS and shift < remaining:
        for half in range(halves):
            for r in range(RUN):
                rows[count + r] = half * outputs + min(shift + r, remaining - 1)
            count += RUN
        shift += segment
    rows[count] = rows[count + 1] = 0
    return count


@kernel
def _finish_run(
    epilogue: Epilogue, sums: Pointer, pairs: Pointer, size: int, expert: int, output: int, width: int
) -> None:
    """Add up the lanes of a run's sums, and write its outputs. A second half's run follows the first's."""
    for r in range(0, width, LANES):
        these = columns(epilogue, expert, output + r, width - r)
        for pair in range(size):
            own = offset(sums, (r * MOST_PAIRS + pair) * LANES)
            totals = row_totals(own)
            second = row_totals(offset(own, RUN * MOST_PAIRS * LANES)) if epilogue.halves == 2 else totals
            finish(epilogue, these, pairs[pair], totals, second)


@kernel
def _fetch_runs(matrix: Pointer, apart: tuple[int, int], stride: int) -> None:
    """Prefetch a run of rows in each stream."""
    for i in range(0, RUN * stride, per_line(matrix)):
        for shift in (0, apart[0], apart[1], apart[0] + apart[1]):
            fetch(matrix, i + shift * stride)


@kernel
def _multiply_block(
    w: Pointer,
    group_scales: Pointer,
    rows: Pointer,
    count: int,
    k: int,
    inputs: Pointer,
    size: int,
    sums: Pointer,
    ahead: Pointer,
    apart: tuple[int, int],
    pace: float,
) -> None:
    """Multiply `count` rows by a tile of `size` pairs.

    Each tile prefetches its share of the next block, `pace`, so that memory is busy for as long as the multipliers are.
    """
    depth, words, per_element, _ = chunk_sizes(w, inputs)
    start, stride, most = 0, k // per_element, int(_CACHED_WORDS / (size * words)) * depth
    streams = apart[0] * stride, apart[1] * stride
    while start < k:
        length = most if k - start > most + most // 4 else k - start
        weights, scales = offset(w, start // per_element), offset(group_scales, start // 32)
        add_products(weights, scales, k, rows, count, length, inputs, size, sums, start > 0, ahead, streams, pace)
        ahead = offset(ahead, int(RUN * (length // per_element) * pace))
        inputs, start = offset(inputs, length // depth * size * words), start + length
