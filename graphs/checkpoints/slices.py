"""Reading a slice of a stored tensor without reading the rest."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from .stored import StoredTensor


def read_ranges(stored: StoredTensor, view: Tensor, ranges: Sequence[Sequence[range]]) -> Tensor:
    """The values of `view`, cut down to `ranges`.

    `view` is a view of a meta tensor of the stored shape, so its offset and strides say where its values are stored.
    It may also be a tensor that has been read already.
    `ranges` has an entry for each of its last axes: the ranges to keep along that axis, which are concatenated.
    """
    if not ranges:
        return _read_view(stored, view) if view.is_meta else view
    axis = -len(ranges)
    pieces = [read_ranges(stored, view.narrow(axis, held.start, len(held)), ranges[1:]) for held in ranges[0]]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def _read_view(stored: StoredTensor, view: Tensor) -> Tensor:
    """The values of `view`, with one read for each contiguous run of them."""
    order = sorted(range(view.ndim), key=lambda axis: (view.shape[axis] > 1, -view.stride()[axis]))
    view = view.permute(order)  # the axes in the order of the file
    outer, run = view.ndim, 1
    while outer and (view.shape[outer - 1] == 1 or view.stride(outer - 1) == run):
        outer, run = outer - 1, run * view.shape[outer - 1]
    values = torch.empty(view.shape, dtype=stored.dtype, device="cpu")
    steps = (range(0, view.shape[axis] * view.stride(axis), view.stride(axis)) for axis in range(outer))
    for piece, offsets in zip(values.view(-1, run), product(*steps), strict=True):
        stored.fill(piece, int(view.storage_offset()) + sum(offsets))
    return values.permute([order.index(axis) for axis in range(view.ndim)])
