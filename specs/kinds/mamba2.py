"""The spec of Mamba-2's state-space block."""

from collections.abc import Iterator, Mapping
from typing import Literal

from ..base import Activation, Flag, Frozen, Positive, Size, Weight, linear_size, omitted_at
from ..block import BlockSpec, StateSpec, register_spec
from ..problems import Problem, conflict, must_divide


class ProjectionScales(Frozen):
    """Constants that multiply the parts of Mamba-2's input projection, as in Falcon-H1."""

    gate: Positive = 1.0
    """Multiplies the gate."""
    u: Positive = 1.0
    """Multiplies the input of the recurrence, before the convolution."""
    b: Positive = 1.0
    """Multiplies B, before the convolution."""
    c: Positive = 1.0
    """Multiplies C, before the convolution."""
    step: Positive = 1.0
    """Multiplies the time step, before its bias."""


@register_spec
class Mamba2Spec(BlockSpec):
    """A causal convolution, then a state-space recurrence with one decay for each head, gated and normalised."""

    slot = "mixer"
    quantize_by_default = False  # a recurrence carries its rounding errors forward

    kind: Literal["mamba2"] = "mamba2"
    num_heads: Size
    """Heads, each with its own decay and time step."""
    head_dim: Size | None = None
    """The channels of a head; `expand * hidden_size / num_heads` if unset."""
    expand: Size = 2
    """Channels, as a multiple of `hidden_size`, if `head_dim` is unset."""
    num_groups: Size = 1
    """Groups of heads that share their B and C. It must divide `num_heads`."""
    state_size: Size = 128
    """Recurrent states for each channel."""
    conv_size: Size = 4
    """The tokens that the convolution spans."""
    grouped_norm: Flag = True
    """Normalise each group's channels on their own, and not all channels together."""
    min_step: Weight = 0.0
    """The least time step, after its softplus."""
    max_step: Positive | None = None
    """The greatest time step; no limit if unset."""
    activation: Activation = "silu"
    """Applied after the convolution. The gate is always SiLU."""
    conv_bias: Flag = True
    """A bias on the convolution."""
    bias: Flag = False
    """Biases on the input and output projections."""
    output_norm: Literal["after_gate", "before_gate", "none"] = omitted_at("after_gate")
    """The output is `norm(y * silu(gate))`, `norm(y) * silu(gate)`, or `y * silu(gate)`."""
    projection_scales: ProjectionScales | None = omitted_at(None)
    """Constants that multiply the parts of the input projection."""

    def head_size(self, width: int) -> int:
        return self.head_dim or self.expand * width // self.num_heads

    def channels(self, width: int) -> int:
        return self.num_heads * self.head_size(width)

    def conv_channels(self, width: int) -> int:
        """The convolution takes the input, B and C."""
        return self.channels(width) + 2 * self.num_groups * self.state_size

    def conflicts(self, width: int) -> Iterator[Problem]:
        if self.head_dim is None and (channels := self.expand * width) % self.num_heads:
            fields = "expand hidden_size head_dim"
            yield must_divide("num_heads", self.num_heads, "expand * hidden_size", channels, fields, "set head_dim")
        if self.num_heads % self.num_groups:
            yield must_divide("num_groups", self.num_groups, "num_heads", self.num_heads)
        if self.max_step is not None and self.max_step < self.min_step:
            message = f"max_step ({self.max_step}) is below min_step ({self.min_step})"
            yield conflict("max_step min_step", message, "swap them")

    def parameters(self, width: int) -> int:
        inner, conv_channels = self.channels(width), self.conv_channels(width)
        return (
            linear_size(width, inner + conv_channels + self.num_heads, self.bias)
            + linear_size(self.conv_size, conv_channels, self.conv_bias)
            + 3 * self.num_heads  # the time step's bias, A and D
            + (0 if self.output_norm == "none" else inner)
            + linear_size(inner, width, self.bias)
        )

    def flops(self, width: int, context: int) -> int:
        # Each state is decayed, written and read.
        return super().flops(width, context) + 5 * self.channels(width) * self.state_size

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        return {
            "conv": StateSpec((self.conv_size - 1, self.conv_channels(width)), "float32"),
            "ssm": StateSpec((self.num_heads, self.state_size, self.head_size(width)), "float32"),
        }
