"""Linear attention's forward pass, a chunk of tokens at a time, so that nearly all of the work is matrix products.

Threads split the heads. A head's state is [depth, width] and is updated in place; values lie along the lanes.
"""

from .functions import exp
from .linear_attention_chunk import (
    SQUARE,
    advance,
    attention_weights,
    compute_writes,
    head_at,
    head_size,
    keys_at,
    keys_size,
    load_gates,
    load_keys,
)
from .linear_attention_op import CHUNK, SPAN
from .simd import Pointer, divide_up, fetch, kernel, load, offset, scratch, share, splat, store
from .small_matrices import copy_rows, fill_zeros, matmul, scale_rows
from .target import GEMV_PREFETCH, LANES

_AHEAD = GEMV_PREFETCH // 4  # floats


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
    """If `spans` is not zero, `checkpoints` [spans, rows, heads, depth, width] gets the state before each span."""
    keys, head = keys_at(scratch(keys_size(depth)), depth), head_at(scratch(head_size(width)), width)
    weights, temporary = scratch(SQUARE), scratch(CHUNK * width)
    heads_per_group, out_stride = heads // groups, heads * width

    # A unit of work is one chunk of one head, so a row without real tokens is no thread's burden.
    units = 0
    for row in range(rows):
        units += heads * divide_up(real_tokens(counts, row, length), CHUNK)
    first_unit, end_unit = share(units, 1, part, parts)

    units_before = 0
    for row in range(rows):
        real = real_tokens(counts, row, length)
        first_pad, end_pad = share(length - real, 1, part, parts)
        fill_zeros(offset(out, (row * length + real + first_pad) * out_stride), (end_pad - first_pad) * out_stride)
        if real == 0:
            continue
        chunks = divide_up(real, CHUNK)
        first_head = max(0, divide_up(first_unit - units_before, chunks))
        end_head = min(heads, divide_up(end_unit - units_before, chunks))
        units_before += heads * chunks

        for start in range(0, real, CHUNK):
            token, count = row * length + start, min(CHUNK, real - start)
            for index in range(first_head, end_head):
                h = offset(state, (row * heads + index) * depth * width)
                if spans and start % SPAN == 0:
                    checkpoint = offset(checkpoints, ((start // SPAN * rows + row) * heads + index) * depth * width)
                    copy_rows(checkpoint, 0, h, 0, 1, depth * width)

                column = index // heads_per_group * depth
                q_rows, k_rows = offset(q, token * q_stride + column), offset(k, token * k_stride + column)
                values, y = offset(v, token * v_stride + index * width), offset(out, token * out_stride + index * width)
                decays = offset(log_decay, token * decay_stride + index)
                rates = offset(rate, token * rate_stride + index)
                if count == 1:
                    store(weights, 0, exp(splat(decays[0])))
                    step(y, h, q_rows, k_rows, values, weights, 0, rates[0], temporary, depth, width, delta)
                    continue

                if index == first_head or index % heads_per_group == 0:
                    load_keys(keys, q_rows, q_stride, k_rows, k_stride, count, depth, delta)
                load_gates(head, decays, decay_stride, rates, rate_stride, count)
                compute_writes(head, keys, h, values, v_stride, count, depth, width, delta)
                matmul(temporary, width, keys.q, depth, h, width, (count, depth, width), 0.0)
                scale_rows(y, out_stride, temporary, width, head.from_start, count, width)
                attention_weights(weights, head, keys, count)
                matmul(y, out_stride, weights, CHUNK, head.writes, width, (count, count, width), 1.0)
                advance(h, h, head, keys, temporary, count, depth, width)


@kernel
def step(
    y: Pointer,
    h: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    decays: Pointer,
    decay_step: int,
    rate: float,
    write: Pointer,
    depth: int,
    width: int,
    delta: int,
) -> None:
    """One token, as in decoding, where matrix products would reuse nothing. `write` is a temporary row.

    Row n of the state decays by `decays[n * decay_step]`.
    """
    whole = width - width % LANES
    fill_zeros(write, width)
    if delta:  # `write` first holds what the state recalls for the key
        for n in range(depth):
            key = splat(k[n] * decays[n * decay_step])
            for i in range(0, whole, LANES):
                fetch(h, n * width + i + _AHEAD)
                store(write, i, load(write, i) + key * load(h, n * width + i))
            if whole < width:
                store(write, whole, load(write, whole) + key * load(h, n * width + whole, width - whole))
    for i in range(0, width, LANES):
        store(write, i, (load(v, i, width - i) - load(write, i, width - i)) * rate)
    fill_zeros(y, width)
    for n in range(depth):
        row, key, query, decay = offset(h, n * width), splat(k[n]), splat(q[n]), splat(decays[n * decay_step])
        for i in range(0, whole, LANES):
            fetch(row, i + _AHEAD)
            updated = decay * load(row, i) + key * load(write, i)
            store(row, i, updated)
            store(y, i, load(y, i) + query * updated)
        if whole < width:
            updated = decay * load(row, whole, width - whole) + key * load(write, whole)
            store(row, whole, updated, width - whole)
            store(y, whole, load(y, whole, width - whole) + query * updated, width - whole)


@kernel
def real_tokens(counts: Pointer, row: int, length: int) -> int:
    return max(0, min(counts[row], length))
