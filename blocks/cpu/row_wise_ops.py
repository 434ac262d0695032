"""The torch ops that launch the kernels of `row_wise.py`, on float32 rows."""

from torch import Tensor

from .ops import GRAIN, kernel_op, with_strides
from .runtime import float_bits, launch, parts_for


def _parts(x: Tensor, cost: int) -> int:
    """Each value of x takes as long as `cost` multiplications."""
    return min(len(x), parts_for(cost * x.numel(), GRAIN))


@kernel_op("(Tensor x, Tensor weight, float eps) -> Tensor", lambda x, *_: x.new_empty(x.shape))
def norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    launch(".row_wise:norm", _parts(x, 8), *with_strides(x), weight, float_bits(eps), out, *x.shape)


@kernel_op("(Tensor x, Tensor cos, Tensor sin, int direction) -> Tensor", lambda x, *_: x.new_empty(x.shape))
def rotate(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> None:
    launch(".row_wise:rotate", _parts(x, 4), *with_strides(x), cos, sin, direction, out, *x.shape, cos.shape[-1])


@kernel_op(
    "(Tensor(a!) keys, Tensor(b!) values, Tensor k, Tensor v, Tensor slots, Tensor counts) -> ()", lambda *_: None
)
def store_entries(out: None, keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor, counts: Tensor) -> None:
    launch(".row_wise:store_entries", _parts(k, 32), keys, values, *with_strides(k, v), slots, counts, *keys.shape)
