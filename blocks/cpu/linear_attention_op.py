"""The torch op that launches the linear-attention kernel. It stands apart so that importing it loads no Numba."""

from typing import Any

from torch import Tensor

from .ops import kernel_op
from .runtime import launch, parts_for

_GRAIN = 2**14  # entries of the state, times tokens; less than this is not worth a second thread


@kernel_op(
    "(Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor rate, Tensor(a!) state, Tensor counts, bool delta)"
    " -> Tensor",
    lambda q, k, v, *_: v.new_empty(v.shape),
)
def linear_attention(out: Tensor, *arguments: Any) -> None:
    """`linear_attention`, with the tokens of all rows along the first axis."""
    strided = [item for tensor in arguments[:5] for item in (tensor, tensor.stride(0))]
    groups, (rows, heads, depth, width) = arguments[0].shape[1], arguments[5].shape
    parts = min(rows * heads, parts_for(out.numel() * depth, _GRAIN))
    sizes = (rows, len(out) // rows, groups, heads, depth, width)
    launch(".linear_attention:attend", parts, *strided, *arguments[5:], out, *sizes)
