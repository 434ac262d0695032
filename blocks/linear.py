"""Weight matrices: dense, stacked by expert, or looked up by row; in floating point or quantised."""

from collections.abc import Callable
from itertools import product
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import ops
from .memory import empty_weight
from .torch_internals import has_forward_hooks
from .weight_formats import WeightFormat

_PIECE = 2**20  # weights converted at a time, which bounds the temporary memory
_CACHED_PIECE = 2**17  # when quantising on a CPU, where larger temporaries would be paged in anew each time


class Linear(nn.Module):
    """`x @ weight.T + bias`. With `experts`, a stack of such layers, of which each token picks its own.

    A quantised `weight` comes with a `scale`, as its `format` says. A `precise` layer is never quantised. Its input
    is also never rounded to bfloat16, which the other layers of a bfloat16 model may do for speed. `std` overrides
    the model's standard deviation for the initial weights.
    """

    scale: Tensor | None

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = False,
        *,
        experts: int | None = None,
        precise: bool = False,
        std: float | None = None,
    ) -> None:
        super().__init__()
        rows = (outputs,) if experts is None else (experts, outputs)
        self.weight = nn.Parameter(torch.empty(*rows, inputs))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None
        self.register_buffer("scale", None)
        self.precise, self.std = precise, std
        self.format: WeightFormat | None = None
        self.quantized_from: torch.dtype | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs] or [experts, outputs, inputs], however the weights are stored."""
        *rows, stored = self.weight.shape
        return (*rows, stored if self.format is None else stored * self.format.layout.per_byte)

    def forward(self, x: Tensor, choices: Tensor | None = None) -> Tensor:
        """[..., inputs] to [..., outputs]; with `choices` [..., k], [..., 1 or k, inputs] to [..., k, outputs].

        A negative choice is skipped, and what it yields is finite but meaningless.
        """
        return self.fused(x, choices, ops.NO_EPILOGUE)

    def fused(self, x: Tensor, choices: Tensor | None, epilogue: ops.Epilogue) -> Tensor:
        """The plain layer and an epilogue in one op. Blocks call `with_epilogue`, which knows when this is safe."""
        may_round = not self.precise and torch.bfloat16 in (self.weight.dtype, self.quantized_from)
        return ops.project(x, self.weight, self.scale, self.bias, choices, epilogue, may_round)

    def use_format(self, format: WeightFormat) -> None:
        """Swap the weights for quantised ones, which `assign` must then fill."""
        shape, device, layout = self.shape, self.weight.device, format.layout
        self.quantized_from, self.format = self.quantized_from or self.weight.dtype, format
        weight = empty_weight(layout.weight_shape(shape), format.weight_dtype, device)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.scale = empty_weight(layout.scale_shape(shape), format.scale_dtype, device)

    def dequantize(self) -> None:
        """Swap quantised weights for the floating-point values that they stand for."""
        if self.format is not None:
            self.weight = nn.Parameter(self.values())
            self.scale = self.format = self.quantized_from = None

    @torch.no_grad()
    def assign(self, values: Tensor, rows: Any = ...) -> None:
        """Set `weight[rows]` from floating-point values. `rows` is a basic index of all axes but the last."""
        weight = self.weight[rows]
        if self.format is None or self.scale is None:
            weight.copy_(values)
            return
        scale, step = self.scale[rows], max(1, (_CACHED_PIECE if weight.is_cpu else _PIECE) // values.shape[-1])
        for matrix in product(*map(range, weight.shape[:-2])):
            for start in range(0, weight.shape[-2], step):
                index: tuple[int | slice, ...] = (*matrix, slice(start, start + step))
                piece = values[index].to(weight.device, torch.float32)
                scale[index] = self.format.scales(piece, self.row_absmax)
                weight[index] = self.format.quantize(piece, scale[index])

    def row_absmax(self, own: Tensor) -> Tensor:
        """Each row's largest magnitude, from the largest in this layer. A layer that is sharded overrides it."""
        return own

    def values(self, rows: Any = ...) -> Tensor:
        """`weight[rows]` in floating point."""
        weight = self.weight.detach()[rows]
        return weight if self.format is None or self.scale is None else self.format.dequantize(weight, self.scale[rows])

    def draw(self, std: float) -> None:
        """Initialise the weights. They are drawn in float32, so that a seed gives the same model in every dtype."""
        *stack, outputs, inputs = self.shape
        step = max(1, _PIECE // inputs)
        for expert in [(e,) for e in range(stack[0])] if stack else [()]:
            for start in range(0, outputs, step):
                piece = torch.empty(min(step, outputs - start), inputs, device=self.weight.device, dtype=torch.float32)
                self.assign(piece.normal_(std=self.std or std), (*expert, slice(start, start + step)))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.quantized_from is not None:  # cast it as the unquantised weight would have been cast
            self.quantized_from = fn(self.weight.new_empty(0, dtype=self.quantized_from)).dtype
        scale = self.scale
        super()._apply(fn, recurse)
        if scale is not None and self.scale is not None and self.scale.dtype != scale.dtype:
            self.scale = scale.to(self.scale.device)  # its dtype is part of the format
        return self

    def extra_repr(self) -> str:
        stored = self.weight.dtype if self.format is None else self.format.name
        return f"{self.shape}, {stored}, bias={self.bias is not None}"


_OWN_FORWARD = Linear.forward  # to notice when someone replaces it on the class


def with_epilogue(layer: nn.Module, x: Tensor, choices: Tensor | None, epilogue: ops.Epilogue) -> Tensor:
    """`epilogue.apply(layer(x, choices))`, fused unless something may want the layer's own output.

    That could be autograd, a hook, an adapter around the layer, or the all-reduce of a sharded one.
    """
    is_plain = Linear.forward is _OWN_FORWARD and not torch.is_grad_enabled()
    if type(layer) is Linear and is_plain and not has_forward_hooks(layer):
        return layer.fused(x, choices, epilogue)
    return epilogue.apply(layer(x, choices))


class Float32Linear(Linear):
    """A linear layer whose weights follow the model to other devices and to float64, but not to 16 bits."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def at_least_float32(tensor: Tensor) -> Tensor:
            cast = fn(tensor)
            return tensor.to(cast.device, torch.float32) if cast.itemsize < 4 else cast

        return super()._apply(at_least_float32, recurse)


class Embedding(Linear):
    """A table of [entries, width]. Called as a linear layer, it scores every entry: a tied head."""

    def __init__(self, entries: int, width: int, precise: bool = False) -> None:
        super().__init__(width, entries, precise=precise)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        rows = F.embedding(ids, self.weight)
        if self.format is not None and self.scale is not None:
            rows = self.format.dequantize(rows, self.scale[ids])
        return rows.to(dtype)
