"""Schedule rules: which named block stands in each slot of each layer."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from .base import Frozen, Index, Size


class Rule(Frozen):
    """Puts a block in the layers that meet all of its conditions."""

    use: str | None = None
    """The block's name; `null` leaves the slot empty."""
    pattern: Annotated[tuple[str | None, ...], Field(min_length=1)] | None = None
    """In place of `use`: names to cycle through, over the layers that the rule takes."""
    period: Size = 1
    """Take the layers where `index % period == offset`."""
    offset: Index = 0
    """See `period`."""
    start: Index = 0
    """The first layer that the rule may take."""
    stop: Index | None = None
    """The rule takes no layer from this one on."""
    layers: tuple[Index, ...] | None = None
    """Take only these layers."""

    @model_validator(mode="before")
    @classmethod
    def _names_something(cls, data: Any) -> Any:
        if isinstance(data, dict) and "use" not in data and data.get("pattern") is None:
            raise ValueError("a rule needs `use` or `pattern`")
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.use is not None and self.pattern is not None:
            raise ValueError("a rule has `use` or `pattern`, not both")
        if self.offset >= self.period:
            raise ValueError(f"offset ({self.offset}) must be below period ({self.period})")
        if self.stop is not None and self.stop < self.start:
            raise ValueError(f"stop ({self.stop}) is before start ({self.start})")
        return self

    @property
    def names(self) -> tuple[str | None, ...]:
        return self.pattern or (self.use,)

    def place(self, num_layers: int) -> Iterator[tuple[int, str | None]]:
        """The index of each layer that the rule takes, with the name that it puts there."""
        span = range(self.start, num_layers if self.stop is None else min(self.stop, num_layers))
        listed = span if self.layers is None else [index for index in sorted(set(self.layers)) if index in span]
        taken = (index for index in listed if index % self.period == self.offset)
        for turn, index in enumerate(taken):
            yield index, self.names[turn % len(self.names)]


class Schedule(Frozen):
    """The rules for each slot. A later rule wins."""

    mixer: tuple[Rule, ...] = ()
    """Rules for the block that mixes tokens."""
    ffn: tuple[Rule, ...] = ()
    """Rules for the feed-forward block."""


def resolve(rules: Sequence[Rule], num_layers: int) -> list[str | None]:
    """The name of the block in each layer, or None where the slot is empty."""
    placed = {index: name for rule in rules for index, name in rule.place(num_layers)}
    return [placed.get(index) for index in range(num_layers)]
