"""The torch ops that launch the convolution's kernels. They stand apart so that importing them loads no Numba."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..opaque import as_rows
from .ops import GRAIN, kernel_op, with_strides
from .runtime import launch, parts_for


def _results(pieces: list[Tensor], weight: Tensor, bias: Tensor | None, window: Tensor, *_: Any) -> list[Tensor]:
    rows = window.shape[0]
    outputs = [x.new_empty(rows, x.shape[0] // rows, x.shape[1] * x.shape[2]) for x in pieces]
    return [*outputs, window.new_empty(window.shape)]


@kernel_op(
    "(Tensor[] pieces, Tensor weight, Tensor? bias, Tensor window, Tensor counts, bool with_silu) -> Tensor[]", _results
)
def causal_conv(out: list[Tensor], *arguments: Any) -> None:
    """Gives each piece's y [B, T, G * N], and then the next window. It leaves `window` as it is.

    The pieces [B * T, G, N] hold the channels in order, and are dense along N. The other tensors are contiguous.
    """
    pieces, weight, bias, window, counts, with_silu = arguments
    *outputs, next_window = out
    start, biases = 0, weight if bias is None else bias  # without a bias, the pointer is unused
    for x, y in zip(pieces, outputs, strict=True):
        launch(
            ".conv:forward",
            parts_for(8 * x.numel() * len(weight), GRAIN),
            *(x, x.stride(0), x.stride(1), weight[:, start:], biases[..., start:], bias is not None),
            *(window[..., start:], counts, with_silu, y, next_window[..., start:]),
            *(*y.shape[:2], *x.shape[1:], *weight.shape),
        )
        start += y.shape[2]


def convolve(
    pieces: Sequence[Tensor], weight: Tensor, bias: Tensor | None, window: Tensor, counts: Tensor, with_silu: bool
) -> list[Tensor]:
    """`causal_conv` for pieces [B, T, G, N], with any strides. A recording would not see a copy made inside the op."""
    rows = [(x if x.stride(-1) == 1 else x.contiguous()).flatten(0, 1) for x in pieces]
    bias = None if bias is None else bias.contiguous()
    return causal_conv(rows, weight.contiguous(), bias, window.contiguous(), counts.contiguous(), with_silu)


def _gradients(x: Tensor, weight: Tensor, bias: Tensor, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, weight, bias)]


@kernel_op(
    "(Tensor x, Tensor weight, Tensor bias, Tensor window, Tensor d_out, bool with_silu) -> Tensor[]", _gradients
)
def causal_conv_backward(
    out: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor, window: Tensor, d_out: Tensor, with_silu: bool
) -> None:
    """Gives the gradients of x, the weight and the bias."""
    d_x, d_weight, d_bias = out
    (rows, length, width), taps, parts = x.shape, len(weight), parts_for(x.numel(), GRAIN)
    slices = parts // math.gcd(rows, parts)  # so that the jobs divide evenly among the threads
    sums = x.new_empty(rows, taps + 1, width)
    given = [*with_strides(as_rows(x)), *(tensor.contiguous() for tensor in (weight, bias, window, d_out))]
    launch(".conv:backward", parts, *given, with_silu, d_x, sums, rows, length, taps, width, slices)
    sums = sums.sum(0)
    d_weight.copy_(sums[:taps])
    d_bias.copy_(sums[taps])
