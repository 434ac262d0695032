"""Taking the last tokens of a step back out of the cache, as speculation must when it rejects them.

Where each token has an entry of its own, as in attention's cache and a sliding window's ring, the rejected tokens'
entries get their old values back. Any other state mixes the tokens. So a block that has some is *replayed*: all its
state goes back to where it was before the step, and the caller runs that block again on the accepted tokens.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from blockloom.blocks import State
from blockloom.blocks.window import Ring
from blockloom.specs import StateSpec

from .cache import Cache


@dataclass
class _Entries:
    """States [B, entries, ...] that put a token in the same entry, and so share one index."""

    tensors: list[Tensor] = field(default_factory=list)
    saved: list[Tensor] = field(default_factory=list)  # for rings: what the step's tokens overwrote


class Rollback:
    """Call `save` before a step of up to `max_tokens` tokens in each row, and `undo` after it."""

    def __init__(self, cache: Cache, max_tokens: int) -> None:
        self.cache = cache
        self._whole: list[Tensor] = []  # the states that are saved and restored whole
        self._entries: dict[tuple[Ring | None, bool, torch.device], _Entries] = defaultdict(_Entries)
        self._replayed: set[int] = set()  # the addresses of the replayed blocks' states
        specs = {id(tensor): spec for tensor, spec in cache.declared()}
        # A replayed slot may hold a reader of a shared window, which can run only if the window's own layer has.
        beside_others = (b for b in cache.spec.branches if b.position is not None and getattr(b.block, "window", None))
        needed = {branch.kv_source.placement for branch in beside_others if branch.kv_source}
        for index, state in enumerate(cache.states):
            own = [(tensor, specs.pop(id(tensor))) for tensor in state.values() if id(tensor) in specs]
            is_replayed = index in needed or not all(spec.is_per_token or _ring(spec, max_tokens) for _, spec in own)
            for tensor, spec in own:
                ring = _ring(spec, max_tokens)
                if spec.token_axis is not None and (spec.is_per_token or ring):
                    by_entry = tensor.movedim(spec.token_axis + 1, 1)
                    self._entries[ring, is_replayed, tensor.device].tensors.append(by_entry)
                else:
                    self._whole.append(tensor)
                if is_replayed:
                    self._replayed.add(tensor.data_ptr())
        self._steps: Mapping[int, range] = {}
        self._saved_whole: list[Tensor] = []

    @property
    def needs_replay(self) -> bool:
        return bool(self._replayed)

    def is_replayed(self, state: State) -> bool:
        """Whether the block with this state, in a view of the cache's first rows, must run again after `undo`."""
        return any(tensor.data_ptr() in self._replayed for tensor in state.values())

    def save(self, steps: Mapping[int, range]) -> None:
        """`steps` has the rows that may be undone, each with the numbers of the tokens that it is about to read."""
        self._steps = steps
        rows = torch.tensor(list(steps), device=self.cache.lengths.device)
        self._saved_whole = [tensor.index_select(0, rows.to(tensor.device)) for tensor in self._whole]
        for (ring, _, device), entries in self._entries.items():
            if ring is not None:  # other entries are zero until their token comes
                token_rows, tokens = self._tokens(device)
                index = token_rows, ring.slots(tokens)
                entries.saved = [tensor[index] for tensor in entries.tensors]

    def undo(self, accepted: Mapping[int, int]) -> None:
        """Keep only so many of the step's tokens in each of these rows.

        If `needs_replay`, the rows' lengths go back to before the step, for the replay to advance them.
        """
        for position, row in enumerate(self._steps):
            if row in accepted:
                self.cache.lengths[row] = self._steps[row].start + (0 if self.needs_replay else accepted[row])
                for tensor, saved in zip(self._whole, self._saved_whole, strict=True):
                    tensor[row] = saved[position]
        columns = [(row, column) for row, tokens in self._steps.items() for column in range(len(tokens))]
        for (ring, is_replayed, device), entries in self._entries.items():
            undone = [
                position
                for position, (row, column) in enumerate(columns)
                if row in accepted and (is_replayed or column >= accepted[row])
            ]
            chosen = torch.tensor(undone, device=device)
            rows, tokens = self._tokens(device)[:, chosen]
            index = rows, tokens if ring is None else ring.slots(tokens)
            zero = entries.tensors[0].new_zeros(())
            for number, tensor in enumerate(entries.tensors):
                old = zero.to(tensor.dtype) if ring is None else entries.saved[number].index_select(0, chosen)
                tensor.index_put_(index, old)

    def _tokens(self, device: torch.device) -> Tensor:
        """[2, N], the row and the number of each of the step's tokens."""
        return torch.tensor([(row, token) for row, tokens in self._steps.items() for token in tokens], device=device).T


@lru_cache(maxsize=256)  # so that like states get the same object
def _ring(spec: StateSpec, max_tokens: int) -> Ring | None:
    """The state's layout, if it is a ring in which no token of a step overwrites another."""
    if not spec.wraps or spec.token_axis is None or spec.ring_sinks is None:
        return None
    ring = Ring(spec.shape[spec.token_axis], spec.ring_sinks)
    return ring if ring.window >= max_tokens else None
