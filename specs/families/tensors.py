"""Tables of tensor names: where another format keeps each of our tensors.

A key is the name of a tensor, or of a module, whose `.weight` and `.bias` then carry over. Inside a layer it starts
with the block's kind (`attention.qkv`), or with its slot for the modules around the block (`mixer.norm`,
and `mixer.post_norm` in a sandwich). Blocks in parallel go by their kinds too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from blockloom.common.errors import CheckpointError

from ..block import BlockSpec
from ..model import ModelSpec
from ..parallel import ParallelSpec


@dataclass(frozen=True)
class Part:
    """One tensor of the other format. A tuple of these divides the output rows of one of our tensors, in order."""

    name: str
    """May hold `{layer}`. With `{expert}`, each expert of our stack is a tensor of its own."""
    share: Callable[[Any], int] = lambda block: 1
    """Its share of the rows, relative to the others in its tuple, given the block's spec."""
    layout: str | None = None
    """An einops pattern from our axes to the stored ones. Loading reverses it. In a stack, it is for one expert."""
    axes: Callable[[Any], Mapping[str, int]] = lambda block: {}
    """The lengths that the pattern needs, given the block's spec."""
    rows: Callable[[Any], Sequence[range]] | None = None
    """In place of a `share`: the rows that it holds, in its own order, given the block's spec."""
    transposed: bool = False
    """Its rows and its layout are those of our tensor's transpose. All the parts of a tuple must agree on this."""
    when: Callable[[Any, ModelSpec], bool] = lambda block, spec: True
    """Whether the format has it, given the block's spec and the model's."""


TensorTable = Mapping[str, str | Part | tuple[Part, ...]]


def locate(table: TensorTable, spec: ModelSpec, name: str) -> tuple[list[Part], BlockSpec | None]:
    """The stored tensors that hold our tensor `name`, under their full names, and the block that it belongs to."""
    key, layer, block = name, "", None
    if name.startswith("layers."):
        _, layer, slot, rest = name.split(".", 3)
        block = getattr(spec.layers[int(layer)], slot)
        if isinstance(block, ParallelSpec) and rest.startswith("block."):
            _, _, position, inner = rest.split(".", 3)  # as in block.branches.0.qkv.weight
            block, rest = block.branches[int(position)], f"block.{inner}"
        key = block.kind + rest.removeprefix("block") if rest.startswith("block.") else f"{slot}.{rest}"
    module, _, leaf = key.rpartition(".")
    if key in table:
        entry, suffix = table[key], ""
    elif module in table:
        entry, suffix = table[module], f".{leaf}"
    else:
        raise CheckpointError(f"the format has no place for the tensor {name}")
    parts = [part for part in _as_mappings(entry) if part.when(block, spec)]
    return [replace(part, name=part.name.replace("{layer}", layer) + suffix) for part in parts], block


def rows_of(parts: Sequence[Part], block: BlockSpec | None, count: int) -> Iterator[Sequence[range]]:
    """The rows that each part holds, of a tensor that has `count` rows."""
    total, stop = sum(part.share(block) for part in parts), 0
    for part in parts:
        start, stop = stop, stop + count * part.share(block) // total
        yield part.rows(block) if part.rows else [range(start, stop)]


def replace_prefix(table: TensorTable, old: str, new: str) -> TensorTable:
    """The table with the prefix `old` replaced in each stored name that has it."""

    def renamed(part: Part) -> Part:
        return replace(part, name=new + part.name.removeprefix(old)) if part.name.startswith(old) else part

    return {key: tuple(map(renamed, _as_mappings(entry))) for key, entry in table.items()}


def _as_mappings(entry: str | Part | tuple[Part, ...]) -> tuple[Part, ...]:
    if isinstance(entry, str):
        return (Part(entry),)
    return (entry,) if isinstance(entry, Part) else entry


def either(test: Callable[[Any, ModelSpec], bool], if_true: str, if_false: str) -> tuple[Part, Part]:
    """A tensor whose name depends on the block's spec and the model's."""
    return Part(if_true, when=test), Part(if_false, when=lambda block, spec: not test(block, spec))


def qkv(query: str, key: str, value: str) -> tuple[Part, Part, Part]:
    """Our fused projection as three. An output gate stays with the queries."""
    return (
        Part(query, lambda block: 2 * block.num_heads if block.output_gate else block.num_heads),
        Part(key, lambda block: block.kv_heads),
        Part(value, lambda block: block.kv_heads),
    )


def gate_and_up(gate: str, up: str) -> tuple[Part, Part]:
    """Our fused gated projection as two."""
    return Part(gate), Part(up)
