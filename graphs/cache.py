"""The static cache: every block's state, allocated once, and all that can be done to its rows.

A state is of one of two sorts. *Per-token* state, such as attention's keys and values, holds token n at entry n, so
any leading part of it is the state of a shorter text. All other state, such as a recurrence's or a sliding window's
ring, is *recurrent*: new tokens overwrite it, so it is valid only for the exact text that it has read.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from blockloom.blocks.memory import empty_weight, zeros
from blockloom.specs import BlockSpec, ModelSpec, StateSpec
from blockloom.specs.cost import dtype_name
from blockloom.specs.sharding import WHOLE, Shard

from .inputs import as_tensor, check_indices

_ALIGNMENT = 64  # bytes


@dataclass(frozen=True)
class Snapshot:
    """A copy of one row's per-token state for the entries `start` to `stop`, or of its recurrent state at `stop`."""

    start: int
    stop: int
    tensors: list[Tensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


@dataclass(eq=False)
class Cache:
    """The state of a batch of sequences. Rows have their own lengths, and pads take no room."""

    spec: ModelSpec
    dtype: torch.dtype
    max_length: int
    lengths: Tensor  # [B], the entries that each row holds
    states: list[dict[str, Tensor]]  # one for each of `spec.placements`; rows are the first axis
    shard: Shard = WHOLE  # the rank whose part of each state this is

    @classmethod
    def allocate(
        cls,
        spec: ModelSpec,
        batch_size: int,
        max_length: int,
        dtype: torch.dtype,
        device: torch.device,
        shard: Shard = WHOLE,
        block_devices: Sequence[torch.device] = (),
    ) -> "Cache":
        """The states stand on `block_devices`, one for each placement, or else with the lengths on `device`."""
        places = block_devices or [device] * len(spec.placements)
        states = [
            allocate_state(placed.block, spec.hidden_size, batch_size, max_length, dtype, place, shard)
            for placed, place in zip(spec.placements, places, strict=True)
        ]
        return cls(spec, dtype, max_length, torch.zeros(batch_size, dtype=torch.int64, device=device), states, shard)

    @property
    def batch_size(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        """The size of the blocks' state."""
        return sum(tensor.nbytes for tensor in self.tensors())

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for state in self.states for tensor in state.values())

    def recurrent_tensors(self) -> list[Tensor]:
        """The states that new tokens overwrite."""
        return [tensor for tensor, _ in self._recurrent]

    def reset(self) -> None:
        """Empty every row, in place."""
        self.lengths.zero_()
        for tensor in self.tensors():
            tensor.zero_()

    def copy(self) -> "Cache":
        """An independent cache with the same contents."""
        return self.map(torch.clone)

    def select(self, rows: Sequence[int] | Tensor) -> "Cache":
        """A new cache that holds the given rows, in that order. A row may repeat."""
        index = check_indices("rows", as_tensor("rows", rows, self.lengths.device, (None,)), self.batch_size)
        return self.map(lambda tensor: tensor[index.to(tensor.device)])

    def rows(self, start: int, stop: int) -> "Cache":
        """These rows, sharing this cache's memory."""
        return self.map(lambda tensor: tensor[start:stop].detach())  # or a compiler would trace the whole tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "Cache":
        """A cache of `change(tensor)`, for the lengths and then for each state."""
        lengths = change(self.lengths)
        states = [{name: change(tensor) for name, tensor in state.items()} for state in self.states]
        return replace(self, lengths=lengths, states=states)

    # The operations on one row work in place, and their cost follows the row's length, not `max_length`.

    def reset_row(self, row: int) -> None:
        """Empty one row."""
        if length := int(self.lengths[row]):
            for view in self._filled(row, length):
                view.zero_()
            self.lengths[row] = 0

    def copy_row(self, source: int, target: int) -> None:
        """Make row `target` equal to row `source`."""
        self.reset_row(target)
        self.lengths[target] = length = int(self.lengths[source])
        _copy(self._filled(target, length), self._filled(source, length))

    def snapshot_tokens(self, row: int, start: int, stop: int) -> Snapshot:
        """A copy of the row's per-token state, for these entries."""
        return Snapshot(start, stop, _packed_copies(self._token_views(row, start, stop)))

    def snapshot_recurrent(self, row: int) -> Snapshot:
        """A copy of the row's recurrent state."""
        length = int(self.lengths[row])
        return Snapshot(0, length, _packed_copies(self._recurrent_views(row, length)))

    def snapshot_bytes(self, start: int, stop: int) -> int:
        """The size of both snapshots of a row of `stop` entries, if that of the tokens begins at `start`."""
        return sum(view.nbytes for view in self._token_views(0, start, stop) + self._recurrent_views(0, stop))

    def restore(self, row: int, length: int, tokens: Sequence[Snapshot], recurrent: Snapshot | None) -> None:
        """Give a row its first `length` entries back.

        Each of `tokens` supplies the entries up to the start of the next. `recurrent` must have been taken at `length`,
        and may be None only if the cache has no recurrent state.
        """
        self.reset_row(row)
        self.lengths[row] = length
        stops = [snapshot.start for snapshot in tokens[1:]] + [length]
        for snapshot, stop in zip(tokens, stops, strict=True):
            pairs = zip(snapshot.tensors, self._per_token, strict=True)
            saved = [tensor.narrow(axis, 0, stop - snapshot.start) for tensor, (_, axis) in pairs]
            _copy(self._token_views(row, snapshot.start, stop), saved)
        _copy(self._recurrent_views(row, length), recurrent.tensors if recurrent else [])

    def _filled(self, row: int, length: int) -> list[Tensor]:
        """Views of all that a row of this length has written."""
        return self._token_views(row, 0, length) + self._recurrent_views(row, length)

    def _token_views(self, row: int, start: int, stop: int) -> list[Tensor]:
        return [tensor[row].narrow(axis, start, stop - start) for tensor, axis in self._per_token]

    def _recurrent_views(self, row: int, length: int) -> list[Tensor]:
        return [
            tensor[row] if axis is None else tensor[row].narrow(axis, 0, min(length, tensor.shape[axis + 1]))
            for tensor, axis in self._recurrent
        ]

    @cached_property
    def _per_token(self) -> list[tuple[Tensor, int]]:
        """Each tensor, with the axis of its entries within one row."""
        return [(t, cast(int, s.token_axis)) for t, s in self.declared() if s.is_per_token]

    @cached_property
    def _recurrent(self) -> list[tuple[Tensor, int | None]]:
        return [(t, s.token_axis) for t, s in self.declared() if not s.is_per_token]

    def declared(self) -> Iterator[tuple[Tensor, StateSpec]]:
        """Each state, with its block's declaration of it."""
        for placed, state in zip(self.spec.placements, self.states, strict=True):
            for name, declared in placed.block.state(self.spec.hidden_size, self.max_length).items():
                yield state[name], declared


def allocate_state(
    block: BlockSpec,
    width: int,
    batch_size: int,
    max_length: int,
    dtype: torch.dtype,
    device: torch.device,
    shard: Shard = WHOLE,
) -> dict[str, Tensor]:
    """One block's empty state, in a model whose weights have `dtype`."""
    weights = dtype_name(dtype)
    return {
        name: zeros((batch_size, *state.shape), getattr(torch, state.dtype_name(weights)), device)
        for name, state in shard.state(block, width, max_length).items()
    }


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _packed_copies(views: Sequence[Tensor]) -> list[Tensor]:
    """Copies. Large ones on a CPU share one block of huge pages, since page faults would cost more than the copying."""
    sizes = [-(-view.nbytes // _ALIGNMENT) * _ALIGNMENT for view in views]
    if sum(sizes) < 2**21 or not all(view.is_cpu for view in views):
        return [view.clone(memory_format=torch.contiguous_format) for view in views]
    pieces = empty_weight([sum(sizes)], torch.uint8, views[0].device).split(sizes)
    return [
        piece[: view.nbytes].view(view.dtype).view(view.shape).copy_(view)
        for piece, view in zip(pieces, views, strict=True)
    ]
