"""The causal depthwise convolution, forward and backward, fused with SiLU if asked.

Channels lie along the lanes.
"""

from typing import NamedTuple

from .functions import silu
from .simd import Pointer, Vector, divide_up, fetch, kernel, load, offset, share, splat, store
from .small_matrices import copy_rows, fill_zeros
from .target import LANES

_AHEAD = 256  # channels; a single token reads each input and weight once, and prefetches this far


class _Inputs(NamedTuple):
    """One row's window and tokens, which are read as one sequence."""

    window: Pointer  # [taps - 1, width]
    x: Pointer  # [length, width], with `stride` between its tokens
    stride: int
    taps: int
    width: int


@kernel
def forward(
    part: int,
    parts: int,
    x: Pointer,
    stride: int,
    group_stride: int,
    weight: Pointer,
    bias: Pointer,
    has_bias: int,
    window: Pointer,
    counts: Pointer,
    with_silu: int,
    out: Pointer,
    next_window: Pointer,
    rows: int,
    length: int,
    groups: int,
    size: int,
    taps: int,
    width: int,
) -> None:
    """`next_window` gets the last inputs up to each row's last real token.

    x and `out` are [rows, length, groups, size]: some or all of the `width` channels of the weight and the windows.
    Threads split the tokens, and where those are few, the channels of each.
    """
    vectors = divide_up(size, LANES)
    first, end = share(rows * length * groups * vectors, 1, part, parts)
    for item in range(first // vectors, divide_up(end, vectors)):
        token, group = item // groups, item % groups
        row, t, channel = token // length, token % length, group * size
        low, high = max(0, first - item * vectors) * LANES, min(size, (end - item * vectors) * LANES)
        in_window, in_x = row * (taps - 1) * width + channel, row * length * stride + group * group_stride
        inputs = _Inputs(offset(window, in_window), offset(x, in_x), stride, taps, width)
        own_weight, own_bias = offset(weight, channel), offset(bias, channel)
        for d in range(low, high, LANES):
            if length > 1:
                fetch(inputs.x, (t + 1) * stride + d)
            else:
                for tap in range(taps):
                    fetch(_at(inputs, tap), d + _AHEAD)
                    fetch(own_weight, tap * width + d + _AHEAD)
            y = _convolve(inputs, own_weight, t, d, high - d, load(own_bias, d, high - d) if has_bias else splat(0))
            store(out, item * size + d, silu(y)[0] if with_silu else y, high - d)
        if t == 0:
            real = max(0, min(counts[row], length))
            for i in range(taps - 1):
                target = offset(next_window, in_window + i * width + low)
                copy_rows(target, 0, offset(_at(inputs, real + i), low), 0, 1, high - low)


@kernel
def backward(
    part: int,
    parts: int,
    x: Pointer,
    stride: int,
    weight: Pointer,
    bias: Pointer,
    window: Pointer,
    d_out: Pointer,
    with_silu: int,
    d_x: Pointer,
    sums: Pointer,
    rows: int,
    length: int,
    taps: int,
    width: int,
    slices: int,
) -> None:
    """Threads take rows, each cut into `slices` of channels.

    `sums` [rows, taps + 1, width] gets each row's share of the weight's gradient, and then of the bias's.
    """
    first_job, end_job = share(rows * slices, 1, part, parts)
    for job in range(first_job, end_job):
        row = job // slices
        first, end = share(width, LANES, job % slices, slices)
        inputs = _Inputs(
            offset(window, row * (taps - 1) * width), offset(x, row * length * stride), stride, taps, width
        )
        d_weight = offset(sums, row * (taps + 1) * width)
        d_bias = offset(d_weight, taps * width)
        for tap in range(taps + 1):
            fill_zeros(offset(d_weight, tap * width + first), end - first)
        for t in range(length):
            at = (row * length + t) * width
            d_y = offset(d_x, at)  # this row of d_x first holds the gradient of the output before the activation
            for d in range(first, end, LANES):
                gradient = load(d_out, at + d, end - d)
                if with_silu:
                    gradient *= silu(_convolve(inputs, weight, t, d, end - d, load(bias, d, end - d)))[1]
                store(d_y, d, gradient, end - d)
                store(d_bias, d, load(d_bias, d, end - d) + gradient, end - d)
            for tap in range(taps):
                d_tap = offset(d_weight, tap * width)
                _multiply_add(d_tap, d_y, _at(inputs, t + tap), first, end)
                lag = taps - 1 - tap
                if 0 < lag <= t:
                    d_earlier = offset(d_x, at - lag * width)
                    _multiply_add(d_earlier, d_y, offset(weight, tap * width), first, end)
            for d in range(first, end, LANES):  # the last tap reads the token itself
                store(d_y, d, load(d_y, d, end - d) * load(weight, (taps - 1) * width + d, end - d), end - d)


@kernel
def _convolve(inputs: _Inputs, weight: Pointer, t: int, first: int, count: int, bias: Vector) -> Vector:
    """The output at token t, for up to a vector of channels."""
    y = bias
    for tap in range(inputs.taps):
        y += load(_at(inputs, t + tap), first, count) * load(weight, tap * inputs.width + first, count)
    return y


@kernel
def _multiply_add(out: Pointer, a: Pointer, b: Pointer, first: int, end: int) -> None:
    """`out += a * b`, for the channels from `first` to `end`."""
    left = max(0, end - first) % LANES
    for d in range(first, end - left, LANES):
        store(out, d, load(a, d) * load(b, d) + load(out, d))
    if left:
        d = end - left
        store(out, d, load(a, d, left) * load(b, d, left) + load(out, d, left), left)


@kernel
def _at(inputs: _Inputs, position: int) -> Pointer:
    """Positions count from the start of the window."""
    if position < inputs.taps - 1:
        return offset(inputs.window, position * inputs.width)
    return offset(inputs.x, (position - inputs.taps + 1) * inputs.stride)
