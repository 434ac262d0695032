"""The spec of the gated short convolution."""

from collections.abc import Mapping
from typing import Literal

from ..base import Flag, Size, linear_size
from ..block import BlockSpec, StateSpec, register_spec


@register_spec
class ShortConvSpec(BlockSpec):
    """A causal convolution over a few tokens, with a linear gate before it and another after it."""

    slot = "mixer"

    kind: Literal["short_conv"] = "short_conv"
    conv_size: Size = 3
    """The tokens that the convolution spans."""
    bias: Flag = False
    """Biases on the convolution and on both projections."""

    def parameters(self, width: int) -> int:
        return 4 * linear_size(width, width, self.bias) + linear_size(self.conv_size, width, self.bias)

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        return {"conv": StateSpec((self.conv_size - 1, width), "float32")}
