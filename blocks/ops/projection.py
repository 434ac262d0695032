"""A linear layer's whole work: the product with weights of any format, and its epilogue."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu import matmul_op as cpu
from ..cpu.deferral import deferrable, is_deferred
from ..cpu.target import FUSED_ACTIVATIONS
from ..gpu import matmul_ops as gpu
from ..opaque import as_rows
from ..weight_formats import INT4
from .dispatch import autocast_input, fits_cpu_kernels, fits_gpu_kernels
from .gate import gated
from .matmul import expert_linear, kernel_inputs, linear, prefers_triton

_PIECE = 2**20  # weights; this many stay in the cache as float32

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "tanh": torch.tanh,
}


class Epilogue(NamedTuple):
    """What follows a product and its bias, in this order. The kernels do it before the sums leave the cache."""

    activation: str | None = None
    gated: bool = False  # the activation of the first half of the outputs multiplies the second half
    residual: Tensor | None = None

    def apply(self, y: Tensor) -> Tensor:
        if self.activation is not None:
            activation = ACTIVATIONS[self.activation]
            y = gated(y, activation) if self.gated else activation(y)
        return y if self.residual is None else self.residual + y


NO_EPILOGUE = Epilogue()


@deferrable(seconds=8, most_values=math.inf)
def project(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    choices: Tensor | None = None,
    epilogue: Epilogue = NO_EPILOGUE,
    may_round: bool = False,
) -> Tensor:
    """`linear`, or with `choices`, `expert_linear`; then the bias and the epilogue.

    Weights with a `scale` are int8, or int4 in unsigned bytes. The CPU kernels round x to 8 bits for them.
    """
    others = [tensor for tensor in (scale, bias, epilogue.residual) if tensor is not None]
    rows = kernel_inputs(x, weight, choices) if _shapes_agree(weight, scale, bias) else None
    if rows is not None and is_deferred():
        return epilogue.apply(_in_pieces(x, weight, scale, bias, choices))
    on_gpu = rows is not None and _suits_gpu(x, weight, choices, others)
    if rows is None or not (on_gpu or fits_cpu_kernels(x, weight, *others)):
        return epilogue.apply(_portable(x, weight, scale, bias, choices, may_round))

    shape = x.shape[:-1] if choices is None else choices.shape
    fused = epilogue if _can_fuse(epilogue, (*shape, weight.shape[-2]), x.dtype) else NO_EPILOGUE
    if on_gpu:
        y = gpu.matmul(rows, weight, choices, scale, bias, *fused)
        return y if fused is epilogue else epilogue.apply(y)
    routes = None if choices is None else choices.long().flatten().contiguous()
    scale, bias, residual = (
        None if tensor is None else tensor.contiguous() for tensor in (scale, bias, fused.residual)
    )
    y = cpu.matmul(
        as_rows(rows), weight.contiguous(), routes, may_round, scale, bias, fused.activation, fused.gated, residual
    )
    y = y.view(*shape, y.shape[-1])
    return y if fused is epilogue else epilogue.apply(y)


def _shapes_agree(weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> bool:
    """The kernels trust these shapes. Any others go to torch, which broadcasts them or raises."""
    outputs = weight.shape[:-1]
    if bias is not None and bias.shape != outputs:
        return False
    if weight.dtype != INT4.weight_dtype:
        return scale is None or scale.shape == outputs
    return scale is not None and (*scale.shape[:-1], scale.shape[-1] * INT4.GROUP // 2) == weight.shape


def _suits_gpu(x: Tensor, weight: Tensor, choices: Tensor | None, others: list[Tensor]) -> bool:
    if not fits_gpu_kernels(x, weight, *others) or autocast_input(x).dtype != x.dtype:
        return False
    # A compiler fuses a single output's sum into a neighbouring kernel; see `linear`.
    return choices is not None or (len(weight) > 1 and prefers_triton(x, weight)) or weight.dtype == INT4.weight_dtype


def _can_fuse(epilogue: Epilogue, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether the kernels have this epilogue, for a product of this shape."""
    if epilogue.activation not in FUSED_ACTIVATIONS:
        return False
    if epilogue.gated:
        return epilogue.activation is not None and shape[-1] % 2 == 0 and epilogue.residual is None
    return epilogue.residual is None or (epilogue.residual.shape == shape and epilogue.residual.dtype == dtype)


def _portable(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, choices: Tensor | None, may_round: bool
) -> Tensor:
    dtype = x.dtype
    if scale is not None and weight.dtype == INT4.weight_dtype:
        weight, scale = INT4.dequantize(weight, scale).to(dtype), None
    elif scale is not None and dtype == torch.float16:
        x = x.bfloat16()  # before they are scaled, the sums would overflow
    y = linear(x, weight, may_round) if choices is None else expert_linear(x, weight, choices, may_round)
    rows = ... if choices is None else choices.clamp(min=0)
    if scale is not None:
        y = (y * scale[rows]).to(dtype)
    return y if bias is None else y + bias[rows].to(y.dtype)


def _in_pieces(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, choices: Tensor | None) -> Tensor:
    """`_portable` for inference on a CPU, where widening a whole matrix would take far longer than its product."""
    if choices is not None:
        inputs, y = x.expand(*choices.shape, -1), x.new_zeros(*choices.shape, weight.shape[1])
        for expert in choices[choices >= 0].unique().tolist():
            own_scale, own_bias = (None if tensor is None else tensor[expert] for tensor in (scale, bias))
            y[choices == expert] = _in_pieces(inputs[choices == expert], weight[expert], own_scale, own_bias, None)
        return y
    if weight.dtype == x.dtype:
        y = F.linear(x, weight)
    else:
        y = torch.cat([F.linear(x, piece) for piece in _widened(weight, scale, x.shape[-1])], dim=-1)
    if scale is not None and weight.dtype != INT4.weight_dtype:
        y = y * scale
    return y if bias is None else y + bias


def _widened(weight: Tensor, scale: Tensor | None, inputs: int) -> Iterator[Tensor]:
    """Runs of rows in float32, with the scales of int4 applied. Each overwrites the one before."""
    rows = max(1, _PIECE // inputs)
    memory = _thread_memory(threading.get_ident(), max(_PIECE, inputs))
    for start in range(0, len(weight), rows):
        piece = weight[start : start + rows]
        out = memory[: len(piece) * inputs].view(-1, inputs)
        if scale is not None and weight.dtype == INT4.weight_dtype:
            yield INT4.dequantize_into(out, piece, scale[start : start + rows])
        else:
            yield out.copy_(piece)


@lru_cache(maxsize=8)
def _thread_memory(thread: int, size: int) -> Tensor:
    """Kept between products, since the page faults of new memory would take several times as long as they do."""
    return torch.empty(size, dtype=torch.float32, device="cpu")
