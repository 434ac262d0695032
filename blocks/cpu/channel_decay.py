"""Linear attention in which each row of a head's state has its own decay. Arguments are as in `linear_attention.py`.

The recurrence runs a token at a time, on a strip of the state's columns that stays in the first-level cache. Columns do
not depend on each other. Chunks of matrix products would save a quarter of the multiplications, and spend that again on
the decays between each pair of tokens.
"""

from .functions import exp
from .linear_attention import real_tokens, step
from .linear_attention_op import SPAN
from .simd import Pointer, if_less, kernel, load, offset, scratch, splat, store
from .small_matrices import copy_rows, dot, fill_zeros
from .target import LANES

_STRIP = 2 * LANES  # columns
_RUN = 16  # the tokens that pass over one strip before the next is taken
_TINY = 1e-20  # smaller decays count as zero, since denormal numbers are slow


@kernel
def attend(
    part: int,
    parts: int,
    q: Pointer,
    q_stride: int,
    k: Pointer,
    k_stride: int,
    v: Pointer,
    v_stride: int,
    log_decay: Pointer,
    decay_stride: int,
    rate: Pointer,
    rate_stride: int,
    state: Pointer,
    counts: Pointer,
    delta: int,
    out: Pointer,
    checkpoints: Pointer,
    spans: int,
    rows: int,
    length: int,
    groups: int,
    heads: int,
    depth: int,
    width: int,
) -> None:
    """Threads take the heads in turn."""
    queries, keys, decays = scratch(_RUN * depth), scratch(_RUN * depth), scratch(_RUN * depth)
    strip, overlaps, temporary = scratch(depth * _STRIP), scratch(_RUN), scratch(width + LANES)
    out_stride = heads * width
    for turn in range((rows * heads - part + parts - 1) // parts):
        item = turn * parts + part
        row, head = item // heads, item % heads
        h, real = offset(state, item * depth * width), real_tokens(counts, row, length)
        for token in range(row * length + real, (row + 1) * length):
            fill_zeros(offset(out, token * out_stride + head * width), width)

        for start in range(0, real, _RUN):
            token, count, column = row * length + start, min(_RUN, real - start), head // (heads // groups) * depth
            if spans and start % SPAN == 0:
                checkpoint = offset(checkpoints, (start // SPAN * rows * heads + item) * depth * width)
                copy_rows(checkpoint, 0, h, 0, 1, depth * width)
            copy_rows(queries, depth, offset(q, token * q_stride + column), q_stride, count, depth)
            copy_rows(keys, depth, offset(k, token * k_stride + column), k_stride, count, depth)
            own_decays = offset(log_decay, token * decay_stride + head * depth)
            load_decays(decays, depth, own_decays, decay_stride, count, depth)
            for t in range(count):
                overlaps[t] = dot(offset(queries, t * depth), offset(keys, t * depth), depth)
            values, y = offset(v, token * v_stride + head * width), offset(out, token * out_stride + head * width)
            rates = offset(rate, token * rate_stride + head)
            if count == 1:
                step(y, h, queries, keys, values, decays, 1, rates[0], temporary, depth, width, delta)
                continue

            for i in range(0, width, _STRIP):
                left = width - i
                for n in range(depth):
                    store(strip, n * _STRIP, load(h, n * width + i, left))
                    store(strip, n * _STRIP + LANES, load(h, n * width + i + LANES, left - LANES))
                # A token's write needs a whole pass over the strip, so the next token's pass is the one that adds it.
                write_a, write_b, writer = splat(0), splat(0), keys
                for t in range(count):
                    query, key, decay_t = offset(queries, t * depth), offset(keys, t * depth), offset(decays, t * depth)
                    read_a = read_b = recalled_a = recalled_b = splat(0)
                    for n in range(depth):
                        a = (load(strip, n * _STRIP) + write_a * writer[n]) * decay_t[n]
                        b = (load(strip, n * _STRIP + LANES) + write_b * writer[n]) * decay_t[n]
                        read_a, read_b = read_a + a * query[n], read_b + b * query[n]
                        recalled_a, recalled_b = recalled_a + a * key[n], recalled_b + b * key[n]
                        store(strip, n * _STRIP, a)
                        store(strip, n * _STRIP + LANES, b)
                    write_a = load(values, t * v_stride + i, left)
                    write_b = load(values, t * v_stride + i + LANES, left - LANES)
                    if delta:
                        write_a, write_b = write_a - recalled_a, write_b - recalled_b
                    write_a, write_b, writer = write_a * rates[t * rate_stride], write_b * rates[t * rate_stride], key
                    store(y, t * out_stride + i, read_a + write_a * overlaps[t], left)
                    store(y, t * out_stride + i + LANES, read_b + write_b * overlaps[t], left - LANES)
                for n in range(depth):
                    store(h, n * width + i, load(strip, n * _STRIP) + write_a * writer[n], left)
                    store(h, n * width + i + LANES, load(strip, n * _STRIP + LANES) + write_b * writer[n], left - LANES)


@kernel
def load_decays(out: Pointer, out_stride: int, log_decay: Pointer, stride: int, tokens: int, depth: int) -> None:
    for t in range(tokens):
        for i in range(0, depth, LANES):
            decay = exp(load(log_decay, t * stride + i, depth - i))
            store(out, t * out_stride + i, if_less(decay, _TINY, 0, decay), depth - i)
