"""The spec of several blocks in one slot, to which a rule such as `{use: [ssm, attn]}` resolves."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

from .block import BlockSpec, Slot, StateSpec

_V = TypeVar("_V")


class ParallelSpec(BlockSpec):
    """Blocks that read the same normalised input, and whose outputs are added."""

    kind: Literal["parallel"] = "parallel"
    branches: tuple[BlockSpec, ...]

    @classmethod
    def of(cls, branches: Sequence[BlockSpec]) -> "ParallelSpec":
        """The norms go with the first block: it says where they stand, and which layers share them."""
        placement, sets = branches[0].norm_placement, branches[0].weight_sets
        return cls.model_construct(None, branches=tuple(branches), norm_placement=placement, weight_sets=sets)

    @property
    def slot(self) -> Slot:  # type: ignore[override]
        return "mixer" if any(branch.slot == "mixer" for branch in self.branches) else "ffn"

    def parameters(self, width: int) -> int:
        return sum(branch.parameters(width) for branch in self.branches)

    def active_parameters(self, width: int) -> int:
        return sum(branch.active_parameters(width) for branch in self.branches)

    def float32_parameters(self, width: int) -> int:
        return sum(branch.float32_parameters(width) for branch in self.branches)

    def flops(self, width: int, context: int) -> int:
        return sum(branch.flops(width, context) for branch in self.branches)

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        return join_states([branch.state(width, max_length) for branch in self.branches])

    def spout_size(self, width: int) -> int:
        return sum(branch.spout_size(width) for branch in self.branches)

    @property
    def reads_prefix(self) -> bool:
        return any(branch.reads_prefix for branch in self.branches)

    @property
    def reads_in_prompt(self) -> bool:
        return any(branch.reads_in_prompt for branch in self.branches)

    @property
    def adds_positions(self) -> bool:
        return any(branch.adds_positions for branch in self.branches)


def branches_of(block: BlockSpec) -> tuple[BlockSpec, ...]:
    """The blocks that run in parallel, or the one block."""
    return block.branches if isinstance(block, ParallelSpec) else (block,)


def join_states(states: Sequence[Mapping[str, _V]]) -> dict[str, _V]:
    """The branches' states as one, under names such as `1.keys`."""
    return {f"{index}.{name}": value for index, state in enumerate(states) for name, value in state.items()}


def branch_state(state: Mapping[str, _V], index: int) -> dict[str, _V]:
    """One branch's part of a joined state, under its own names."""
    prefix = f"{index}."
    return {name[len(prefix) :]: value for name, value in state.items() if name.startswith(prefix)}
