"""The torch ops that launch the CPU kernels. To a compiler each is opaque: it chooses its kernel when it runs.

They do all of their work in kernel launches, so replaying the recorded launches repeats the op.
"""

import torch
from torch import Tensor

from .. import scan_ops
from ..opaque import OpFamily
from ..opaque import as_rows as as_rows
from .runtime import launch, parts_for
from .target import BF16_DOT, LANES, PANEL

NAMESPACE = "blockloom_cpu"
MAX_SCRATCH_SIZE = 512  # the largest head or state size; the kernels keep working copies on the stack

kernel_op = OpFamily(NAMESPACE, "CPU")

_PREFETCH = 3072  # bytes; how far ahead of its reading `gemv` prefetches
GRAIN = 2**14  # multiplications; less than this is not worth a second thread


@kernel_op(
    "(Tensor x, Tensor weight, Tensor? choices, bool may_round) -> Tensor",
    lambda x, weight, choices, _: x.new_empty((x if choices is None else choices).shape[0], weight.shape[-2]),
)
def matmul(out: Tensor, x: Tensor, weight: Tensor, choices: Tensor | None, may_round: bool) -> None:
    """Rows of x times weight [N, K]; or times weight [E, N, K] by `choices`, of which each row has as many."""
    (pairs, n), k = out.shape, x.shape[1]
    experts = 1 if choices is None else len(weight)
    parts = parts_for(pairs * n * k, GRAIN)
    use_gemv = pairs < experts * (14 if k >= 128 else 8)  # panels pay once they fill up, and sooner if K is small
    use_bf16 = BF16_DOT and may_round and (len(x) > 2 or not use_gemv)
    values_per_word, word_dtype = (2, torch.int32) if use_bf16 else (1, torch.float32)
    words = -(-k // (LANES * values_per_word)) * LANES  # in a row of x, padded to whole vectors
    if use_gemv and use_bf16:
        rounded = x.new_empty(len(x), words, dtype=word_dtype)
        launch(".matmul:to_bfloat16", 1, x, x.stride(0), len(x), k, rounded, words)
        x = rounded.view(torch.bfloat16)
    plan = plan_pairs(x, choices, experts, out)
    if use_gemv:
        launch(".matmul:gemv", parts, plan, experts, x, weight, n, k, out, _PREFETCH // weight.itemsize)
    else:
        panels = x.new_empty((pairs // PANEL + experts) * words * PANEL, dtype=word_dtype)
        launch(".matmul:pack", parts_for(pairs * k, GRAIN), plan, experts, x, k, panels, words)
        launch(".matmul:multiply", parts, plan, experts, panels, words, weight, n, k, out)


def plan_pairs(x: Tensor, choices: Tensor | None, experts: int, out: Tensor) -> Tensor:
    """The plan that `matmul.py` describes. The rows of `out` with no valid expert become zero."""
    pairs, n = out.shape
    plan = x.new_empty(2 * (experts + 1 + pairs), dtype=torch.int64)
    routes = (plan, False) if choices is None else (choices, True)
    launch(".matmul:group", 1, plan, *routes, pairs, experts, pairs // len(x), x.stride(0), out, n)
    return plan


@kernel_op(scan_ops.SCAN, lambda u, *_: u.new_empty(u.shape))
def scan(out: Tensor, *arguments: Tensor) -> None:
    """`selective_scan`, with the tokens of all rows along the first axis."""
    launch_scan(out, out, 0, *arguments)


def launch_scan(out: Tensor, starts: Tensor, chunks: int, *arguments: Tensor) -> None:
    rows, states, channels = arguments[8].shape
    parts, sizes = parts_for(8 * out.numel() * states, GRAIN), (chunks, rows, len(out) // rows, states, channels)
    launch(".scan:scan", parts, *with_strides(*arguments[:5]), *arguments[5:], out, starts, *sizes)


def with_strides(*matrices: Tensor) -> list[Tensor | int]:
    return [item for matrix in matrices for item in (matrix, matrix.stride(0))]
