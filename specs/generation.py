"""How to choose tokens and when to stop: a checkpoint's defaults, or one call's settings."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from .base import Frozen, Index, Weight


class GenerationSettings(Frozen):
    """Settings that are stored with a checkpoint, and that each call to `generate` may override."""

    temperature: Weight = 0.0
    """Zero is greedy."""
    top_k: Index = 0
    """Sample among this many likeliest tokens; zero for all."""
    top_p: Annotated[float, Field(strict=True, gt=0, le=1)] = 1.0
    """Sample among the fewest likeliest tokens that hold this much probability."""
    eos_token_id: tuple[Index, ...] = ()
    """A row ends at any of these."""
    pad_token_id: Index | None = None
    """Fills a row after its end; the first end token if unset."""
    bos_token_id: Index | None = None
    """Kept for other tools. Tokenizers add their own start token."""

    @property
    def filler(self) -> int:
        """The token that pads a row."""
        return next(iter(self.eos_token_id), 0) if self.pad_token_id is None else self.pad_token_id

    @field_validator("eos_token_id", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, int) else value
