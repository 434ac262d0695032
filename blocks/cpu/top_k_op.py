"""The torch op that launches the top-k kernel. It stands apart so that importing it loads no Numba."""

import torch
from torch import Tensor

from .ops import kernel_op
from .runtime import launch, parts_for

_GRAIN = 2**13  # scores; fewer than this are not worth a second thread


@kernel_op(
    "(Tensor scores, int k) -> Tensor", lambda scores, k: scores.new_empty(scores.shape[0], k, dtype=torch.int64)
)
def top_k(out: Tensor, scores: Tensor, k: int) -> None:
    """`top_k` of each row."""
    launch(".top_k:select", parts_for(scores.numel(), _GRAIN), scores, scores.stride(0), out, *scores.shape, k)
