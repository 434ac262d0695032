"""The causal depthwise convolution, forward and backward, fused with SiLU if asked.

Channels lie along the lanes. Each step is one pass over a token's channels, which stay in the first-level cache.
"""

from typing import NamedTuple

from .functions import silu
from .simd import Pointer, fetch, kernel, load, offset, share, splat, store
from .small_matrices import copy_rows, fill_zeros
from .target import LANES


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
    """Threads split the tokens. `next_window` gets the last inputs up to each row's last real token.

    x and `out` are [rows, length, groups, size]: some or all of the `width` channels of the weight and the windows.
    """
    first, end = share(rows * length, 1, part, parts)
    for token in range(first, end):
        row, t = token // length, token % length
        for group in range(groups):
            channel, y = group * size, offset(out, (token * groups + group) * size)
            in_window, in_x = row * (taps - 1) * width + channel, row * length * stride + group * group_stride
            inputs = _Inputs(offset(window, in_window), offset(x, in_x), stride, taps, width)
            for d in range(0, size, LANES):
                fetch(inputs.x, (t + 1) * stride + d)
            _convolve(y, inputs, offset(weight, channel), offset(bias, channel), has_bias, t, 0, size)
            if with_silu:
                for d in range(0, size, LANES):
                    store(y, d, silu(load(y, d, size - d))[0], size - d)
            if t == 0:
                real = max(0, min(counts[row], length))
                for i in range(taps - 1):
                    copy_rows(offset(next_window, in_window + i * width), 0, _at(inputs, real + i), 0, 1, size)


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
            if with_silu:
                _convolve(d_y, inputs, weight, bias, 1, t, first, end)
            for d in range(first, end, LANES):
                gradient = load(d_out, at + d, end - d)
                if with_silu:
                    gradient *= silu(load(d_y, d, end - d))[1]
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
def _convolve(
    out: Pointer, inputs: _Inputs, weight: Pointer, bias: Pointer, has_bias: int, t: int, first: int, end: int
) -> None:
    """The output at token t, for the channels from `first` to `end`."""
    for d in range(first, end, LANES):
        store(out, d, load(bias, d, end - d) if has_bias else splat(0), end - d)
    for tap in range(inputs.taps):
        _multiply_add(out, _at(inputs, t + tap), offset(weight, tap * inputs.width), first, end)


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
