"""Launching the training kernels, on float32 rows. The products and the scan are torch ops, opaque to a compiler.

The small kernels of `glue.py` are launched directly, and only in eager mode: a compiler fuses their references itself.
"""

import math

from torch import Tensor

from ... import scan_ops
from ...memory import with_huge_pages
from ..matmul_op import plan_pairs
from ..ops import GRAIN, as_rows, kernel_op, launch_scan, with_strides
from ..runtime import float_bits, launch, parts_for
from ..target import SCAN_CHUNK


@kernel_op(
    "(Tensor d_out, Tensor weight, Tensor? choices) -> Tensor",
    lambda d_out, weight, _: d_out.new_empty(d_out.shape[0], weight.shape[-1]),
)
def input_gradient(out: Tensor, d_out: Tensor, weight: Tensor, choices: Tensor | None) -> None:
    """Of `matmul`, for each pair."""
    (n, k), experts = weight.shape[-2:], 1 if choices is None else len(weight)
    plan, parts = plan_pairs(d_out, choices, experts, out), parts_for(d_out.numel() * k, 4 * GRAIN)
    launch(".training.matmul:input_gradient", parts, plan, experts, d_out, weight, n, k, out)


@kernel_op(
    "(Tensor d_out, Tensor x, Tensor? choices, int experts) -> Tensor",
    lambda d_out, x, _, experts: x.new_empty(experts, d_out.shape[1], x.shape[1]),
)
def weight_gradient(out: Tensor, d_out: Tensor, x: Tensor, choices: Tensor | None, experts: int) -> None:
    """Of `matmul`."""
    plan, parts = plan_pairs(x, choices, experts, d_out[:, :0]), parts_for(d_out.numel() * x.shape[1], 4 * GRAIN)
    launch(".training.matmul:weight_gradient", parts, plan, experts, d_out, x, *out.shape[1:], out)


def _scan_results(u: Tensor, *others: Tensor) -> list[Tensor]:
    state, chunks = others[7], (u.shape[1] + SCAN_CHUNK - 1) // SCAN_CHUNK
    return [u.new_empty(u.shape), state.new_empty(state.shape), state.new_empty(chunks, *state.shape)]


@kernel_op(scan_ops.TRAINING_SCAN, _scan_results)
def training_scan(out: list[Tensor], *arguments: Tensor) -> None:
    (y, last, starts), (state, counts) = out, arguments[8:]
    given = *map(as_rows, arguments[:5]), *(weight.contiguous() for weight in arguments[5:8])
    launch_scan(y.flatten(0, 1), starts, len(starts), *given, last.copy_(state), counts.contiguous())


@kernel_op(scan_ops.BACKWARD, scan_ops.empty_gradients)
def scan_backward(out: list[Tensor], *arguments: Tensor) -> None:
    a_log, *given = (tensor.contiguous() for tensor in arguments[5:])
    (rows, length, channels), states, a = out[0].shape, len(a_log), -a_log.exp()
    parts = parts_for(8 * out[0].numel() * states, GRAIN)
    slices = parts // math.gcd(rows, parts)
    d_bc, sums = a.new_empty(slices, rows, length, 2, states), a.new_zeros(rows, 2 * states + 2, channels)
    inputs, results = with_strides(*map(as_rows, arguments[:5])), (out[0], out[1], out[4], d_bc, sums)
    launch(".training.scan:backward", parts, *inputs, a, *given, *results, rows, length, states, channels, slices)
    scan_ops.add_shares(out, d_bc.sum(0), sums[:, : states + 2].sum(0))


def _parts(x: Tensor) -> int:
    return parts_for(x.numel(), GRAIN)


def norm_backward(d_out: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    d_x, sums = x.new_empty(x.shape), x.new_zeros(_parts(x), len(weight))
    given = *with_strides(x), weight, float_bits(eps), d_out
    launch(".training.glue:norm_backward", len(sums), *given, d_x, sums, *x.shape)
    return d_x, sums.sum(0)


def swiglu(x: Tensor) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // 2)
    launch(".training.glue:swiglu", _parts(x), x, out, *out.shape)
    return out


def swiglu_backward(x: Tensor, d_out: Tensor) -> Tensor:
    d_x = x.new_empty(x.shape)
    launch(".training.glue:swiglu_backward", _parts(x), x, d_out, d_x, *d_out.shape)
    return d_x


def softmax_scales(logits: Tensor, targets: Tensor) -> Tensor:
    out = logits.new_empty(len(logits), 2)
    launch(".training.glue:softmax_scales", _parts(logits), logits, targets, out, *logits.shape)
    return out


def cross_entropy_backward(d_loss: Tensor, logits: Tensor, targets: Tensor, scales: Tensor) -> Tensor:
    d_x = with_huge_pages(logits.new_empty(logits.shape))
    launch(".training.glue:cross_entropy_backward", _parts(logits), logits, targets, scales, d_loss, d_x, *logits.shape)
    return d_x
