"""What the blocks that start with a causal convolution share."""

import math

import torch
from torch import Tensor, nn

from . import ops
from .contract import Block, Context, State
from .ops import ACTIVATIONS

_INITIAL_STEPS = (1e-3, 1e-1)  # the range of time steps at initialisation, from the Mamba paper


class Convolved(Block):
    """A block with a depthwise convolution over `spec.conv_size` tokens, whose window is its state `conv`."""

    def add_convolution(self, channels: int, bias: bool) -> None:
        self.conv_weight = nn.Parameter(torch.empty(self.spec.conv_size, channels))
        self.conv_bias = nn.Parameter(torch.empty(channels)) if bias else None

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound = self.spec.conv_size**-0.5
        self.conv_weight.copy_(uniform(self.conv_weight, -bound, bound))
        if self.conv_bias is not None:
            self.conv_bias.zero_()

    def convolve(self, x: Tensor, state: State, context: Context, activation: str | None = None) -> Tensor:
        function = None if activation is None else ACTIVATIONS[activation]
        return ops.causal_conv(x, self.conv_weight, self.conv_bias, state["conv"], context.counts, function)


def uniform(like: Tensor, low: float, high: float) -> Tensor:
    """Drawn in float32, so that a seed gives the same model in every dtype."""
    return torch.empty_like(like, dtype=torch.float32).uniform_(low, high)


def initial_dt_bias(like: Tensor) -> Tensor:
    """Biases whose softplus is log-uniform over the range of initial time steps."""
    low, high = _INITIAL_STEPS
    return uniform(like, math.log(low), math.log(high)).exp().expm1().log()
