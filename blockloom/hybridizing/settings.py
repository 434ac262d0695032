"""The options of `hybridize`, checked and with their defaults."""

import math
from typing import Annotated, Literal, Self, TypedDict

from pydantic import BeforeValidator, Field, model_validator

from blockloom.specs.base import Flag, Frozen, Index, Length, Positive, Size

from .costs import Costs

_DEFAULT_CACHE = 0.3


def _share(value: object) -> object:
    """A share of the teacher's, written as `0.3` or as `30%`."""
    try:
        if isinstance(value, str):
            text = value.strip()
            value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1:
            raise ValueError
    except ValueError:
        raise ValueError("must be a share of the teacher's, above 0% and below 100%, such as 30% or 0.3") from None
    return value


Share = Annotated[float, BeforeValidator(_share)]


class HybridizeOptions(TypedDict, total=False):
    """The fields of `Settings`, for editors to complete."""

    max_cache: float | str | None
    max_parameters: float | str | None
    min_speedup: float | None
    context: int | str | None
    format: str
    by_head: bool
    spacing: Literal["best", "even"]
    passages: int | None
    seed: int
    steps: int | None
    minutes: float | None
    length: int | str | None
    learning_rate: float
    eval_tokens: int | str
    recall_passages: int


class Settings(Frozen):
    max_cache: Share | None = None
    max_parameters: Share | None = None
    min_speedup: Annotated[float, Field(gt=1, allow_inf_nan=False)] | None = None
    context: Annotated[Length, Field(ge=32)] | None = None
    format: str = "blockloom"
    by_head: Flag = True
    spacing: Literal["best", "even"] = "best"
    passages: Size | None = None
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**62)] = 0
    steps: Index | None = None
    minutes: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    length: Annotated[Length, Field(ge=32)] | None = None
    learning_rate: Positive = 3e-4
    eval_tokens: Annotated[Length, Field(ge=2)] = 50_000
    recall_passages: Index = 16

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 0 in (self.steps, self.minutes) and (self.steps or self.minutes):
            raise ValueError("steps and minutes each end distillation, so 0 of one would train nothing; leave it out")
        return self

    @property
    def limits(self) -> Costs:
        if (self.max_cache, self.max_parameters, self.min_speedup) == (None, None, None):
            return Costs(_DEFAULT_CACHE, math.inf, math.inf)
        time = math.inf if self.min_speedup is None else 1 / self.min_speedup
        return Costs(self.max_cache or math.inf, self.max_parameters or math.inf, time)

    @property
    def distils(self) -> bool:
        return bool(self.steps or self.minutes)
