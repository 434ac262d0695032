"""What every product does with its sums while they are still in the cache: scale, bias, activation and residual."""

from typing import NamedTuple

from .functions import sigmoid
from .simd import Pointer, Vector, fetch, if_less, kernel, load, splat, store
from .target import FUSED_ACTIVATIONS

_LINE = 16  # floats in a cache line
_SILU, _RELU2, _GELU_TANH = (FUSED_ACTIVATIONS.index(name) for name in ("silu", "relu2", "gelu_tanh"))


class Epilogue(NamedTuple):
    """The last arguments of each product's kernel. A pointer whose flag is zero is not read."""

    out: Pointer  # [pairs, outputs]
    outputs: int
    halves: int  # 2 if the weights have twice as many rows as outputs: a gate's, and then those that it multiplies
    scale: Pointer  # one for each row of the weights
    has_scale: int
    bias: Pointer
    has_bias: int
    activation: int  # its index in FUSED_ACTIVATIONS
    residual: Pointer  # as `out`
    has_residual: int


class Columns(NamedTuple):
    """Up to a vector of one expert's outputs, with their scales and biases: the first half's, then the second's."""

    first: int
    width: int
    scale: Vector
    bias: Vector
    second_scale: Vector
    second_bias: Vector


@kernel
def columns(epilogue: Epilogue, expert: int, first: int, width: int) -> Columns:
    row = expert * epilogue.halves * epilogue.outputs + first
    second = row + (epilogue.halves - 1) * epilogue.outputs
    scale, second_scale, bias, second_bias = splat(1), splat(1), splat(0), splat(0)
    if epilogue.has_scale:
        scale, second_scale = load(epilogue.scale, row, width), load(epilogue.scale, second, width)
    if epilogue.has_bias:
        bias, second_bias = load(epilogue.bias, row, width), load(epilogue.bias, second, width)
    return Columns(first, width, scale, bias, second_scale, second_bias)


@kernel
def fetch_outputs(epilogue: Epilogue, pair: int, first: int, width: int) -> None:
    """Prefetch what `finish` will write and read for one pair."""
    for column in range(first, first + width, _LINE):
        fetch(epilogue.out, pair * epilogue.outputs + column)
        if epilogue.has_residual:
            fetch(epilogue.residual, pair * epilogue.outputs + column)


@kernel
def finish(epilogue: Epilogue, own: Columns, pair: int, sums: Vector, second_sums: Vector) -> None:
    """Write one pair's outputs in these columns. `second_sums` counts only if there are two halves."""
    y, place = sums * own.scale + own.bias, pair * epilogue.outputs + own.first
    if epilogue.activation:
        y = _activate(y, epilogue.activation)
    if epilogue.halves == 2:
        y *= second_sums * own.second_scale + own.second_bias
    if epilogue.has_residual:
        y += load(epilogue.residual, place, own.width)
    store(epilogue.out, place, y, own.width)


@kernel
def _activate(y: Vector, activation: int) -> Vector:
    if activation in (_SILU, _GELU_TANH):  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        return y * sigmoid(y if activation == _SILU else y * (1.5957691216 + 0.0713548163 * y * y))
    y = if_less(y, 0, 0, y)
    return y * y if activation == _RELU2 else y
