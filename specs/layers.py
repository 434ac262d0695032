"""What a schedule resolves to: the blocks of each layer, and what they share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .block import SLOTS, BlockSpec, Slot
from .parallel import ParallelSpec, branch_state, join_states

_V = TypeVar("_V")


@dataclass(frozen=True)
class LayerSpec:
    """One layer of the resolved schedule. An empty slot has None for its block and its name.

    A slot with several blocks has a `ParallelSpec`, and a name such as `ssm+attn`.
    """

    mixer: BlockSpec | None
    ffn: BlockSpec | None
    mixer_names: tuple[str, ...]
    ffn_names: tuple[str, ...]

    @classmethod
    def of(cls, blocks: Mapping[str, BlockSpec], mixers: tuple[str, ...], ffns: tuple[str, ...]) -> "LayerSpec":
        def block(names: tuple[str, ...]) -> BlockSpec | None:
            if len(names) > 1:
                return ParallelSpec.of([blocks[name] for name in names])
            return blocks[names[0]] if names else None

        return cls(block(mixers), block(ffns), mixers, ffns)

    @property
    def mixer_name(self) -> str | None:
        return "+".join(self.mixer_names) if self.mixer_names else None

    @property
    def ffn_name(self) -> str | None:
        return "+".join(self.ffn_names) if self.ffn_names else None

    @property
    def names(self) -> tuple[str, ...]:
        """Every block of the layer."""
        return self.mixer_names + self.ffn_names

    def names_in(self, slot: Slot) -> tuple[str, ...]:
        return self.mixer_names if slot == "mixer" else self.ffn_names


@dataclass(frozen=True)
class Branch:
    """One named block in one layer: alone in its slot, or one of several in parallel."""

    layer: int
    slot: Slot
    name: str
    block: BlockSpec
    placement: int
    """The index of its slot in `spec.placements`, and so in a cache's `states`."""
    position: int | None
    """Its index among the parallel blocks of the slot; None if it is alone."""
    weight_set: int
    """Branches with the same name and the same number have the same weights."""
    owns_weights: bool
    """Whether it is the first with those weights. Costs count them here, and checkpoints store them here."""
    kv_source: "Branch | None"
    """The earlier branch whose keys and values it reads."""
    lends_kv: bool
    """Whether some block of the model reads the keys and values of the block of this name."""

    @property
    def path(self) -> str:
        """The name of its module in the model."""
        block = f"layers.{self.layer}.{self.slot}.block"
        return block if self.position is None else f"{block}.branches.{self.position}"

    def own_state(self, state: Mapping[str, _V]) -> Mapping[str, _V]:
        """Its part of the slot's state."""
        return state if self.position is None else branch_state(state, self.position)

    def slot_state(self, own: Mapping[str, _V]) -> Mapping[str, _V]:
        """The reverse of `own_state`."""
        return own if self.position is None else join_states([*[{}] * self.position, own])


@dataclass(frozen=True)
class Placement:
    """What stands in one slot of one layer: one block, or a `ParallelSpec` of several, with the norms around it."""

    layer: int
    slot: Slot
    name: str
    block: BlockSpec
    branches: tuple[Branch, ...]
    owns_norms: bool
    """The norms belong to the first branch's weights. False if an earlier slot has them already."""

    @property
    def shares_kv(self) -> bool:
        return any(branch.lends_kv or branch.kv_source for branch in self.branches)

    @property
    def shares_window(self) -> bool:
        """Whether it shares keys and values that are in a sliding window, on either side."""
        return any((b.lends_kv or b.kv_source) and getattr(b.block, "window", None) for b in self.branches)


def place(layers: Sequence[LayerSpec], blocks: Mapping[str, BlockSpec]) -> Iterator[Placement]:
    """Every slot that holds a block, in the order that they run."""
    uses: Counter[str] = Counter()
    norms: set[tuple[str, int]] = set()
    latest: dict[str | None, Branch] = {}  # by name
    lenders = {blocks[name].kv_source for layer in layers for name in layer.names}
    filled = ((index, layer, slot) for index, layer in enumerate(layers) for slot in SLOTS if layer.names_in(slot))
    for number, (index, layer, slot) in enumerate(filled):
        names, branches = layer.names_in(slot), []
        for position, name in enumerate(names):
            block, use = blocks[name], uses[name]
            weight_set = use % block.weight_sets if block.weight_sets else use
            among = position if len(names) > 1 else None
            sharing = weight_set, weight_set == use, latest.get(block.kv_source), name in lenders
            branches.append(Branch(index, slot, name, block, number, among, *sharing))
        uses.update(names)
        latest.update(zip(names, branches, strict=True))
        first = names[0], branches[0].weight_set
        yield Placement(index, slot, "+".join(names), getattr(layer, slot), tuple(branches), first not in norms)
        norms.add(first)
