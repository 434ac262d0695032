"""Launching the kernels that train attention. The tokens of all rows lie along the first axis of the queries."""

from typing import Any

import torch
from torch import Tensor

from ..attention_op import INPUTS, kernel_arguments
from ..ops import kernel_op
from ..runtime import CLAIMS, launch
from ..target import LANES, PANEL, ROWS


@kernel_op(f"({INPUTS}) -> Tensor[]", lambda q, *_: [q.new_empty(q.shape), q.new_empty(*q.shape[:2], 2)])
def training_attention(results: list[Tensor], *arguments: Any) -> None:
    """The attended values, and each query's row max and sum."""
    inputs, sizes = kernel_arguments(*arguments)
    launch(".attention:many_queries", torch.get_num_threads(), CLAIMS, *inputs, *results, True, *sizes)


@kernel_op(
    f"(Tensor d_out, {INPUTS}, Tensor stats, Tensor out) -> Tensor[]",
    lambda d_out, q, keys, values, *_: [d_out.new_empty(tensor.shape) for tensor in (q, keys, values)],
)
def attention_backward(results: list[Tensor], d_out: Tensor, *arguments: Any) -> None:
    """The float32 gradients of q, the keys and the values."""
    *operands, stats, out = arguments
    inputs, sizes = kernel_arguments(*operands)
    rows, length, groups, repeat, entries, size = sizes
    (d_q, d_keys, d_values), heads, panels = results, rows * groups, -(-length * repeat // PANEL)
    parts = min(torch.get_num_threads(), heads * panels)
    partial = out.new_empty(heads + parts - 1, 2, entries + ROWS, -(-size // LANES) * LANES)
    launch(".training.attention:backward", parts, *inputs, out, stats, d_out, d_q, partial, *sizes)
    launch(".training.attention:sum_partials", parts, partial, d_keys, d_values, heads, panels, entries, size)
