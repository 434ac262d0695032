"""The spec of Gated DeltaNet's linear attention."""

from collections.abc import Iterator, Mapping
from typing import Literal

from ..base import Activation, Flag, Positive, Size, linear_size, omitted_at
from ..block import BlockSpec, StateSpec, register_spec
from ..problems import Problem, must_divide


@register_spec
class GatedDeltaSpec(BlockSpec):
    """A causal convolution, then a decaying memory written by the delta rule, normalised and gated."""

    slot = "mixer"
    quantize_by_default = False  # a recurrence carries its rounding errors forward

    kind: Literal["gated_delta"] = "gated_delta"
    num_heads: Size
    """Value heads, each with its own memory."""
    num_key_heads: Size | None = None
    """Query and key heads, which must divide `num_heads`: as many if unset."""
    head_dim: Size = 128
    """The size of a query or a key."""
    value_dim: Size | None = None
    """The size of a value; `head_dim` if unset."""
    conv_size: Size = 4
    """The tokens that the convolution spans."""
    activation: Activation = "silu"
    """Applied after the convolution. The gate is always SiLU."""
    negative_eigenvalues: Flag = omitted_at(False)
    """Let the writing rate `beta` reach 2 in place of 1, so that a token can flip the sign of what a key recalls."""
    output_norm_eps: Positive | None = omitted_at(None)
    """Added to the variance in the norm of the heads' outputs; `norm.eps` if unset."""

    @property
    def key_heads(self) -> int:
        return self.num_key_heads or self.num_heads

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def channels(self) -> int:
        return self.num_heads * self.value_size

    @property
    def conv_channels(self) -> int:
        """The convolution takes the queries, keys and values."""
        return 2 * self.key_heads * self.head_dim + self.channels

    def conflicts(self, width: int) -> Iterator[Problem]:
        if self.num_heads % self.key_heads:
            yield must_divide("num_key_heads", self.key_heads, "num_heads", self.num_heads)

    def parameters(self, width: int) -> int:
        return (
            linear_size(width, self.conv_channels + self.channels + 2 * self.num_heads)
            + linear_size(self.conv_size, self.conv_channels)
            + 2 * self.num_heads  # the time step's bias and A
            + self.value_size  # the norm
            + linear_size(self.channels, width)
        )

    def flops(self, width: int, context: int) -> int:
        # Each entry of the memory is decayed, read by the key, written, and read by the query.
        return super().flops(width, context) + 7 * self.channels * self.head_dim

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        return {
            "conv": StateSpec((self.conv_size - 1, self.conv_channels), "float32"),
            "memory": StateSpec((self.num_heads, self.head_dim, self.value_size), "float32"),
        }
