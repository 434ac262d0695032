"""Schedule rules: which named block stands in each slot of each layer."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import cycle
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from .base import MAX_PARALLEL, Frozen, Index, LayerIndex, Size, Text
from .problems import Problem, conflict, refuse

Names = tuple[str, ...]
"""The blocks of one slot: none, one, or several in parallel."""


@cache
def _adapters() -> tuple[TypeAdapter[str], TypeAdapter[Names]]:
    return TypeAdapter(Text), TypeAdapter(tuple[Text, ...])


def _name_or_list(value: object) -> str | Names | None:
    """Check the value as the one form that it has. A union would report a problem for each of its forms."""
    one, several = _adapters()
    if not isinstance(value, list | tuple):
        return None if value is None else one.validate_python(value)
    if not 1 <= len(value) <= MAX_PARALLEL:
        message = f"a list puts 1 to {MAX_PARALLEL} blocks in parallel, not {len(value)}"
        refuse([Problem((), message, "write `null` for an empty slot, or `pattern` for blocks that take turns")])
    names = several.validate_python(value)
    if len(set(names)) < len(names):
        message = "a list puts blocks in parallel, and names each once"
        refuse([Problem((), message, "write `pattern` for blocks that take turns, or give the twin its own name")])
    return names if len(names) > 1 else names[0]


_Use = Annotated[Text | tuple[Text, ...] | None, BeforeValidator(_name_or_list)]


def _from_start(index: int, num_layers: int) -> int:
    return index + num_layers if index < 0 else index


class Rule(Frozen):
    """Puts a block in the layers that meet all of its conditions."""

    use: _Use = None
    """The block's name, or a list of blocks that run in parallel. `null` leaves the slot empty."""
    pattern: Annotated[tuple[_Use, ...], Field(min_length=1)] | None = None
    """In place of `use`: such values to cycle through, over the layers that the rule takes."""
    period: Size = 1
    """Take the layers where `index % period == offset`."""
    offset: Index = 0
    """Which layer of each `period` the rule takes, counting from 0. It must be below `period`."""
    start: LayerIndex = 0
    """The first layer that the rule may take."""
    stop: LayerIndex | None = None
    """The rule takes no layer from this one on."""
    layers: tuple[LayerIndex, ...] | None = None
    """Take only these layers."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse(self.conflicts())
        return self

    def conflicts(self) -> Iterator[Problem]:
        if self.pattern is None and "use" not in self.model_fields_set:
            yield conflict("use pattern", "a rule needs `use` or `pattern`", "add `use: NAME`, or `use: null`")
        if self.use is not None and self.pattern is not None:
            yield conflict("use pattern", "a rule has `use` or `pattern`, not both", "remove one")
        if self.offset >= self.period:
            fix = f"offsets count from 0, so try {self.offset % self.period}, or a longer period"
            yield conflict("offset period", f"offset ({self.offset}) must be below period ({self.period})", fix)
        if self.stop is not None and self.stop < self.start and (self.stop < 0) == (self.start < 0):
            yield conflict("stop start", f"stop ({self.stop}) is before start ({self.start})", "swap them")

    @property
    def entries(self) -> list[Names]:
        """The blocks that the rule puts in its layers, in turn."""
        return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in self.pattern or (self.use,)]

    @property
    def names(self) -> list[str]:
        """Every block that the rule names, once."""
        return list(dict.fromkeys(name for entry in self.entries for name in entry))

    def counted_from_start(self, num_layers: int) -> "Rule":
        """The same rule for a model of `num_layers`, without negative indices."""
        start = max(0, _from_start(self.start, num_layers))
        stop = None if self.stop is None else max(start, _from_start(self.stop, num_layers))
        layers = self.layers and tuple(_from_start(index, num_layers) for index in self.layers if index >= -num_layers)
        return self.model_copy(update={"start": start, "stop": stop, "layers": layers})

    def taken(self, num_layers: int) -> Sequence[int]:
        """The layers that meet the conditions, in order."""
        start, stop, _ = slice(self.start, self.stop).indices(num_layers)
        span = range(start + (self.offset - start) % self.period, stop, self.period)
        if self.layers is None:
            return span
        listed = {_from_start(index, num_layers) for index in self.layers}
        return [index for index in sorted(listed) if index in span]


class Schedule(Frozen):
    """The rules for each slot. A later rule wins."""

    mixer: tuple[Rule, ...] = ()
    """Rules for the block that mixes tokens."""
    ffn: tuple[Rule, ...] = ()
    """Rules for the feed-forward block."""


def resolve(rules: Sequence[Rule], num_layers: int) -> list[Names]:
    """The names of the blocks that the rules put in each layer."""
    names: list[Names] = [()] * num_layers
    for rule in rules:
        taken, pattern = rule.taken(num_layers), rule.entries
        if isinstance(taken, range):
            repeats, rest = divmod(len(taken), len(pattern))
            names[taken.start : taken.stop : taken.step] = pattern * repeats + pattern[:rest]
        else:
            for index, name in zip(taken, cycle(pattern)):
                names[index] = name
    return names


def layer_range(text: str, num_layers: int) -> range | None:
    """The layers that a text such as `4`, `30-31` or `-1` names. None if it is malformed, or names a missing layer."""
    found = re.fullmatch(r"(-?\d{1,9})(?:-(-?\d{1,9}))?", text)
    if found is None:
        return None
    first, last = (_from_start(int(index), num_layers) for index in (found[1], found[2] or found[1]))
    return range(first, last + 1) if 0 <= first <= last < num_layers else None
