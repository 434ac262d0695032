"""The sections of a space file."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from blockloom.common.quantities import parse_quantity
from blockloom.specs.base import DtypeName, Frozen, Length, Positive, Size
from blockloom.specs.cost import dtype_name
from blockloom.training.settings import TaskSettings

MIN_CONTEXT = 64

_Quantity = Annotated[float, Field(strict=True, allow_inf_nan=False), BeforeValidator(parse_quantity)]


class Bounds(Frozen):
    min: _Quantity | None = None
    max: _Quantity | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs a min or a max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g})")
        return self

    def admits(self, value: float) -> bool:
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)


class Workload(Frozen):
    """The context, batch and dtype at which cache size and speed are computed."""

    context: Annotated[Length, Field(ge=MIN_CONTEXT)] = 4096
    """The tokens that each row's cache holds, for its size and for decoding."""
    prompt: Length | None = None
    """The tokens of a prefill: 512 if unset, or half of a context below 1,024."""
    batch_size: Size = 1
    dtype: Annotated[DtypeName, BeforeValidator(dtype_name)] = "bfloat16"

    @property
    def prompt_length(self) -> int:
        return self.prompt or min(512, self.context // 2)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prompt_length >= self.context:
            raise ValueError(f"prompt ({self.prompt}) must be below context ({self.context})")
        return self


_Files = Annotated[tuple[Path, ...], Field(min_length=1)]


class SpaceTask(TaskSettings):
    """A task whose data may also be a list of files, folders and globs."""

    data: str | _Files = "mqar"  # type: ignore[assignment]
    eval_data: str | _Files | None = None  # type: ignore[assignment]
    eval_length: Annotated[Length, Field(ge=2)] | None = None
    """Tokens in each held-out sequence; as `length` if unset."""

    @property
    def longest(self) -> int:
        """The most tokens in a sequence, in training or held out."""
        return max(self.length, self.eval_length or 0)

    @property
    def name(self) -> str:
        return Path(self.data).name if isinstance(self.data, str) else ", ".join(path.name for path in self.data)


class FixedParameters(Frozen):
    """Gives every design the same number of parameters."""

    solve: str
    """The dotted path of the width that is adjusted."""
    count: Annotated[_Quantity, Field(ge=1)] | None = None
    """By default, that of the base."""
    multiple_of: Size = 1
    tolerance: Annotated[Positive, Field(lt=1)] = 0.02
    """A design is dropped if its nearest count is off by more than this share."""


class Finalists(Frozen):
    """How the finalists and the baseline are trained again."""

    seeds: Annotated[int, Field(strict=True, ge=0, le=1000)] = 3
    """The number of runs for each, under seeds that the search did not use."""
    steps: Size | None = None
    """By default, as many as a trial."""

    @field_validator("seeds")
    @classmethod
    def _enough_for_an_interval(cls, seeds: int) -> int:
        if seeds == 1:
            raise ValueError("one seed gives no interval: use at least 2, or 0 to train nothing again")
        return seeds
