"""Routed feed-forward blocks. E is the number of experts, k those that a token visits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockloom.specs.kinds import MoESpec, RoutedSpec, SwitchSpec

from .contract import Context, Routing, State, register_block
from .exact import KeepsFloat32
from .linear import Float32Linear, Linear
from .mlp import FeedForward
from .ops import top_k, upcast


class Routed(FeedForward):
    """Stacked experts behind a router."""

    def __init__(self, spec: RoutedSpec, width: int, eps: float) -> None:
        super().__init__(spec, spec.expert_width(width), eps, experts=spec.num_experts)
        linear = Float32Linear if spec.has_float32_router else Linear
        self.router = linear(width, spec.num_experts, spec.router_bias, precise=True)

    def route(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The router's logits [B, T, E], and the experts [B, T, k] that each token visits."""
        spec = self.spec
        if self.training and spec.router_jitter:
            x = x * torch.empty_like(x).uniform_(1 - spec.router_jitter, 1 + spec.router_jitter)
        logits = self._rounded(self.router(self._rounded(x)))
        choices = top_k(self.preferences(logits.detach()), spec.experts_per_token)
        if context.record.routings is not None:
            context.record.routings.append(Routing(spec, logits, choices))
        return logits, choices

    def preferences(self, logits: Tensor) -> Tensor:
        """The values by which the experts are ranked."""
        return logits

    def _rounded(self, x: Tensor) -> Tensor:
        dtype = getattr(torch, self.spec.router_dtype)
        if dtype.itemsize == 2 and torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            return _rounded_in_graph(upcast(x), dtype)
        return upcast(x if dtype == torch.float32 else x.to(dtype))


def _rounded_in_graph(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x rounded to a 16-bit dtype, in float32. Inductor drops a cast there and back unless its bits are read."""
    exact = x.detach()
    magnitude = (exact.to(dtype).view(torch.int16) & 0x7FFF).view(dtype).float()
    return (x - exact).float() + magnitude.copysign(exact.float())  # the zero carries the gradient


def _pick(scores: Tensor, choices: Tensor) -> Tensor:
    """A gather along the last axis. Training avoids `torch.gather`, whose backward pass Inductor can miscompile."""
    if not scores.requires_grad:
        return scores.gather(-1, choices)
    chosen = choices.unsqueeze(-1) == torch.arange(scores.shape[-1], device=scores.device)  # [B, T, k, E]
    return torch.where(chosen, scores.unsqueeze(-2), 0).sum(-1)


@register_block(MoESpec)
class MoE(Routed, KeepsFloat32):
    float32_buffers = ("selection_bias",)  # its small differences decide the routes
    selection_bias: Tensor | None

    def __init__(self, spec: MoESpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        self.register_buffer("selection_bias", torch.empty(spec.num_experts) if spec.selection_bias else None)
        latent, shared = spec.latent_size, spec.shared_expert
        self.to_latent = Linear(width, latent, spec.shared_bias) if latent else nn.Identity()
        self.from_latent = Linear(latent, width, spec.shared_bias) if latent else nn.Identity()
        self.shared = FeedForward(shared, width, eps) if shared else None
        self.shared_gate = Linear(width, 1, precise=True) if spec.shared_gate else None

    def reset_parameters(self) -> None:
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        logits, choices = self.route(x, context)
        visits = choices.masked_fill(~context.mask.unsqueeze(-1), -1)
        y = self.transform(self.to_latent(x).unsqueeze(2), visits)  # [B, T, k, W]
        y = self.from_latent((y * self._weights(logits, choices).unsqueeze(-1)).sum(2).to(x.dtype))
        if self.shared is None:
            return y
        shared = self.shared.transform(x)
        return y + (shared if self.shared_gate is None else self.shared_gate(x).sigmoid() * shared)

    def preferences(self, logits: Tensor) -> Tensor:
        spec = self.spec
        limited = (spec.top_groups or spec.expert_groups) < spec.expert_groups
        if self.selection_bias is None and not limited:
            return logits  # they rank as the scores do, and don't tie where the scores saturate
        scores = self._scores(logits) if self.selection_bias is None else self._scores(logits) + self.selection_bias
        if not limited:
            return scores
        grouped = scores.unflatten(-1, (spec.expert_groups, -1))
        group_scores = grouped.gather(-1, top_k(grouped, min(2, grouped.shape[-1]))).sum(-1)  # [B, T, groups]
        group = torch.arange(spec.expert_groups, device=logits.device).unsqueeze(-1)
        kept = (group == top_k(group_scores, spec.top_groups).unsqueeze(-2)).any(-1, keepdim=True)
        return grouped.masked_fill(~kept, -torch.inf).flatten(-2)

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.spec.scores_by_sigmoid else logits.softmax(-1)

    def _weights(self, logits: Tensor, choices: Tensor) -> Tensor:
        if not self.spec.renormalize:
            return _pick(self._scores(logits), choices) * self.spec.routed_scale
        chosen = _pick(logits, choices)  # through logarithms, since the scores' sum may underflow
        return (F.logsigmoid(chosen) if self.spec.scores_by_sigmoid else chosen).softmax(-1) * self.spec.routed_scale


@register_block(SwitchSpec)
class Switch(Routed):
    def __init__(self, spec: SwitchSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        self.bypass = Linear(width, width) if spec.soft_bypass else None

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        logits, choice = self.route(x, context)
        weight = _pick(logits.softmax(-1), choice)  # [B, T, 1]
        served = context.mask.unsqueeze(-1)
        if self.spec.expert_capacity:
            served = served & self._within_capacity(choice, state["load"], context.in_prompt.unsqueeze(-1))
        y = self.transform(x.unsqueeze(2), choice.masked_fill(~served, -1)).squeeze(2)
        y = (weight * torch.where(served, y, x if self.spec.overflow == "identity" else 0)).to(x.dtype)
        return y if self.bypass is None else y + torch.tanh(self.bypass(x))

    def _within_capacity(self, choice: Tensor, load: Tensor, counted: Tensor) -> Tensor:
        """Whether each token's expert has room for it. `load` [B, E] counts the tokens routed to each so far."""
        asks = ((choice == torch.arange(load.shape[-1], device=load.device)) & counted).long()  # [B, T, E]
        queue = load.unsqueeze(1) + (asks.cumsum(1) if asks.shape[1] > 1 else asks)
        load.copy_(queue[:, -1])
        return (queue.gather(-1, choice) <= self.spec.expert_capacity) | ~counted
