"""What follows a product, while its sums are still in registers: the scale, the bias, the activation and the residual.

A tile numbers its outputs with an `index`. In a GATED product, that alternates between the two halves of the matrix, so
that each gate lies beside the value that it multiplies.
"""

import triton
import triton.language as tl

from .functions import read


@triton.jit
def weight_rows(index: tl.tensor, N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    return (index // 2 + index % 2 * (N // 2) if GATED else index).to(tl.int64)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    elif ACTIVATION is not None:
        x = tl.where(x < 0, 0.0, x)  # unlike a maximum, this passes NaN on
        if ACTIVATION == "relu2":
            x *= x
    return x


@triton.jit
def store(
    sums: tl.tensor, first: tl.tensor, expert: tl.tensor, pair: tl.tensor, real: tl.tensor,
    row_scale: tl.tensor | None, bias: tl.tensor | None, residual: tl.tensor | None, out: tl.tensor,
    N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Finish `sums` [pairs, outputs], whose index starts at `first`. `pair` and `real` are columns."""
    index = first + tl.arange(0, sums.shape[1])[None, :]
    row = expert.to(tl.int64) * N + weight_rows(index, N, GATED)
    if row_scale is not None:
        sums *= read(row_scale + row, index < N)
    if bias is not None:
        sums += read(bias + row, index < N)
    if GATED:
        gate, value = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        y, n = _activate(gate, ACTIVATION) * value, first // 2 + tl.arange(0, sums.shape[1] // 2)[None, :]
    else:
        y, n = _activate(sums, ACTIVATION), index
    WIDTH: tl.constexpr = N // 2 if GATED else N
    place, inside = pair.to(tl.int64) * WIDTH + n, real & (n < WIDTH)
    if residual is not None:
        y += read(residual + place, inside)
    tl.store(out + place, y, inside)


@triton.jit(do_not_specialize=["pairs", "splits"])
def add_splits(
    parts: tl.tensor, pairs: tl.tensor, splits: tl.tensor,
    row_scale: tl.tensor | None, bias: tl.tensor | None, residual: tl.tensor | None, out: tl.tensor,
    N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """Finish a product that was split along K, from its `parts` [splits, pairs, N]. Their order is fixed."""
    pair, first = tl.full((1, 1), tl.program_id(0), tl.int64), tl.program_id(1) * OUTPUTS
    index, sums = first + tl.arange(0, OUTPUTS)[None, :], tl.zeros((1, OUTPUTS), tl.float32)
    for split in range(splits):
        sums += read(parts + (split * pairs + pair) * N + index, index < N)
    store(sums, first, tl.zeros((), tl.int32), pair, pair < pairs, row_scale, bias, residual, out, N, ACTIVATION, GATED)
