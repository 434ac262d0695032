"""The torch op for products with weights, which chooses among the kernels when it runs."""

import torch
from torch import Tensor

from .ops import GRAIN, kernel_op
from .runtime import Argument, launch, parts_for
from .target import BF16_DOT, FLOAT_CHUNK, FUSED_ACTIVATIONS, INTEGER_CHUNK, LANES, PANEL, PANEL_BLOCK_ROWS

_PREFETCH = 3072  # bytes; how far ahead of its reading `gemv` prefetches
_PANELS_FROM = 2 * PANEL  # pairs for each expert; with fewer, copying the weights for the panels does not pay
_ROUNDS_FROM = 3  # tokens; with fewer, `gemv` is bound by memory even in float32


def _result(x: Tensor, weight: Tensor, choices: Tensor | None, may_round: bool, *epilogue: object) -> Tensor:
    is_gated = len(epilogue) > 3 and epilogue[3]
    return x.new_empty((x if choices is None else choices).shape[0], weight.shape[-2] // (2 if is_gated else 1))


@kernel_op(
    "(Tensor x, Tensor weight, Tensor? choices, bool may_round, "
    "Tensor? scale=None, Tensor? bias=None, str? activation=None, bool gated=False, Tensor? residual=None) -> Tensor",
    _result,
)
def matmul(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    choices: Tensor | None,
    may_round: bool,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> None:
    """Rows of x times weight [N, K]; or times weight [E, N, K] by `choices`, of which each row has as many.

    Weights with a `scale` are int8 or int4, and are multiplied as integers if K is a multiple of 32.
    """
    (pairs, outputs), k = out.shape, x.shape[1]
    experts, is_int4 = 1 if choices is None else len(weight), weight.dtype == torch.uint8
    parts = parts_for(pairs * weight.shape[-2] * k, GRAIN)

    def optional(tensor: Tensor | None) -> tuple[Tensor, bool]:
        return (out, False) if tensor is None else (tensor, True)  # an unused pointer still needs its type

    epilogue: list[Argument] = [out, outputs, 2 if gated else 1, *optional(None if is_int4 else scale), *optional(bias)]
    epilogue += [FUSED_ACTIVATIONS.index(activation), *optional(residual)]

    is_integer = scale is not None and k % 32 == 0
    has_bf16 = BF16_DOT and may_round
    use_gemv = has_bf16 and pairs < experts * (14 if k >= 128 else 8)
    if is_integer or (not has_bf16 and pairs < experts * (_PANELS_FROM if k >= 128 else 8)):
        depth, words = INTEGER_CHUNK if is_integer else FLOAT_CHUNK
        chunks = x.new_empty(pairs * -(-k // depth) * words, dtype=torch.int32 if is_integer else torch.float32)
        plan = plan_pairs(x, choices, experts, out)
        launch(".batched:prepare", min(pairs, parts_for(4 * pairs * k, GRAIN)), plan, experts, x, weight, k, chunks)
        launch(".batched:multiply", parts, plan, experts, chunks, weight, optional(scale)[0], k, *epilogue)
        return

    use_bf16 = has_bf16 and (len(x) >= _ROUNDS_FROM or not use_gemv)
    values_per_word, word_dtype = (2, torch.int32) if use_bf16 else (1, torch.float32)
    words = -(-k // (LANES * values_per_word)) * LANES  # in a row of x, padded to whole vectors
    if use_gemv and use_bf16:
        rounded = x.new_empty(len(x), words, dtype=word_dtype)
        launch(".matmul:to_bfloat16", 1, x, x.stride(0), len(x), k, rounded, words)
        x = rounded.view(torch.bfloat16)
    plan = plan_pairs(x, choices, experts, out)
    if use_gemv:
        sums = out.new_empty(pairs, 2 * outputs) if gated else out
        launch(".matmul:gemv", parts, plan, experts, x, weight, k, _PREFETCH // weight.itemsize, sums, *epilogue)
    else:
        most_panels = pairs // PANEL + experts
        panels = x.new_empty(most_panels * words * PANEL, dtype=word_dtype)
        partial = out.new_empty(parts, most_panels, PANEL_BLOCK_ROWS, PANEL)
        launch(".matmul:pack", parts_for(pairs * k, GRAIN), plan, experts, x, k, panels, words)
        launch(".matmul:multiply", parts, plan, experts, panels, words, weight, k, partial, *epilogue)


def plan_pairs(x: Tensor, choices: Tensor | None, experts: int, out: Tensor) -> Tensor:
    """The plan that `matmul.py` describes. The rows of `out` with no valid expert become zero."""
    pairs, n = out.shape
    plan = x.new_empty(2 * (experts + 1 + pairs), dtype=torch.int64)
    routes = (plan, False) if choices is None else (choices, True)
    launch(".matmul:group", 1, plan, *routes, pairs, experts, pairs // len(x), x.stride(0), out, n)
    return plan
