"""The MLP, alone or as a stack of experts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from blockloom.specs.kinds import ExtSpec, MLPSpec
from blockloom.specs.kinds.feed_forward import FeedForwardSpec

from .contract import Block, Context, State, register_block
from .linear import Linear
from .ops import gated

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "tanh": torch.tanh,
}


class FeedForward(Block):
    """`down(act(up(x)))`. When gated, `up` holds the gate's rows and then those that they multiply."""

    def __init__(self, spec: FeedForwardSpec, width: int, eps: float, experts: int | None = None) -> None:
        super().__init__(spec, width, eps)
        self.up = Linear(width, (2 if spec.gated else 1) * spec.intermediate_size, spec.bias, experts=experts)
        self.down = Linear(spec.intermediate_size, width, spec.bias, experts=experts)

    def transform(self, x: Tensor, choices: Tensor | None = None) -> Tensor:
        activation = ACTIVATIONS[self.spec.activation]
        hidden = self.up(x, choices)
        if not self.spec.has_plain_activation:
            hidden = _adjusted(hidden, self.spec)
        hidden = gated(hidden, activation) if self.spec.gated else activation(hidden)
        if self.training:
            hidden = F.dropout(hidden, self.spec.dropout)
        return self.down(hidden, choices)


def _adjusted(hidden: Tensor, spec: FeedForwardSpec) -> Tensor:
    """The output of `up` after the spec's `activation_scale`, `limit` and `up_offset`."""
    gate, up = hidden.chunk(2, dim=-1) if spec.gated else (hidden, None)
    gate = gate * spec.activation_scale
    if spec.limit is not None:
        gate = gate.clamp(max=spec.limit)
    if up is None:
        return gate
    if spec.limit is not None:
        up = up.clamp(-spec.limit, spec.limit)
    return torch.cat([gate, up + spec.up_offset], dim=-1)


@register_block(MLPSpec)
@register_block(ExtSpec)
class MLP(FeedForward):
    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        return self.transform(x)
