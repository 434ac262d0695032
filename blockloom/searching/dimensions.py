"""What one field of a space may be: a list of choices, or a range. A coordinate picks one value of it."""

import math
import random
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from blockloom.common.quantities import parse_length
from blockloom.specs.base import Flag, Frozen

Coordinate = int | float
"""The index of a choice, or the number itself in a range."""


def is_number(value: object) -> bool:
    return type(value) in (int, float)


class Choices(Frozen):
    choices: Annotated[tuple[JsonValue, ...], Field(min_length=1)]

    @property
    def coordinates(self) -> Sequence[int]:
        return range(len(self.choices))

    @property
    def is_ordered(self) -> bool:
        """Whether neighbouring choices are alike, which lets the sampler learn from one about the next."""
        numbers: Any = list(map(parse_length, self.choices))
        return all(map(is_number, numbers)) and numbers in (sorted(numbers), sorted(numbers, reverse=True))

    def draw(self, generator: random.Random) -> Coordinate:
        return generator.randrange(len(self.choices))

    def value(self, coordinate: Coordinate) -> Any:
        return self.choices[int(coordinate)]

    def locate(self, value: Any) -> Coordinate | None:
        choices, value = list(map(parse_length, self.choices)), parse_length(value)
        return choices.index(value) if value in choices else None


class Range(Frozen):
    """Both ends are included. Whole ends give whole numbers."""

    min: int | float
    max: int | float
    step: Annotated[int, Field(strict=True, gt=0)] = 1
    log: Flag = False
    """Draw evenly in the logarithm."""

    @field_validator("min", "max", mode="before")
    @classmethod
    def _number(cls, value: Any) -> Any:
        value = parse_length(value)
        if not is_number(value) or not abs(value) < 2**53:
            raise ValueError(f"should be a number between -2^53 and 2^53, not {value!r:.60}")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        if self.step != 1 and (self.log or self.coordinates is None):
            raise ValueError("step goes with whole numbers, and not with log")
        if self.log and self.min <= 0:
            raise ValueError("log needs a min above 0")
        return self

    @property
    def coordinates(self) -> Sequence[int] | None:
        """None for real numbers."""
        if isinstance(self.min, int) and isinstance(self.max, int):
            return range(self.min, self.max + 1, self.step)
        return None

    def draw(self, generator: random.Random) -> Coordinate:
        whole = self.coordinates
        if not self.log:
            return generator.choice(whole) if whole else generator.uniform(self.min, self.max)
        value = math.exp(generator.uniform(math.log(self.min), math.log(self.max + bool(whole))))
        return min(max(int(value) if whole else value, self.min), self.max)

    def value(self, coordinate: Coordinate) -> Any:
        return coordinate if self.coordinates else float(coordinate)

    def locate(self, value: Any) -> Coordinate | None:
        if self.coordinates:
            return value if type(value) is int and value in self.coordinates else None
        return float(value) if is_number(value) and self.min <= value <= self.max else None


Dimension = Choices | Range


def parse_dimension(value: Any) -> Dimension:
    if isinstance(value, Dimension):
        return value
    if isinstance(value, list | tuple | range):
        return Choices(choices=tuple(value))
    if not isinstance(value, dict):
        raise ValueError(f"give a list of choices, or a range such as {{min: 2, max: 8}}, not {value!r:.60}")
    return (Choices if "choices" in value else Range).model_validate(value)
