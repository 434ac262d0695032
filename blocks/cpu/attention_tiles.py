"""The inner loops of attention for a tile of up to TILE queries, which read the cache in place.

Vectors lie along a key's channels, and each step takes STEP channels as two vectors. From bfloat16 those are the even
and the odd channels, since that costs one instruction for each. Queries and sums are kept in the same order. Where STEP
doesn't divide the channels, the last step moves back to end with them, so there must be at least STEP.

Each step takes two entries, and prefetches too, so that the memory is always busy. `upcoming` points at the keys and
at the values to prefetch. They take turns, since memory serves two streams faster than one, and advance by `pace`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from numba import types
from numba.core import cgutils

from .attention_op import STEP
from .attention_panels import KEYS
from .simd import (
    BFLOAT16,
    FLOATS,
    I32,
    I64,
    INT,
    PAIR,
    WORDS,
    broadcast,
    call,
    multiply_add,
    prefetch,
    primitive,
    read,
    shuffle,
    vector,
    write,
)
from .target import LANES
from .tiles import accumulate

TILE = 4  # queries
PAIR_SUMS = KEYS // 2 * LANES  # what `score_tile` leaves for one query


def _read_step(builder: Any, cache: Any, element: Any, index: Any) -> list[Any]:
    if element != BFLOAT16:
        return [read(builder, cache, element, builder.add(index, I64(half))) for half in (0, LANES)]
    pairs = read(builder, builder.bitcast(builder.gep(cache, [index]), I32.as_pointer()), PAIR, I64(0))
    words = builder.bitcast(pairs, WORDS)
    return [
        builder.bitcast(half, FLOATS) for half in (builder.shl(words, WORDS(16)), builder.and_(words, WORDS(-65536)))
    ]


def _places(builder: Any, index: Any) -> list[Any]:
    return [index, builder.add(index, I64(LANES))]


@primitive(types.none, None, INT, None, vector, vector)
def store_step(builder: Any, out: Any, index: Any, cache: Any, low: Any, high: Any) -> None:
    """Store STEP consecutive channels in the order in which `cache` is read."""
    if cache.kind.dtype == BFLOAT16:
        low, high = (shuffle(builder, low, high, range(parity, STEP, 2)) for parity in (0, 1))
    for place, value in zip(_places(builder, index), (low, high), strict=True):
        write(builder, out, place, value)


@primitive(types.none, None, INT, None, None, INT, vector)
def restore_step(builder: Any, out: Any, index: Any, cache: Any, source: Any, start: Any, factor: Any) -> None:
    """The reverse: `out[index:]` gets the step at `source[start:]` in the channels' own order, times `factor`."""
    halves = [read(builder, source, types.float32, place) for place in _places(builder, start)]
    if cache.kind.dtype == BFLOAT16:
        order = [i // 2 + i % 2 * LANES for i in range(STEP)]
        halves = [shuffle(builder, halves[0], halves[1], order[half : half + LANES]) for half in (0, LANES)]
    for place, value in zip(_places(builder, index), halves, strict=True):
        write(builder, out, place, builder.fmul(value, factor))


@contextmanager
def _steps(builder: Any, channels: Any) -> Iterator[tuple[Any, Any]]:
    """A loop that gives each step's place among the queries or sums, and its first channel in the cache."""
    last = builder.sub(channels, I64(STEP))
    with cgutils.for_range_slice(builder, I64(0), channels, I64(STEP)) as (place, _):
        yield place, call(builder, "llvm.smin.i64", I64, place, last)


def _each_tile_size(builder: Any, queries: Any) -> Iterator[range]:
    """A branch for each number of queries, so that their sums stay in registers."""
    for size in range(1, TILE + 1):
        with builder.if_then(builder.icmp_signed("==", queries, I64(size))):
            yield range(size)


@contextmanager
def _entry_pairs(builder: Any, cache: Any, stride: Any, count: Any) -> Iterator[tuple[Any, list[Any]]]:
    """A loop that gives the number of each even entry, and pointers to it and the next. An odd last one is repeated."""
    last = builder.sub(count, I64(1))
    with cgutils.for_range_slice(builder, I64(0), count, I64(2)) as (even, _):
        odd = call(builder, "llvm.smin.i64", I64, builder.add(even, I64(1)), last)
        yield even, [builder.gep(cache, [builder.mul(entry, stride)]) for entry in (even, odd)]


def _prefetcher(builder: Any, upcoming: Any, pace: Any, element: Any) -> Callable[[], None]:
    now, later = (cgutils.alloca_once_value(builder, start) for start in cgutils.unpack_tuple(builder, upcoming))
    lines = max(1, 2 * STEP * element.bitwidth // 512)  # as many as a step reads

    def prefetch_once() -> None:
        address = builder.load(now)
        for line in range(lines):
            prefetch(builder, builder.gep(address, [builder.udiv(builder.mul(pace, I64(line)), I64(lines))]), 3)
        builder.store(builder.load(later), now)
        builder.store(builder.gep(address, [pace]), later)

    return prefetch_once


def _add_neighbours(builder: Any, a: Any, b: Any, level: int) -> Any:
    """Halve each sum's share of a vector, so that two become one. The first two levels stay within 128 bits."""
    if level < 2:
        even = [i // 4 * 4 + i % 2 * 2 + i // 2 % 2 * LANES for i in range(LANES)]
    else:
        even = [i // 4 * 8 + i % 4 for i in range(LANES)]
    odd = [lane + (1 if level < 2 else 4) for lane in even]
    return builder.fadd(shuffle(builder, a, b, even), shuffle(builder, a, b, odd))


def _two_sums(builder: Any) -> list[Any]:
    return [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)]


def _broadcast_from(builder: Any, pointer: Any, index: Any) -> Any:
    return broadcast(builder, builder.load(builder.gep(pointer, [index])))


def _rows(builder: Any, matrix: Any, stride: Any, tile: Sequence[int]) -> list[Any]:
    return [builder.gep(matrix, [builder.mul(I64(row), stride)]) for row in tile]


@primitive(types.none, None, INT, INT, None, INT, INT, None, None, INT)
def score_tile(
    builder: Any, k: Any, d: Any, count: Any, q: Any, q_stride: Any, queries: Any, out: Any, upcoming: Any, pace: Any
) -> None:
    """Multiply the queries by `count` keys. `out` [queries, PAIR_SUMS] gets a vector for each pair of keys."""
    prefetch_once = _prefetcher(builder, upcoming, pace, k.kind.dtype)
    for tile in _each_tile_size(builder, queries):
        with _entry_pairs(builder, k, d, count) as (even, keys):
            sums = [_two_sums(builder) for _ in tile]
            with _steps(builder, d) as (place, channel):
                prefetch_once()
                steps = [_read_step(builder, key, k.kind.dtype, channel) for key in keys]
                for half, index in enumerate(_places(builder, place)):
                    for row, cells in zip(_rows(builder, q, q_stride, tile), sums, strict=True):
                        query = read(builder, row, types.float32, index)
                        accumulate(builder, cells, [(query, step[half]) for step in steps], multiply_add)
            for row, (a, b) in zip(_rows(builder, out, I64(PAIR_SUMS), tile), sums, strict=True):
                folded = _add_neighbours(builder, builder.load(a), builder.load(b), level=0)
                write(builder, row, builder.mul(even, I64(LANES // 2)), folded)


@primitive(vector, None, INT)
def load_scores(builder: Any, pair_sums: Any, key: Any) -> Any:
    """One query's scores for the LANES keys from `key` on, from what `score_tile` left."""
    start = builder.gep(pair_sums, [builder.mul(key, I64(LANES // 2))])
    sums = [read(builder, start, types.float32, I64(pair * LANES)) for pair in range(LANES // 2)]
    for level in range(1, LANES.bit_length() - 1):
        sums = [_add_neighbours(builder, a, b, level) for a, b in zip(sums[::2], sums[1::2], strict=True)]
    return sums[0]


@primitive(types.none, None, INT, INT, INT, None, None, INT, None, INT, None, INT)
def value_tile(
    builder: Any,
    v: Any,
    v_stride: Any,
    width: Any,
    count: Any,
    weights: Any,
    rescale: Any,
    queries: Any,
    out: Any,
    out_stride: Any,
    upcoming: Any,
    pace: Any,
) -> None:
    """`out[r] = rescale[r] * out[r] + weights[r] @ v`. `weights` is [queries, KEYS], and zero after an odd `count`."""
    prefetch_once = _prefetcher(builder, upcoming, pace, v.kind.dtype)
    for tile in _each_tile_size(builder, queries):
        # With few sums, each addition would wait for the last. So even and odd entries add to separate sums.
        chains = 2 if len(tile) < TILE else 1
        with _steps(builder, width) as (place, channel):
            sums = [[_two_sums(builder) for _ in range(chains)] for _ in tile]
            with _entry_pairs(builder, v, v_stride, count) as (even, values):
                prefetch_once()
                for number, value in enumerate(values):
                    step, column = _read_step(builder, value, v.kind.dtype, channel), builder.add(even, I64(number))
                    for row, own in zip(_rows(builder, weights, I64(KEYS), tile), sums, strict=True):
                        weight = _broadcast_from(builder, row, column)
                        accumulate(builder, own[number % chains], [(weight, half) for half in step], multiply_add)
            for number, row in enumerate(_rows(builder, out, out_stride, tile)):
                factor = _broadcast_from(builder, rescale, I64(number))
                for index, cells in zip(_places(builder, place), zip(*sums[number], strict=True), strict=True):
                    new, old = reduce(builder.fadd, map(builder.load, cells)), read(builder, row, types.float32, index)
                    write(builder, row, index, multiply_add(builder, old, factor, new))
