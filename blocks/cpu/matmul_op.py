"""The torch op for products with weights, which chooses among the kernels when it runs."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from .ops import GRAIN, kernel_op
from .runtime import CLAIMS, Argument, launch, parts_for
from .target import (
    BF16_DOT,
    FUSED_ACTIVATIONS,
    GEMV_PAIRS,
    GEMV_PREFETCH,
    INT4_GROUP,
    INT8_GROUP,
    LANES,
    PANEL,
    PANEL_BLOCK_ROWS,
)

_PANELS_FROM = 2 * PANEL  # pairs for each expert; with fewer, copying the weights for the panels does not pay
_EACH_ROUNDS_UP_TO = 2  # tokens; each thread rounds so few for itself sooner than it would get them from another
_KEPT_PLANS_UP_TO = 64  # tokens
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
    is_int4 = weight.dtype == torch.uint8

    def optional(tensor: Tensor | None) -> tuple[Tensor, bool]:
        return (out, False) if tensor is None else (tensor, True)  # an unused pointer still needs its type

    epilogue: list[Argument] = [out, out.shape[1], 2 if gated else 1, *optional(None if is_int4 else scale)]
    epilogue += [*optional(bias), FUSED_ACTIVATIONS.index(activation), *optional(residual)]
    if scale is not None and x.shape[1] % 32 == 0:
        _multiply_integers(out, x, weight, scale, choices, epilogue)
    else:
        _multiply_floats(out, x, weight, choices, BF16_DOT and may_round, epilogue)


def _multiply_integers(
    out: Tensor, x: Tensor, weight: Tensor, scale: Tensor, choices: Tensor | None, epilogue: list[Argument]
) -> None:
    (tokens, k), (pairs, outputs), experts = x.shape, out.shape, 1 if choices is None else len(weight)
    group = INT4_GROUP if weight.dtype == torch.uint8 else INT8_GROUP
    groups, chunks = k // group, -(-k // (group * LANES))
    has_few_pairs = tokens <= GEMV_PAIRS or 2 * pairs <= experts * GEMV_PAIRS
    use_gemv = has_few_pairs and min(groups, outputs) >= LANES
    line = (chunks + 1) * LANES if use_gemv else 0
    parts = parts_for(pairs * weight.shape[-2] * k, GRAIN)
    each_rounds = use_gemv and tokens <= _EACH_ROUNDS_UP_TO
    words = (group // 4 + 2) * (line or chunks * LANES)
    rounded = x.new_empty(parts * tokens if each_rounds else tokens, words, dtype=torch.int32)
    if not each_rounds:
        launch(".integers:quantize", _row_parts(x), x, x.stride(0), tokens, groups, weight, rounded, line)
    plan = plan_pairs(rounded[:tokens], choices, experts, out)
    if use_gemv:
        inputs = rounded, line, x, x.stride(0), tokens if each_rounds else 0
        launch(".integer_gemv:gemv", parts, plan, experts, *inputs, weight, scale, k, *epilogue)
    else:
        launch(".batched:multiply", parts, CLAIMS, plan, experts, rounded, weight, scale, k, *epilogue)


def _multiply_floats(
    out: Tensor, x: Tensor, weight: Tensor, choices: Tensor | None, has_bf16: bool, epilogue: list[Argument]
) -> None:
    (tokens, k), (pairs, outputs), experts = x.shape, out.shape, 1 if choices is None else len(weight)
    parts = parts_for(pairs * weight.shape[-2] * k, GRAIN)
    suits_batched = k % 8 == 0 and (weight.dtype == torch.bfloat16 if has_bf16 else weight.is_floating_point())
    use_gemv = pairs <= experts * (4 if suits_batched and not has_bf16 else 8)
    use_panels = not use_gemv and (pairs >= experts * _PANELS_FROM or not suits_batched)
    use_bf16 = has_bf16 and (tokens >= _ROUNDS_FROM or use_panels)
    values_per_word, word_dtype = (2, torch.int32) if use_bf16 else (1, torch.float32)
    words = -(-k // (LANES * values_per_word)) * LANES  # in a row of x, padded to whole vectors
    if use_bf16 and not use_panels:
        rounded = x.new_empty(tokens, words, dtype=word_dtype)
        launch(".matmul:to_bfloat16", _row_parts(x), x, x.stride(0), tokens, k, rounded, words)
        x = rounded.view(torch.bfloat16)
    plan = plan_pairs(x, choices, experts, out)
    if use_gemv:
        sums = out if weight.shape[-2] == outputs else out.new_empty(pairs, weight.shape[-2])
        launch(".matmul:gemv", parts, plan, experts, x, weight, k, GEMV_PREFETCH // weight.itemsize, sums, *epilogue)
    elif use_panels:
        most_panels = pairs // PANEL + experts
        panels = x.new_empty(most_panels * words * PANEL, dtype=word_dtype)
        partial = out.new_empty(parts, most_panels, PANEL_BLOCK_ROWS, PANEL)
        launch(".matmul:pack", parts_for(pairs * k, GRAIN), plan, experts, x, k, panels, words)
        launch(".matmul:multiply", parts, CLAIMS, plan, experts, panels, words, weight, k, partial, *epilogue)
    else:
        launch(".batched:multiply", parts, CLAIMS, plan, experts, x, weight, out, k, *epilogue)


def _row_parts(x: Tensor) -> int:
    """The threads that round x."""
    return min(len(x), parts_for(8 * x.numel(), GRAIN))


def plan_pairs(x: Tensor, choices: Tensor | None, experts: int, out: Tensor) -> Tensor:
    """The plan that `matmul.py` describes. The rows of `out` with no valid expert become zero."""
    pairs, n = out.shape
    if choices is None and pairs <= _KEPT_PLANS_UP_TO:
        return _dense_plan(pairs, x.stride(0))
    plan = x.new_empty(2 * (experts + 1 + pairs), dtype=torch.int64)
    routes = (plan, False) if choices is None else (choices, True)
    launch(".matmul:group", 1, plan, *routes, pairs, experts, pairs // len(x), x.stride(0), out, n)
    return plan


@cache
def _dense_plan(tokens: int, x_stride: int) -> Tensor:
    """Made once, which spares each step a launch on one thread. Recordings rely on its being kept."""
    order = np.arange(tokens, dtype=np.int64)
    return torch.from_numpy(np.concatenate([[0, tokens, 0, -(-tokens // PANEL)], order, order * x_stride]))
