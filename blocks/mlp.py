"""The MLP, alone or as a stack of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from blockloom.specs.kinds import ExtSpec, MLPSpec
from blockloom.specs.kinds.feed_forward import FeedForwardSpec

from .contract import Block, Context, State, register_block
from .linear import Linear, with_epilogue
from .ops import Epilogue


class FeedForward(Block):
    """`down(act(up(x)))`. When gated, `up` holds the gate's rows and then those that they multiply."""

    def __init__(self, spec: FeedForwardSpec, width: int, eps: float, experts: int | None = None) -> None:
        super().__init__(spec, width, eps)
        self.up = Linear(width, (2 if spec.gated else 1) * spec.intermediate_size, spec.bias, experts=experts)
        self.down = Linear(spec.intermediate_size, width, spec.bias, experts=experts)

    def transform(self, x: Tensor, choices: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        activation = Epilogue(self.spec.activation, self.spec.gated)
        if self.spec.has_plain_activation:
            hidden = with_epilogue(self.up, x, choices, activation)
        else:
            hidden = activation.apply(_adjusted(self.up(x, choices), self.spec))
        if self.training:
            hidden = F.dropout(hidden, self.spec.dropout)
        return with_epilogue(self.down, hidden, choices, Epilogue(residual=residual))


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
