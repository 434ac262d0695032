"""Kimi Delta Attention: Gated DeltaNet's memory, in which each channel of the keys decays at a rate of its own.

H is the number of heads, and N the size of each.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockloom.specs.kinds import KDASpec

from . import ops
from .contract import Context, State, register_block
from .convolved import Convolved, initial_dt_bias, uniform
from .linear import Linear
from .norm import Norm
from .ops import upcast


@register_block(KDASpec)
class KDA(Convolved):
    """The rows of `in_proj` are q, k, v, beta, and the low-rank inputs of `dt_proj` and of `gate_proj`."""

    def __init__(self, spec: KDASpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        self.in_proj_sizes = (3 * spec.channels, spec.num_heads, spec.rank, spec.rank)
        self.in_proj = Linear(width, sum(self.in_proj_sizes))
        self.add_convolution(3 * spec.channels, bias=False)
        self.dt_proj, self.gate_proj = (Linear(spec.rank, spec.channels) for _ in range(2))
        self.dt_bias, self.A_log = (nn.Parameter(torch.empty(size)) for size in (spec.channels, spec.num_heads))
        self.norm = Norm(spec.head_dim, eps)
        self.out_proj = Linear(spec.channels, width)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.dt_bias.copy_(initial_dt_bias(self.dt_bias))
        self.A_log.copy_(uniform(self.A_log, 1, 16).log())

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        spec, by_head = self.spec, (self.spec.num_heads, -1)
        qkv, beta, dt, gate = self.in_proj(x).split(self.in_proj_sizes, dim=-1)
        q, k, v = self.convolve(qkv, state, context, spec.activation).unflatten(-1, (3, *by_head)).unbind(2)
        step = F.softplus(upcast(self.dt_proj(dt)) + self.dt_bias).unflatten(-1, by_head)
        log_decay = -upcast(self.A_log).exp().unsqueeze(-1) * step
        y = ops.gated_delta_rule(q, k, v, log_decay, upcast(beta).sigmoid(), state["memory"], context.counts)
        y = self.norm(y).flatten(2) * upcast(self.gate_proj(gate)).sigmoid()
        return self.out_proj(y.to(x.dtype))
