"""Translating between a config's list of layer types and a spec's schedule rules."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..base import MAX_LAYERS
from ..block import Slot, spec_class
from ..model import SLOTS, ModelSpec
from .family import Data
from .fields import layer_range, whole

_OLDER_NAMES = {"mamba": "linear_attention", "attention": "full_attention"}


def block_names(key: str, types: object, names: Mapping[str, str]) -> list[str]:
    """Our block for each entry of the config's list `key`. `names` has our name for each of the config's types."""
    if not isinstance(types, list | tuple):
        raise ValueError(f"{key} must be a list, not {types!r:.60}")
    if len(types) > MAX_LAYERS:
        raise ValueError(f"{key} has {len(types)} layers, and the limit is {MAX_LAYERS}")
    found = []
    for entry in types:
        if (name := names.get(_OLDER_NAMES.get(str(entry), str(entry)))) is None:
            raise ValueError(f"{key} holds {entry!r:.60}, but only {' and '.join(names)} can stand here")
        found.append(name)
    return found


def layer_types(config: Data, names: Mapping[str, str], key: str = "layer_types") -> list[str] | None:
    """Our block for each layer, if the config has the list `key`."""
    if config.get(key) is None:
        return None
    found = block_names(key, config[key], names)
    if len(found) != len(layer_range(config)):
        raise ValueError(f"{key} has {len(found)} entries for num_hidden_layers = {config['num_hidden_layers']}")
    return found


def place(data: Data, **slots: Sequence[str | None]) -> None:
    """Give each named slot the schedule that puts these blocks in it, and drop its blocks that no layer has."""
    for slot, names in slots.items():
        periods = range(1, len(names) + 1)
        cycle = next((names[:period] for period in periods if names[period:] == names[:-period]), names)
        data["schedule"][slot] = [{"use": cycle[0]} if len(cycle) == 1 else {"pattern": list(cycle)}]
    rules = [rule for slot in SLOTS for rule in data["schedule"].get(slot, ())]
    entries = [entry for rule in rules for entry in rule.get("pattern", [rule.get("use")])]
    used = {name for entry in entries for name in (entry if isinstance(entry, list) else [entry])}
    data["blocks"] = {
        name: block
        for name, block in data["blocks"].items()
        if name in used or spec_class(block["kind"]).slot not in slots
    }


def kinds(spec: ModelSpec, slot: Slot) -> list[str | None]:
    """The kind of block that each layer has in a slot."""
    return [getattr(getattr(layer, slot), "kind", None) for layer in spec.layers]


def first(spec: ModelSpec, kind: str) -> Any:
    """The spec of the first block of a kind, or None."""
    return next((branch.block for branch in spec.branches if branch.block.kind == kind), None)


def leading_dense_layers(spec: ModelSpec) -> int:
    """The number of layers before the first that has experts."""
    return [*kinds(spec, "ffn"), "moe"].index("moe")


def dense_then_experts(config: Data, key: str) -> list[str]:
    """Our feed-forward block for each layer. `key` holds the number of dense layers, which come first."""
    dense = whole(config, key, least=0)
    return ["dense" if index < dense else "experts" for index in layer_range(config)]
