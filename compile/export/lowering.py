"""Decompositions that leave a program with only ops that Torch-TensorRT converts, in forms that it converts rightly."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from blockloom.blocks.ops import upcast

from .tracing import Decompositions, aten

Indices = Sequence[Tensor | None]


@cache
def for_tensorrt() -> Decompositions:
    """Core ATen, with products left whole, and the rewrites below."""
    table = dict(torch.export.default_decompositions().materialize())
    del table[aten.linear.default], table[aten.matmul.default]
    return table | {
        aten.index.Tensor: _index,
        aten.index_put.default: _index_put,
        aten.cumsum.default: _cumsum,
        aten.copy.default: _copy,
        aten.cat.default: _cat,
        aten.slice_scatter.default: _slice_scatter,
        aten.select_scatter.default: _select_scatter,
        aten.full_like.default: _full_like,
        aten.where.self: _where,
        aten.scaled_dot_product_attention.default: _attention,
    }


def _flat_positions(x: Tensor, indices: Indices) -> tuple[Tensor, int] | None:
    """For `x[indices]`: the rows picked once the axes up to the last index are merged, and how many axes."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        return None
    merged = max(given) + 1
    whole = [axis for axis in range(merged) if axis not in given]
    positions = torch.zeros((), dtype=torch.int64, device=x.device)
    for axis, size in enumerate(x.shape[:merged]):
        if axis in given:
            index = torch.where(given[axis] < 0, given[axis] + size, given[axis])
            index = index.reshape(*index.shape, *[1] * len(whole))
        else:
            index = torch.arange(size, device=x.device).view(-1, *[1] * sum(other > axis for other in whole))
        positions = positions * size + index
    if whole and max(whole) < min(given):  # adjacent indices keep their place, and others move to the front
        positions = positions.movedim(tuple(range(-len(whole), 0)), tuple(range(len(whole))))
    return positions, merged


def _index(x: Tensor, indices: Indices) -> Any:
    """The converter of `index` treats its output's shape as unknown until it runs."""
    if (flat := _flat_positions(x, indices)) is None:
        return NotImplemented
    positions, merged = flat
    return x.flatten(0, merged - 1).index_select(0, positions.flatten()).view(*positions.shape, *x.shape[merged:])


def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    """The converter of `index_put` fails where indices of several axes leave other axes whole, as a cache's do."""
    if accumulate or (flat := _flat_positions(x, indices)) is None:
        return NotImplemented
    positions, merged = flat
    values = values.expand(*positions.shape, *x.shape[merged:]).reshape(positions.numel(), -1)
    rows = x.reshape(-1, values.shape[1])
    return rows.scatter(0, positions.reshape(-1, 1).expand_as(values), values).view(x.shape)


def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """In log(T) rounds. The converter builds a loop over the tokens, and gives float32 for integers."""
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    reach, length = 1, x.shape[dim]
    while reach < length:
        later = x.narrow(dim, reach, length - reach) + x.narrow(dim, 0, length - reach)
        x, reach = torch.cat([x.narrow(dim, 0, reach), later], dim), 2 * reach
    return x.clone()


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The converter casts, but does not broadcast."""
    return source.to(x.dtype).expand(x.shape).clone(memory_format=torch.contiguous_format)


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Any:
    """Leave out the empty tensors."""
    filled = [part for part in parts if part.numel()]
    return torch.cat(filled, dim) if 0 < len(filled) < len(parts) else NotImplemented


def _slice_scatter(
    x: Tensor, values: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return x.scatter(dim, _along(x, dim, slice(start, end, step)).expand_as(values), values)


def _select_scatter(x: Tensor, values: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return _slice_scatter(x, values.unsqueeze(dim), dim, index, index + 1)


def _along(x: Tensor, dim: int, part: slice) -> Tensor:
    return torch.arange(*part.indices(x.shape[dim]), device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


def _full_like(x: Tensor, value: float, *, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype, device=x.device)


def _where(condition: Tensor, x: Tensor, y: Tensor) -> Any:
    """The converter keeps only float32 and float16. It casts all else to int32, even bfloat16, and never casts back."""
    dtype = torch.result_type(x, y)
    if dtype == torch.bool:
        return (condition & x) | (~condition & y)
    kept = dtype if dtype == torch.float16 else torch.float32 if dtype.is_floating_point else torch.int32
    if x.dtype == y.dtype == kept or dtype == torch.float64:
        return NotImplemented
    return torch.where(condition, x.to(kept), y.to(kept)).to(dtype)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Two products and a softmax. A group's queries share one product, so the cache is never repeated for them."""
    if attn_mask is None or dropout_p or is_causal:
        return NotImplemented
    grouped = (q * (q.shape[-1] ** -0.5 if scale is None else scale)).reshape(*k.shape[:-2], -1, q.shape[-1])
    scores = upcast(grouped @ k.mT).view(*q.shape[:-1], -1)
    scores = torch.where(attn_mask, scores, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    weights = scores.softmax(-1).to(v.dtype).view(*grouped.shape[:-1], -1)
    return (weights @ v).view(*q.shape[:-1], -1)
