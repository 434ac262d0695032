"""Mamba-2: for each head, `h = exp(step * A) * h + step * outer(b, u)` and `y = c . h + D * u`.

H is the number of heads, P their channels, G the groups of heads that share b and c, N the states of a channel.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockloom.specs.kinds import Mamba2Spec

from . import ops
from .contract import Context, State, register_block
from .convolved import Convolved, initial_dt_bias, uniform
from .linear import Linear
from .norm import Norm
from .ops import upcast


@register_block(Mamba2Spec)
class Mamba2(Convolved):
    """The rows of `in_proj` are the gate, u, b, c and the time step."""

    def __init__(self, spec: Mamba2Spec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        inner, conv_channels = spec.channels(width), spec.conv_channels(width)
        bc_size = spec.num_groups * spec.state_size
        self.in_proj_sizes = (inner, conv_channels, spec.num_heads)
        self.conv_sizes = (inner, bc_size, bc_size)
        self.in_proj = Linear(width, sum(self.in_proj_sizes), spec.bias)
        self.add_convolution(conv_channels, spec.conv_bias)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.empty(spec.num_heads)) for _ in range(3))
        groups = spec.num_groups if spec.grouped_norm else 1
        self.norm = nn.Identity() if spec.output_norm == "none" else Norm(inner, eps, groups=groups)
        self.out_proj = Linear(inner, width, spec.bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.dt_bias.copy_(initial_dt_bias(self.dt_bias))
        self.A_log.copy_(uniform(self.A_log, 1, 16).log())
        self.D.fill_(1)

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        spec = self.spec
        gate, ubc, dt = self.in_proj(x).split(self.in_proj_sizes, dim=-1)
        if scales := spec.projection_scales:
            u, b, c = ubc.split(self.conv_sizes, dim=-1)
            ubc = torch.cat([u * scales.u, b * scales.b, c * scales.c], dim=-1)
            gate, dt = gate * scales.gate, dt * scales.step
        u, b, c = self.convolve(ubc, state, context, spec.activation).split(self.conv_sizes, dim=-1)
        u = u.unflatten(-1, (spec.num_heads, -1))  # [B, T, H, P]
        b, c = b.unflatten(-1, (spec.num_groups, -1)), c.unflatten(-1, (spec.num_groups, -1))  # [B, T, G, N]
        step = F.softplus(upcast(dt) + self.dt_bias).clamp(spec.min_step, spec.max_step)  # [B, T, H]
        log_decay = -upcast(self.A_log).exp() * step
        # This recurrence is linear attention, with c as the query, b as the key and u as the value.
        y = ops.linear_attention(c, b, u, log_decay, step, state["ssm"], context.counts)
        y = (y + self.D.unsqueeze(-1) * u).flatten(2)
        gate = F.silu(upcast(gate))
        y = self.norm(y) * gate if spec.output_norm == "before_gate" else self.norm(y * gate)
        return self.out_proj(y.to(x.dtype))
