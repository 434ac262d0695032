"""What the kernels share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Values in float32, with zeros outside the mask."""
    return tl.load(pointer, mask, 0).to(tl.float32)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the sigmoid's form would cancel most digits, so the Taylor series stands in for it there."""
    square = tl.minimum(x * x, 1.0)
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(tl.abs(x) < 0.25, series, 2 * tl.sigmoid(2 * x) - 1)
