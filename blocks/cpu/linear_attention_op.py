"""The torch ops that launch the linear-attention kernels. They stand apart so that importing them loads no Numba."""

import math
from typing import Any

import torch
from torch import Tensor

from ..opaque import as_rows
from .ops import kernel_op, with_strides
from .runtime import launch, parts_for
from .target import LANES

CHUNK = 16  # tokens; the work among them grows with its square, and that of storing the state with its inverse
SPAN = 4 * CHUNK  # tokens; training keeps a checkpoint of the state before each span, and computes the others again
KEPT_COLUMNS = 8  # with a decay for each channel, those of the state that the backward pass keeps for a whole span
SPAN_ROWS = (6 + KEPT_COLUMNS) * SPAN  # of its workspace: those columns, and q, k, the decays and their gradients

_GRAIN = 2**14  # entries of the state, times tokens; less than this is not worth a second thread
_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor rate"


def token_rows(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor) -> list[Tensor]:
    """The inputs as the kernels read them, with the tokens of all rows along the first axis."""
    return [as_rows(tensor, inner=tensor.ndim - 2) for tensor in (q, k, v, log_decay, rate)]


@kernel_op(
    f"({_INPUTS}, Tensor(a!) state, Tensor counts, bool delta) -> Tensor", lambda q, k, v, *_: v.new_empty(v.shape)
)
def linear_attention(out: Tensor, *arguments: Any) -> None:
    """For inference. It takes `token_rows`, and advances `state` in place."""
    *inputs, state, counts, delta = arguments
    _launch_forward(inputs, state, counts, delta, out, checkpoints=None)


def _forward_results(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor, *_: Any
) -> list[Tensor]:
    spans = (v.shape[1] + SPAN - 1) // SPAN
    return [v.new_empty(v.shape), state.new_empty(state.shape), state.new_empty(spans, *state.shape)]


@kernel_op(f"({_INPUTS}, Tensor state, Tensor counts, bool delta) -> Tensor[]", _forward_results)
def training_linear_attention(out: list[Tensor], *arguments: Any) -> None:
    """Gives y, the last state and the checkpoints. It leaves `state` as it is."""
    *inputs, state, counts, delta = arguments
    y, last, checkpoints = out
    _launch_forward(token_rows(*inputs), last.copy_(state), counts.contiguous(), delta, y, checkpoints)


def _launch_forward(
    inputs: list[Tensor], state: Tensor, counts: Tensor, delta: bool, y: Tensor, checkpoints: Tensor | None
) -> None:
    (tokens, groups, _), (rows, heads, depth, width) = inputs[0].shape, state.shape
    parts = min(rows * heads, parts_for(y.numel() * depth, _GRAIN))
    sizes = rows, tokens // rows, groups, heads, depth, width
    kernel = ".channel_decay:attend" if inputs[3].ndim == 3 else ".linear_attention:attend"
    saved = (y, 0) if checkpoints is None else (checkpoints, len(checkpoints))  # without spans, the pointer is unused
    launch(kernel, parts, *with_strides(*inputs), state, counts, delta, y, *saved, *sizes)


def _gradients(*arguments: Any) -> list[Tensor]:
    *inputs, _, checkpoints, _, _ = arguments
    return [*(tensor.new_empty(tensor.shape) for tensor in inputs), checkpoints.new_empty(checkpoints.shape[1:])]


@kernel_op(f"({_INPUTS}, Tensor counts, Tensor checkpoints, Tensor d_out, bool delta) -> Tensor[]", _gradients)
def linear_attention_backward(out: list[Tensor], *arguments: Any) -> None:
    """Gives the gradients of the five inputs and of the first state."""
    *inputs, counts, checkpoints, d_out, delta = arguments
    d_q, d_k, *others = out
    (rows, length, groups, depth), (heads, width) = d_q.shape, d_out.shape[2:]
    parts = min(rows * heads, parts_for(d_out.numel() * depth, _GRAIN))
    if inputs[3].ndim == 4:  # a decay for each channel
        kernel, slices = ".training.channel_decay:backward", heads // groups
        workspace = d_q.new_zeros(parts, SPAN_ROWS + 2 * width, -(-depth // LANES) * LANES)
    else:
        # If the groups cannot be dealt evenly to the threads, several threads share the heads of each group.
        slices = min(heads // groups, parts // math.gcd(rows * groups, parts))
        kernel, workspace = ".training.linear_attention:backward", d_q.new_empty(parts, SPAN // CHUNK, depth, width)
    partial_q, partial_k = (d_q, d_k) if slices == 1 else d_q.new_empty(2, slices, *d_q.shape)
    launch(
        kernel,
        parts,
        *with_strides(*token_rows(*inputs)),
        *(counts.contiguous(), checkpoints.contiguous(), d_out.contiguous(), delta),
        *(partial_q, partial_k, *others, workspace),
        *(rows, length, groups, heads, depth, width, slices),
    )
    if slices > 1:
        torch.sum(partial_q, 0, out=d_q)
        torch.sum(partial_k, 0, out=d_k)
