"""Gated DeltaNet: each head's memory decays, then moves a share `beta` of the way to recalling v for the key k.

H is the number of value heads, P their size, G the number of query and key heads, N their size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockloom.specs.kinds import GatedDeltaSpec

from . import ops
from .contract import Context, State, register_block
from .convolved import Convolved, fresh_step_bias, uniform
from .linear import Linear
from .mlp import ACTIVATIONS
from .norm import Norm
from .ops import widen

_LENGTH_EPS = 1e-6  # added to the squared length of a query or key; part of the method, and not a norm's setting


@register_block(GatedDeltaSpec)
class GatedDelta(Convolved):
    """The rows of `in_proj` are q, k, v and the gate for each key head in turn; then, likewise, beta and the time step.

    The convolution's channels are all of q, then all of k, then all of v.
    """

    def __init__(self, spec: GatedDeltaSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        keys, values = spec.key_heads * spec.head_dim, spec.channels // spec.key_heads
        self.projected = (spec.conv_channels + spec.channels, 2 * spec.num_heads)
        self.per_key_head, self.convolved = (spec.head_dim, spec.head_dim, values, values), (keys, keys, spec.channels)
        self.in_proj = Linear(width, sum(self.projected))
        self.add_convolution(spec.conv_channels, bias=False)
        self.dt_bias, self.A_log = (nn.Parameter(torch.empty(spec.num_heads)) for _ in range(2))
        self.norm = Norm(spec.value_size, eps)
        self.out_proj = Linear(spec.channels, width)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.dt_bias.copy_(fresh_step_bias(self.dt_bias))
        self.A_log.copy_(uniform(self.A_log, 1, 16).log())

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        spec, by_head, by_key_head = self.spec, (self.spec.num_heads, -1), (self.spec.key_heads, -1)
        vectors, scalars = (part.unflatten(-1, by_key_head) for part in self.in_proj(x).split(self.projected, dim=-1))
        *qkv, gate = (part.flatten(2) for part in vectors.split(self.per_key_head, dim=-1))
        beta, dt = (part.flatten(2) for part in widen(scalars).chunk(2, dim=-1))  # [B, T, H]
        mixed = ACTIVATIONS[spec.activation](self.convolve(torch.cat(qkv, dim=-1), state, context))
        q, k, v = mixed.split(self.convolved, dim=-1)
        q, k = _unit(q.unflatten(-1, by_key_head)) * spec.head_dim**-0.5, _unit(k.unflatten(-1, by_key_head))
        log_decay = -widen(self.A_log).exp() * F.softplus(dt + self.dt_bias)
        y = ops.linear_attention(
            q, k, v.unflatten(-1, by_head), log_decay, beta.sigmoid(), state["memory"], context.counts, delta=True
        )
        return self.out_proj((self.norm(y).flatten(2) * F.silu(widen(gate))).to(x.dtype))


def _unit(x: Tensor) -> Tensor:
    x = widen(x)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _LENGTH_EPS)
