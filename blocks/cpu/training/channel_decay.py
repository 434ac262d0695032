"""The backward pass of `../channel_decay.py`, a token at a time.

For one token, with `before` the decayed state: `error = v - k . before`, `write = rate * error`,
`h = before + outer(k, write)` and `y = q . h`. Without the delta rule, the error is v.

It takes the spans from the last to the first. The state's columns do not depend on each other, so a few at a time are
computed again from the span's checkpoint, and kept in the cache for the way back. The state is transposed, since the
gradients of q, k and the decay are sums over its columns.
"""

from typing import NamedTuple

from ..channel_decay import load_decays
from ..linear_attention import real_tokens
from ..linear_attention_op import KEPT_COLUMNS, SPAN, SPAN_ROWS
from ..simd import Pointer, divide_up, kernel, load, offset, scratch, share, splat, store, total
from ..small_matrices import copy_rows, copy_transposed, fill_zeros
from ..target import LANES


class _Span(NamedTuple):
    """One head's span. Each row has the head's depth, padded with zeros to `size`."""

    size: int
    q: Pointer  # [SPAN, size], like the next five
    k: Pointer
    decays: Pointer
    d_q: Pointer
    d_k: Pointer
    d_log_decay: Pointer
    before: Pointer  # [SPAN, KEPT_COLUMNS, size]
    h: Pointer  # [width, size]: the checkpoint
    d_h: Pointer  # [width, size]


class _Values(NamedTuple):
    """What a span has for each token and column. `stride` is that of `d_y` and `d_v`."""

    v: Pointer
    v_stride: int
    rate: Pointer
    rate_stride: int
    d_y: Pointer
    d_v: Pointer
    stride: int
    d_rate: Pointer  # [SPAN]
    errors: Pointer  # [SPAN, KEPT_COLUMNS]


@kernel
def backward(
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
    counts: Pointer,
    checkpoints: Pointer,
    d_out: Pointer,
    delta: int,
    d_q: Pointer,
    d_k: Pointer,
    d_v: Pointer,
    d_log_decay: Pointer,
    d_rate: Pointer,
    d_state: Pointer,
    workspace: Pointer,
    rows: int,
    length: int,
    groups: int,
    heads: int,
    depth: int,
    width: int,
    slices: int,
) -> None:
    """Threads split the heads. `d_q` and `d_k` are [slices, tokens, groups, depth], a slice for each head of a group.

    `workspace` holds a `_Span` of zeros for each thread.
    """
    size, d_rates, errors = divide_up(depth, LANES) * LANES, scratch(SPAN), scratch(SPAN * KEPT_COLUMNS)
    span = _span_at(offset(workspace, part * (SPAN_ROWS + 2 * width) * size), size, width)
    first, end = share(rows * heads, 1, part, parts)
    for item in range(first, end):
        row, head = item // heads, item % heads
        real, column = real_tokens(counts, row, length), head // slices * depth
        fill_zeros(span.d_h, width * size)
        for number in range(divide_up(length, SPAN) - 1, -1, -1):
            start = number * SPAN
            token, tokens = row * length + start, min(SPAN, length - start)
            count, place = max(0, min(SPAN, real - start)), token * heads + head
            values = _Values(
                offset(v, token * v_stride + head * width),
                v_stride,
                offset(rate, token * rate_stride + head),
                rate_stride,
                offset(d_out, place * width),
                offset(d_v, place * width),
                heads * width,
                d_rates,
                errors,
            )
            for gradient in (span.d_q, span.d_k, span.d_log_decay):
                fill_zeros(gradient, tokens * size)
            fill_zeros(d_rates, tokens)
            for t in range(count, tokens):
                fill_zeros(offset(values.d_v, t * values.stride), width)

            if count:
                copy_rows(span.q, size, offset(q, token * q_stride + column), q_stride, count, depth)
                copy_rows(span.k, size, offset(k, token * k_stride + column), k_stride, count, depth)
                own_decays = offset(log_decay, token * decay_stride + head * depth)
                load_decays(span.decays, size, own_decays, decay_stride, count, depth)
                checkpoint = offset(checkpoints, (number * rows * heads + item) * depth * width)
                copy_transposed(span.h, size, checkpoint, width, depth, width)
                for i in range(0, width, KEPT_COLUMNS):
                    _go_forward(span, values, i, min(KEPT_COLUMNS, width - i), count, delta)
                    _go_back(span, values, i, min(KEPT_COLUMNS, width - i), count, delta)

            at = (head % slices * rows * length + token) * groups * depth + column
            copy_rows(offset(d_q, at), groups * depth, span.d_q, size, tokens, depth)
            copy_rows(offset(d_k, at), groups * depth, span.d_k, size, tokens, depth)
            copy_rows(offset(d_log_decay, place * depth), heads * depth, span.d_log_decay, size, tokens, depth)
            copy_rows(offset(d_rate, place), heads, d_rates, 1, tokens, 1)
        copy_transposed(offset(d_state, item * depth * width), width, span.d_h, size, width, depth)


