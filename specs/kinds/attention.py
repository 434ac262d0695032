"""The spec of softmax attention."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..base import Flag, Frozen, Index, Length, LengthOrZero, Positive, Rate, Size, Text, linear_size, omitted_at
from ..block import BlockSpec, StateSpec, register_spec
from ..problems import Problem, conflict, must_divide, refuse


class RopeScaling(Frozen):
    """Slows rotary frequencies, to stretch a model over a longer context than it was trained on."""

    type: Literal["linear", "llama3", "yarn"]
    """`linear` slows every frequency; `llama3` and `yarn` only those whose wavelength nears `original_length`."""
    factor: Positive
    """How many times slower."""
    original_length: Length = 8192
    """`llama3` and `yarn`: the context length before stretching."""
    low_freq_factor: Positive = 1.0
    """`llama3`: frequencies that turn fewer times than this in `original_length` are fully slowed."""
    high_freq_factor: Positive = 4.0
    """`llama3`: frequencies that turn more times than this are kept."""
    beta_slow: Positive = 1.0
    """`yarn`: frequencies that turn fewer times than this in `original_length` are fully slowed."""
    beta_fast: Positive = 32.0
    """`yarn`: frequencies that turn more times than this are kept."""
    truncate: Flag = True
    """`yarn`: widen the ramp between those two to whole pairs."""
    attention_factor: Positive | None = None
    """`yarn`: multiplies the rotated part of queries and keys; `1 + 0.1 ln(factor)`, and at least 1, if unset."""

    @property
    def magnitude(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse(self.conflicts())
        return self

    def conflicts(self) -> Iterator[Problem]:
        if self.high_freq_factor <= self.low_freq_factor:
            message = "high_freq_factor must be above low_freq_factor"
            yield conflict("high_freq_factor low_freq_factor", message, f"raise it above {self.low_freq_factor}")
        if self.beta_fast < self.beta_slow:
            yield conflict("beta_fast beta_slow", "beta_fast must not be below beta_slow", "swap them")


class RopeSpec(Frozen):
    """Rotary positions: each pair of channels turns by an angle that grows with the position."""

    theta: Positive = 10000.0
    """The base of the frequencies."""
    scaling: RopeScaling | None = None
    """Context stretching."""
    fraction: Annotated[float, Field(strict=True, gt=0, le=1)] = 1.0
    """The share of each head that is rotated, from its start. Rounded down, it must come to an even size."""
    interleaved: Flag = omitted_at(False)
    """Pair neighbouring channels. Otherwise the first half of the rotated part pairs with the second."""

    def rotated(self, head_size: int) -> int:
        return int(head_size * self.fraction)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scaling and self.scaling.type == "yarn" and self.theta <= 1:
            refuse([conflict("theta scaling", "yarn needs a theta above 1", "10000 is usual")])
        return self


def _rope_from_flag(value: object) -> object:
    return {} if value is True else None if value is False else value


OptionalRope = Annotated[RopeSpec | None, BeforeValidator(_rope_from_flag, RopeSpec | bool | None)]


@register_spec
class AttentionSpec(BlockSpec):
    """Multi-head, grouped-query or multi-query attention."""

    slot = "mixer"

    kind: Literal["attention"] = "attention"
    num_heads: Size
    """Query heads."""
    num_kv_heads: Size | None = None
    """Key and value heads, which must divide `num_heads`: as many if unset, 1 for multi-query."""
    head_dim: Size | None = None
    """The size of a head; `hidden_size / num_heads` if unset."""
    rope: OptionalRope = None
    """Rotary positions: `true`, or their settings. Unset, the block knows no positions."""
    bias: Flag = False
    """Biases on the four projections."""
    out_bias: Flag | None = None
    """A bias on the output projection; as `bias` if unset."""
    window: Length | None = None
    """A token sees this many tokens, its own and the latest before it. Older ones leave the cache."""
    sink_tokens: LengthOrZero = Field(default=0, exclude_if=lambda count: count == 0)
    """With a `window`: every token also sees this many tokens at the start of the sequence, which stay in the cache."""
    global_kv_heads: Index = Field(default=0, exclude_if=lambda count: count == 0)
    """With a `window`: the first this many key and value heads, and their query heads, still see the whole sequence."""
    kv_from: Text | None = omitted_at(None)
    """Read the keys and values of the latest earlier layer that holds this block, and compute and cache none."""
    qk_norm: Flag = False
    """RMS norms on each head's query and key, before the rotation."""
    qk_norm_zero_centered: Flag = False
    """Those norms multiply by `1 + weight`."""
    qk_norm_across_heads: Flag = omitted_at(False)
    """Those norms span the whole projection: all queries together, and all keys together."""
    output_gate: Flag = False
    """Multiply the attended values by the sigmoid of one more projection."""
    scale: Positive | None = None
    """What multiplies the scores; one over the root of the head size if unset."""
    score_cap: Positive | None = omitted_at(None)
    """A soft cap on the scaled scores: each becomes `score_cap * tanh(score / score_cap)`."""
    sink_logits: Flag = omitted_at(False)
    """Each head learns one more logit for its softmax, which has no value. So a head can attend to nothing."""
    dropout: Rate = 0.0
    """Dropout on the attention weights, in training."""

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def own_kv_heads(self) -> int:
        """The key and value heads that the block computes itself."""
        return self.kv_heads if self.kv_from is None else 0

    @property
    def kv_source(self) -> str | None:
        return self.kv_from

    def source_conflicts(self, source: BlockSpec, width: int) -> Iterator[str]:
        if not isinstance(source, AttentionSpec) or source.kv_from is not None:
            yield "it must name attention that has keys and values of its own"
            return
        ours, theirs = self._kv_layout(width), source._kv_layout(width)
        if different := [field for field in ours if ours[field] != theirs[field]]:
            yield f"both blocks must have the same {' and '.join(different)}"

    def _kv_layout(self, width: int) -> dict[str, object]:
        """The settings that decide what the cache holds."""
        sizes = {"num_kv_heads": self.kv_heads, "head_dim": self.head_size(width)}
        return sizes | {field: getattr(self, field) for field in ("rope", "window", "sink_tokens", "global_kv_heads")}

    @property
    def global_heads(self) -> int:
        """The query heads that read the `global_kv_heads`."""
        return self.global_kv_heads * self.num_heads // self.kv_heads

    @property
    def projected_heads(self) -> int:
        """Queries, gates, keys and values."""
        return (2 if self.output_gate else 1) * self.num_heads + 2 * self.own_kv_heads

    @property
    def has_out_bias(self) -> bool:
        return self.bias if self.out_bias is None else self.out_bias

    @property
    def reads_prefix(self) -> bool:
        return self.window is None or self.global_kv_heads > 0  # a window looks back only

    def entries(self, length: int) -> int:
        """How many of `length` tokens the last one sees, in the heads that are not among the `global_heads`."""
        return length if self.window is None else min(length, self.sink_tokens + self.window)

    @property
    def maskable_heads(self) -> int:
        return self.num_heads

    def head_size(self, width: int) -> int:
        return self.head_dim or width // self.num_heads

    def qk_norm_sizes(self, width: int) -> tuple[int, int]:
        """The channels that the query's norm spans, and the key's."""
        head = self.head_size(width)
        return (self.num_heads * head, self.kv_heads * head) if self.qk_norm_across_heads else (head, head)

    def conflicts(self, width: int) -> Iterator[Problem]:
        if self.head_dim is None and width % self.num_heads:
            yield must_divide("num_heads", self.num_heads, "hidden_size", width, "hidden_size head_dim", "set head_dim")
        elif self.rope and ((rotated := self.rope.rotated(self.head_size(width))) % 2 or not rotated):
            what = "head size" if self.rope.fraction == 1 else "head size times rope.fraction, of at least 2"
            fields = "head_dim rope" if self.head_dim else "rope num_heads hidden_size head_dim"
            fix = "change head_dim" if self.rope.fraction == 1 else "change head_dim or rope.fraction"
            yield conflict(fields, f"rotary positions need an even {what}, not {rotated}", fix)
        if self.num_heads % self.kv_heads:
            yield must_divide("num_kv_heads", self.kv_heads, "num_heads", self.num_heads)
        if self.qk_norm_across_heads and not self.qk_norm:
            message = "qk_norm_across_heads changes the norms that qk_norm adds, but qk_norm is off"
            yield conflict("qk_norm_across_heads qk_norm", message, "set qk_norm: true")
        if self.sink_tokens and self.window is None:
            message = "sink_tokens needs a window, since attention without one already sees the first tokens"
            yield conflict("sink_tokens window", message, "set window, or remove sink_tokens")
        if self.global_kv_heads and self.window is None:
            message = "global_kv_heads needs a window, since without one every head already sees the whole sequence"
            yield conflict("global_kv_heads window", message, "set window, or remove global_kv_heads")
        elif self.global_kv_heads >= self.kv_heads:
            message = f"global_kv_heads must be below the number of key and value heads, which is {self.kv_heads}"
            fields = "global_kv_heads num_kv_heads" if self.num_kv_heads else "global_kv_heads num_heads"
            yield conflict(fields, message, "lower it; for every head to see the whole sequence, remove it and window")

    def parameters(self, width: int) -> int:
        head = self.head_size(width)
        qkv = linear_size(width, self.projected_heads * head, self.bias)
        q_norm, k_norm = self.qk_norm_sizes(width) if self.qk_norm else (0, 0)
        norms = q_norm + (k_norm if self.kv_from is None else 0)
        sinks = self.num_heads if self.sink_logits else 0
        return qkv + norms + sinks + linear_size(self.num_heads * head, width, self.has_out_bias)

    def flops(self, width: int, context: int) -> int:
        scores = self.global_heads * context + (self.num_heads - self.global_heads) * self.entries(context)
        return super().flops(width, context) + 4 * scores * self.head_size(width)

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        if self.kv_from is not None:
            return {}
        size = self.head_size(width)
        shape = self.kv_heads - self.global_kv_heads, self.entries(max_length), size
        entries = StateSpec(shape, "weights", token_axis=1, wraps=self.window is not None, ring_sinks=self.sink_tokens)
        state = {"keys": entries, "values": entries}
        if self.global_kv_heads:
            every_token = StateSpec((self.global_kv_heads, max_length, size), "weights", token_axis=1)
            state |= {"global_keys": every_token, "global_values": every_token}
        return state

    def spout_size(self, width: int) -> int:
        return 2 * self.own_kv_heads * self.head_size(width)
