"""Gated DeltaNet: each head's memory decays, and then what it recalls for the key k moves towards v at the rate `beta`.

H is the number of value heads, P their size, G the number of query and key heads, N their size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockloom.specs.kinds import GatedDeltaSpec

from . import ops
from .contract import Context, State, register_block
from .convolved import Convolved, initial_dt_bias, uniform
from .linear import Linear
from .norm import Norm
from .ops import upcast


@register_block(GatedDeltaSpec)
class GatedDelta(Convolved):
    """The rows of `in_proj` are in two sections, and each is ordered by key head.

    The first holds each key head's q, k, v and gate, and the second its beta and time step. The convolution's channels
    are all of q, then all of k, then all of v.
    """

    def __init__(self, spec: GatedDeltaSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        values_per_key_head = spec.channels // spec.key_heads
        self.in_proj_sizes = (spec.conv_channels + spec.channels, 2 * spec.num_heads)
        self.key_head_sizes = (spec.head_dim, spec.head_dim, values_per_key_head, values_per_key_head)
        self.in_proj = Linear(width, sum(self.in_proj_sizes))
        self.add_convolution(spec.conv_channels, bias=False)
        self.dt_bias, self.A_log = (nn.Parameter(torch.empty(spec.num_heads)) for _ in range(2))
        self.norm = Norm(spec.value_size, spec.output_norm_eps or eps)
        self.out_proj = Linear(spec.channels, width)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.dt_bias.copy_(initial_dt_bias(self.dt_bias))
        self.A_log.copy_(uniform(self.A_log, 1, 16).log())

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        spec = self.spec
        by_key_head, by_value_head = (spec.key_heads, -1), (spec.num_heads, -1)
        vectors, scalars = self.in_proj(x).split(self.in_proj_sizes, dim=-1)
        q, k, v, gate = vectors.unflatten(-1, by_key_head).split(self.key_head_sizes, dim=-1)  # [B, T, G, ...]
        beta, dt = upcast(scalars).unflatten(-1, by_key_head).chunk(2, dim=-1)  # [B, T, G, H / G]

        window, activation = state["conv"], ops.ACTIVATIONS[spec.activation]
        q, k, v = ops.causal_conv_of_pieces((q, k, v), self.conv_weight, None, window, context.counts, activation)
        q, k = q.unflatten(-1, by_key_head), k.unflatten(-1, by_key_head)  # [B, T, G, N]
        v = v.unflatten(-1, by_value_head)  # [B, T, H, P]

        rate = beta.flatten(2).sigmoid()  # [B, T, H]
        if spec.negative_eigenvalues:
            rate = 2 * rate
        log_decay = -upcast(self.A_log).exp() * F.softplus(dt.flatten(2) + self.dt_bias)
        y = ops.gated_delta_rule(q, k, v, log_decay, rate, state["memory"], context.counts)
        y = self.norm(y).flatten(2) * F.silu(upcast(gate)).flatten(2)
        return self.out_proj(y.to(x.dtype))
