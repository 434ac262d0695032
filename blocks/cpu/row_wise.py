"""The work between a block's products: RMSNorm, rotary positions and filling the cache. Threads split the tokens."""

import math

from .functions import from_bits
from .simd import Pointer, kernel, load, offset, share, splat, store, total
from .target import LANES


@kernel
def norm(
    part: int, parts: int, x: Pointer, stride: int, weight: Pointer, eps_bits: int, out: Pointer, rows: int, width: int
) -> None:
    first, end = share(rows, 1, part, parts)
    for row in range(first, end):
        values = offset(x, row * stride)
        scale = inverse_rms(values, width, from_bits(eps_bits))
        for d in range(0, width, LANES):
            store(out, row * width + d, load(values, d, width - d) * scale * load(weight, d, width - d), width - d)


@kernel
def inverse_rms(values: Pointer, width: int, eps: float) -> float:
    squares = splat(0)
    for d in range(0, width, LANES):
        value = load(values, d, width - d)
        squares += value * value
    return 1 / math.sqrt(total(squares) / width + eps)


@kernel
def rotate(
    part: int,
    parts: int,
    x: Pointer,
    stride: int,
    cos: Pointer,
    sin: Pointer,
    direction: int,
    out: Pointer,
    tokens: int,
    heads: int,
    d: int,
    pairs: int,
) -> None:
    """x and out are [tokens, heads, d], cos and sin [tokens, pairs], and `direction` is 1, or -1 for the gradient."""
    first, end = share(tokens, 1, part, parts)
    for token in range(first, end):
        for head in range(heads):
            source, target = offset(x, token * stride + head * d), offset(out, (token * heads + head) * d)
            for i in range(0, pairs, LANES):
                left = pairs - i
                c, s = load(cos, token * pairs + i, left), load(sin, token * pairs + i, left) * direction
                a, b = load(source, i, left), load(source, pairs + i, left)
                store(target, i, a * c - b * s, left)
                store(target, pairs + i, b * c + a * s, left)
            for i in range(2 * pairs, d, LANES):
                store(target, i, load(source, i, d - i), d - i)


@kernel
def store_entries(
    part: int,
    parts: int,
    keys: Pointer,
    values: Pointer,
    k: Pointer,
    k_stride: int,
    v: Pointer,
    v_stride: int,
    slots: Pointer,
    counts: Pointer,
    rows: int,
    groups: int,
    entries: int,
    d: int,
) -> None:
    """Write one token of each row, k and v [rows, groups, d], to `keys` and `values` [rows, groups, entries, d]."""
    first, end = share(rows, 1, part, parts)
    for row in range(first, end):
        is_stored = counts[row] > 0 and 0 <= slots[row] < entries
        for group in range(groups if is_stored else 0):
            entry = ((row * groups + group) * entries + slots[row]) * d
            for i in range(0, d, LANES):
                store(keys, entry + i, load(k, row * k_stride + group * d + i, d - i), d - i)
                store(values, entry + i, load(v, row * v_stride + group * d + i, d - i), d - i)
