"""Rotating each head by its token's position."""

import torch
from torch import Tensor

from ..cpu import row_wise_ops as cpu
from ..opaque import as_rows
from .differentiable import differentiable
from .dispatch import decodes_batch_on_cpu, fuses_on_cpu


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """x is [..., heads, d], and cos and sin are [..., 1, pairs].

    Value i of a head pairs with value `pairs + i`. If `interleaved`, value 2i pairs with value 2i + 1.
    """
    pairs = cos.shape[-1]
    fits = x.ndim > 2 and cos.shape == sin.shape == (*x.shape[:-2], 1, pairs) and 2 * pairs <= x.shape[-1]
    trains = fuses_on_cpu(x, cos, sin) and not (cos.requires_grad or sin.requires_grad)
    if fits and not interleaved and (trains or decodes_batch_on_cpu(x, cos, sin)):
        operands = as_rows(x, inner=2), *(t.contiguous().view(-1, 1, pairs) for t in (cos, sin))
        return (_kernels if trains else _forward)(*operands)[0].view(x.shape)
    if interleaved:
        first, second = x[..., : 2 * pairs].unflatten(-1, (pairs, 2)).unbind(-1)
    else:
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    pieces = [(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)]
    if interleaved:
        pieces = [torch.stack(pieces, -1).flatten(-2)]
    if 2 * pairs < x.shape[-1]:
        pieces.append(x[..., 2 * pairs :])
    return torch.cat(pieces, -1)


def _forward(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor]:
    return (cpu.rotate(x, cos, sin, 1),)


def _backward(needed: list[bool], d_y: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor]:
    return (cpu.rotate(d_y, cos.contiguous(), sin.contiguous(), -1),)


_kernels = differentiable(_forward, _backward, rotate, unsaved=[0])
