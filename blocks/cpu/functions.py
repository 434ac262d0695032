"""Elementary functions of a vector."""

from typing import Any

from numba import types

from .simd import F32, I32, INT, LOG2_E, Vector, exp2, if_less, kernel, primitive


@primitive(types.float32, INT)
def from_bits(builder: Any, bits: Any) -> Any:
    """The float32 that a launcher passed as an integer."""
    return builder.bitcast(builder.trunc(bits, I32), F32)


@kernel
def exp(x: Vector) -> Vector:
    return exp2(if_less(88, x, 88, x) * LOG2_E)


@kernel
def softplus(x: Vector) -> Vector:
    """`max(x, 0) + log(1 + e)`, with `e = exp(-|x|)`, and the logarithm as the series of `2 atanh(e / (2 + e))`."""
    e = exp2(if_less(x, 0, x, 0 - x) * LOG2_E)
    s = e / (e + 2)
    q = s * s
    series = 2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13))))))
    return if_less(x, 0, 0, x) + s * series


@kernel
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


@kernel
def tanh(x: Vector) -> Vector:
    """Near zero, where the quotient would lose digits, it takes the Taylor series."""
    q = x * x
    series = x * (1 + q * (-1 / 3 + q * (2 / 15 + q * (-17 / 315 + q * (62 / 2835)))))
    return if_less(q, 1 / 16, series, 1 - 2 / (1 + exp(2 * x)))


@kernel
def silu(x: Vector) -> tuple[Vector, Vector]:
    """Its value and its slope."""
    s = sigmoid(x)
    return x * s, s * (1 + x * (1 - s))
