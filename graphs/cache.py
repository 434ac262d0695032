"""The static cache: every block's state, allocated once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from blockloom.specs import ModelSpec
from blockloom.specs.cost import dtype_name
from blockloom.specs.sharding import WHOLE, Shard

from .inputs import as_tensor, check_indices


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
        weights, places = dtype_name(dtype), block_devices or [device] * len(spec.placements)
        states = [
            {
                name: torch.zeros(batch_size, *s.shape, dtype=getattr(torch, s.dtype_name(weights)), device=place)
                for name, s in shard.state(placed.block, spec.hidden_size, max_length).items()
            }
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

    def reset(self) -> None:
        """Empty every row, in place."""
        self.lengths.zero_()
        for tensor in self.tensors():
            tensor.zero_()

    def copy(self) -> "Cache":
        """An independent cache with the same contents."""
        return self._map(torch.clone)

    def select(self, rows: Sequence[int] | Tensor) -> "Cache":
        """A new cache that holds the given rows, in that order. A row may repeat."""
        index = check_indices("rows", as_tensor("rows", rows, self.lengths.device, (None,)), self.batch_size)
        return self._map(lambda tensor: tensor[index.to(tensor.device)])

    def first_rows(self, count: int) -> "Cache":
        """The first rows, sharing this cache's memory."""
        return self._map(lambda tensor: tensor[:count].detach())  # detached, so that a compiler doesn't trace the base

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Cache":
        states = [{name: change(tensor) for name, tensor in state.items()} for state in self.states]
        return replace(self, lengths=change(self.lengths), states=states)
