"""The spec of softmax attention."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from ..base import Flag, Frozen, Positive, Rate, Size, linear_size
from ..block import BlockSpec, StateSpec, register_spec


class RopeScaling(Frozen):
    """Slows rotary frequencies, to stretch a model over a longer context than it was trained on."""

    type: Literal["linear", "llama3"]
    """`linear` slows every frequency; `llama3` only those whose wavelength nears `original_length`."""
    factor: Positive
    """How many times slower."""
    original_length: Size = 8192
    """`llama3`: the context length before stretching."""
    low_freq_factor: Positive = 1.0
    """`llama3`: frequencies that turn fewer times than this in `original_length` are fully slowed."""
    high_freq_factor: Positive = 4.0
    """`llama3`: frequencies that turn more times than this are kept."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


class RopeSpec(Frozen):
    """Rotary positions, pairing each head's first half with its second."""

    theta: Positive = 10000.0
    """The base of the frequencies."""
    scaling: RopeScaling | None = None
    """Context stretching."""


@register_spec
class AttentionSpec(BlockSpec):
    """Multi-head, grouped-query or multi-query attention."""

    slot = "mixer"

    kind: Literal["attention"] = "attention"
    num_heads: Size
    """Query heads."""
    num_kv_heads: Size | None = None
    """Key and value heads; `num_heads` if unset, 1 for multi-query."""
    head_dim: Size | None = None
    """The size of a head; `hidden_size / num_heads` if unset."""
    rope: RopeSpec | None = None
    """Rotary positions: `true`, or their settings. Unset, the block knows no positions."""
    bias: Flag = False
    """Biases on the four projections."""
    dropout: Rate = 0.0
    """Dropout on the attention weights, in training."""

    @field_validator("rope", mode="before")
    @classmethod
    def _rope_from_flag(cls, value: Any) -> Any:
        return {} if value is True else None if value is False else value

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def reads_prefix(self) -> bool:
        return True

    @property
    def maskable_heads(self) -> int:
        return self.num_heads

    def head_size(self, width: int) -> int:
        return self.head_dim or width // self.num_heads

    def check(self, width: int) -> None:
        if self.head_dim is None and width % self.num_heads:
            raise ValueError(f"num_heads ({self.num_heads}) must divide hidden_size ({width}), or set head_dim")
        if self.num_heads % self.kv_heads:
            raise ValueError(f"num_kv_heads ({self.kv_heads}) must divide num_heads ({self.num_heads})")
        if self.rope and self.head_size(width) % 2:
            raise ValueError(f"rotary positions need an even head size, not {self.head_size(width)}")

    def parameters(self, width: int) -> int:
        head = self.head_size(width)
        qkv = linear_size(width, (self.num_heads + 2 * self.kv_heads) * head, self.bias)
        return qkv + linear_size(self.num_heads * head, width, self.bias)

    def flops(self, width: int, context: int) -> int:
        return super().flops(width, context) + 4 * context * self.num_heads * self.head_size(width)

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        entries = StateSpec((self.kv_heads, max_length, self.head_size(width)), "weights", token_axis=1)
        return {"keys": entries, "values": entries}

    def spout_size(self, width: int) -> int:
        return 2 * self.kv_heads * self.head_size(width)