@kernel
def _span_at(memory: Pointer, size: int, width: int) -> _Span:
    step, h = SPAN * size, offset(memory, SPAN_ROWS * size)
    q, k, decays = memory, offset(memory, step), offset(memory, 2 * step)
    d_q, d_k, d_log_decay = offset(memory, 3 * step), offset(memory, 4 * step), offset(memory, 5 * step)
    return _Span(size, q, k, decays, d_q, d_k, d_log_decay, offset(memory, 6 * step), h, offset(h, width * size))


@kernel
def _go_forward(span: _Span, values: _Values, first: int, columns: int, count: int, delta: int) -> None:
    """Fill `span.before` and `values.errors` for the columns from `first` on."""
    size = span.size
    for t in range(count):
        key, decay, earlier_key = offset(span.k, t * size), offset(span.decays, t * size), max(t - 1, 0) * size
        for c in range(columns):
            before, recalled = offset(span.before, (t * KEPT_COLUMNS + c) * size), splat(0)
            if t:
                earlier = offset(before, -KEPT_COLUMNS * size)
                write = splat(values.errors[(t - 1) * KEPT_COLUMNS + c] * values.rate[(t - 1) * values.rate_stride])
            else:
                earlier, write = offset(span.h, (first + c) * size), splat(0)
            for n in range(0, size, LANES):
                decayed = (load(earlier, n) + write * load(span.k, earlier_key + n)) * load(decay, n)
                store(before, n, decayed)
                recalled += decayed * load(key, n)
            value = values.v[t * values.v_stride + first + c]
            values.errors[t * KEPT_COLUMNS + c] = value - total(recalled) if delta else value


@kernel
def _go_back(span: _Span, values: _Values, first: int, columns: int, count: int, delta: int) -> None:
    """Add these columns' share to the span's gradients, and take their part of `span.d_h` back to its start."""
    size, d_h = span.size, offset(span.d_h, first * span.size)
    for t in range(count - 1, -1, -1):
        at, rate, errors = t * size, values.rate[t * values.rate_stride], offset(values.errors, t * KEPT_COLUMNS)
        d_y, d_v = offset(values.d_y, t * values.stride + first), offset(values.d_v, t * values.stride + first)
        for c in range(columns):
            d_writes, read = splat(0), splat(d_y[c])
            for n in range(0, size, LANES):
                gradient = load(d_h, c * size + n) + read * load(span.q, at + n)
                store(d_h, c * size + n, gradient)
                d_writes += gradient * load(span.k, at + n)
            d_write = total(d_writes)
            values.d_rate[t] += d_write * errors[c]
            d_v[c] = d_write * rate
            errors[c] *= rate  # from here on, the write

        for n in range(0, size, LANES):
            key, decay = load(span.k, at + n), load(span.decays, at + n)
            d_q, d_k, d_log_decay = load(span.d_q, at + n), load(span.d_k, at + n), load(span.d_log_decay, at + n)
            for c in range(columns):
                before, gradient = load(span.before, at * KEPT_COLUMNS + c * size + n), load(d_h, c * size + n)
                d_q += (before + key * errors[c]) * d_y[c]
                d_k += gradient * errors[c]
                if delta:
                    d_k -= before * d_v[c]
                    gradient -= key * d_v[c]
                d_log_decay += gradient * before
                store(d_h, c * size + n, gradient * decay)
            store(span.d_q, at + n, d_q)
            store(span.d_k, at + n, d_k)
            store(span.d_log_decay, at + n, d_log_decay)
