"""Reading some of a stored tensor, and not a byte of the rest."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from .stored import Stored


def read_ranges(stored: Stored, view: Tensor, ranges: Sequence[Sequence[range]]) -> Tensor:
    """From `view`, a view of a meta tensor of the stored shape, these ranges of each of its last axes, end to end."""
    if not ranges:
        return _read_view(stored, view)
    axis = -len(ranges)
    pieces = [read_ranges(stored, view.narrow(axis, held.start, len(held)), ranges[1:]) for held in ranges[0]]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def _read_view(stored: Stored, view: Tensor) -> Tensor:
    """One read for each unbroken stretch."""
    order = sorted(range(view.ndim), key=lambda axis: (view.shape[axis] > 1, -view.stride()[axis]))
    view = view.permute(order)  # as the file has them
    outer, stretch = view.ndim, 1
    while outer and (view.shape[outer - 1] == 1 or view.stride(outer - 1) == stretch):
        outer, stretch = outer - 1, stretch * view.shape[outer - 1]
    values = torch.empty(view.shape, dtype=stored.dtype, device="cpu")
    steps = (range(0, view.shape[axis] * view.stride(axis), view.stride(axis)) for axis in range(outer))
    for piece, offsets in zip(values.view(-1, stretch), product(*steps), strict=True):
        stored.fill(piece, int(view.storage_offset()) + sum(offsets))
    return values.permute([order.index(axis) for axis in range(view.ndim)])
