"""The spec of Kimi Delta Attention."""

from collections.abc import Mapping
from typing import Literal

from ..base import Activation, Size, linear_size
from ..block import BlockSpec, StateSpec, register_spec


@register_spec
class KDASpec(BlockSpec):
    """Kimi Delta Attention: as `gated_delta`, but each channel of a key has its own decay."""

    slot = "mixer"
    quantize_by_default = False  # a recurrence carries its rounding errors forward

    kind: Literal["kda"] = "kda"
    num_heads: Size
    """Heads, each with its own memory."""
    head_dim: Size = 128
    """The size of a query, a key and a value."""
    gate_rank: Size | None = None
    """The rank of the projections that give the decays and the output gate; `head_dim` if unset."""
    conv_size: Size = 4
    """The tokens that the convolution spans."""
    activation: Activation = "silu"
    """Applied after the convolution. The gate is always a sigmoid."""

    @property
    def channels(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def rank(self) -> int:
        return self.gate_rank or self.head_dim

    def parameters(self, width: int) -> int:
        return (
            linear_size(width, 3 * self.channels + self.num_heads + 2 * self.rank)
            + linear_size(self.conv_size, 3 * self.channels)
            + 2 * linear_size(self.rank, self.channels)
            + self.channels  # the time step's bias
            + self.num_heads  # A
            + self.head_dim  # the norm
            + linear_size(self.channels, width)
        )

    def flops(self, width: int, context: int) -> int:
        # Each entry of the memory is decayed, read by the key, written, and read by the query.
        return super().flops(width, context) + 7 * self.channels * self.head_dim

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        return {
            "conv": StateSpec((self.conv_size - 1, 3 * self.channels), "float32"),
            "memory": StateSpec((self.num_heads, self.head_dim, self.head_dim), "float32"),
        }
