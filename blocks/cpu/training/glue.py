"""Gates and the loss, forward and backward, and the norm's gradient, each in one pass. Threads split the tokens.

Each thread adds its share of a parameter's gradient to its own row of `sums`, which starts as zeros.
"""

import math

from ..functions import exp, from_bits, silu
from ..row_wise import inverse_rms
from ..simd import Pointer, if_less, kernel, lane_numbers, largest, load, offset, share, splat, store, total
from ..target import LANES


@kernel
def norm_backward(
    part: int,
    parts: int,
    x: Pointer,
    stride: int,
    weight: Pointer,
    eps_bits: int,
    d_out: Pointer,
    d_x: Pointer,
    sums: Pointer,
    rows: int,
    width: int,
) -> None:
    (first, end), own = share(rows, 1, part, parts), offset(sums, part * width)
    for row in range(first, end):
        values, d_row, along = offset(x, row * stride), offset(d_out, row * width), splat(0)
        scale = inverse_rms(values, width, from_bits(eps_bits))
        for d in range(0, width, LANES):
            d_weight = load(d_row, d, width - d) * load(values, d, width - d) * scale
            store(own, d, load(own, d, width - d) + d_weight, width - d)
            along += d_weight * load(weight, d, width - d)
        radial = splat(total(along) * scale / width)
        for d in range(0, width, LANES):
            scaled = load(d_row, d, width - d) * load(weight, d, width - d)
            store(d_x, row * width + d, (scaled - load(values, d, width - d) * radial) * scale, width - d)


@kernel
def swiglu(part: int, parts: int, x: Pointer, out: Pointer, rows: int, width: int) -> None:
    """The rows of x hold `width` gates, then what they multiply."""
    first, end = share(rows, 1, part, parts)
    for row in range(first, end):
        for d in range(0, width, LANES):
            at, left = 2 * row * width + d, width - d
            store(out, row * width + d, silu(load(x, at, left))[0] * load(x, at + width, left), left)


@kernel
def swiglu_backward(part: int, parts: int, x: Pointer, d_out: Pointer, d_x: Pointer, rows: int, width: int) -> None:
    first, end = share(rows, 1, part, parts)
    for row in range(first, end):
        for d in range(0, width, LANES):
            at, left = 2 * row * width + d, width - d
            (value, slope), d_y = silu(load(x, at, left)), load(d_out, row * width + d, left)
            store(d_x, at, d_y * slope * load(x, at + width, left), left)
            store(d_x, at + width, d_y * value, left)


@kernel
def softmax_scales(part: int, parts: int, x: Pointer, targets: Pointer, out: Pointer, rows: int, width: int) -> None:
    """`out` [rows, 2] gets each row's largest logit and its sum of `exp(logit - largest)`, if it has a target."""
    first, end = share(rows, 1, part, parts)
    for row in range(first, end):
        out[2 * row], out[2 * row + 1] = 0, 1
        if targets[row] < 0:
            continue
        logits, most, sums = offset(x, row * width), splat(-math.inf), splat(0)
        for d in range(0, width, LANES):
            value = if_less(lane_numbers(), width - d, load(logits, d, width - d), most)
            most = if_less(most, value, value, most)
        top = largest(most)
        for d in range(0, width, LANES):
            sums += if_less(lane_numbers(), width - d, exp(load(logits, d, width - d) - top), 0)
        out[2 * row], out[2 * row + 1] = top, total(sums)


@kernel
def cross_entropy_backward(
    part: int,
    parts: int,
    x: Pointer,
    targets: Pointer,
    scales: Pointer,
    d_loss: Pointer,
    d_x: Pointer,
    rows: int,
    width: int,
) -> None:
    first, end = share(rows, 1, part, parts)
    for row in range(first, end):
        top, factor, counts = scales[2 * row], d_loss[0] / scales[2 * row + 1], targets[row] >= 0
        for d in range(0, width, LANES):
            at = row * width + d
            store(d_x, at, exp(load(x, at, width - d) - top) * factor if counts else splat(0), width - d)
        if counts:
            d_x[row * width + targets[row]] -= d_loss[0]
