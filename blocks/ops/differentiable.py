"""Joining a forward and a backward kernel into one differentiable op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .dispatch import reference_ops


def differentiable(
    forward: Callable[..., tuple[Tensor, ...]], backward: Callable[..., tuple[Any, ...]], plain: Callable[..., Tensor]
) -> Callable[..., tuple[Tensor, ...]]:
    """`forward(*inputs)` gives the result, then any by-products, which have no gradients.

    `backward(needed, d_result, *inputs, *by_products)` gives the gradients of the first inputs. Those of a higher order
    come from `plain(*inputs)`, with every op's reference.
    """

    class Kernels(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
            result, *by_products = forward(*inputs)
            ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
            ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in inputs], *by_products)
            ctx.needed = [isinstance(value, Tensor) and value.requires_grad for value in inputs]
            ctx.mark_non_differentiable(*by_products)
            if not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)
            return result, *by_products

        @staticmethod
        def backward(ctx: Any, d_result: Tensor | None, *_: Any) -> tuple[Any, ...]:
            saved, count = ctx.saved_tensors, len(ctx.needed)
            inputs = [ctx.constants[i] if saved[i] is None else saved[i] for i in range(count)]
            if d_result is None:
                return (None,) * count
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                return _recorded(plain, inputs, ctx.needed, d_result)
            gradients = backward(ctx.needed, d_result.contiguous(), *inputs, *saved[count:])
            return *gradients, *[None] * (count - len(gradients))

    return Kernels.apply


def _recorded(plain: Callable[..., Tensor], inputs: list[Any], needed: list[bool], d_result: Tensor) -> tuple[Any, ...]:
    # Views, since one input may be computed from another, and each wants only the gradient of its own use.
    inputs = [value.view_as(value) if wanted else value for value, wanted in zip(inputs, needed, strict=True)]
    with reference_ops():
        result = plain(*inputs)
    variables = [value for value, wanted in zip(inputs, needed, strict=True) if wanted]
    gradients = iter(torch.autograd.grad(result, variables, d_result.view_as(result), create_graph=True))
    return tuple(next(gradients) if wanted else None for wanted in needed)
