"""Elementary functions of a vector."""

from .simd import LOG2_E, Vector, exp2, if_less, kernel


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
def silu(x: Vector) -> tuple[Vector, Vector]:
    """Its value and its slope."""
    s = sigmoid(x)
    return x * s, s * (1 + x * (1 - s))
