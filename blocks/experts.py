"""Routed feed-forward blocks. E is the number of experts, k those that a token visits."""

import torch
from torch import Tensor

from blockloom.specs.kinds import MoESpec, RoutedSpec, SwitchSpec

from .contract import Context, Routing, State, register_block
from .linear import Linear
from .mlp import FeedForward
from .ops import widen


class Routed(FeedForward):
    """Stacked experts behind a softmax router."""

    def __init__(self, spec: RoutedSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps, experts=spec.num_experts)
        self.router = Linear(width, spec.num_experts, spec.router_bias, precise=True)

    def route(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The probabilities and indices, both [B, T, k], of each token's likeliest experts."""
        spec = self.spec
        if self.training and spec.router_jitter:
            x = x * torch.empty_like(x).uniform_(1 - spec.router_jitter, 1 + spec.router_jitter)
        logits = self._rounded(self.router(self._rounded(x)))
        choices = _top_k(logits.detach(), spec.experts_per_token)
        if context.record.routings is not None:
            context.record.routings.append(Routing(spec, logits, choices))
        return logits.softmax(-1).gather(-1, choices), choices

    def _rounded(self, x: Tensor) -> Tensor:
        dtype = getattr(torch, self.spec.router_dtype)
        return widen(x if dtype == torch.float32 else x.to(dtype))


def _top_k(scores: Tensor, k: int) -> Tensor:
    """The indices of the k largest scores, the lowest first among equals. Unlike `topk`, it fuses when compiled."""
    index = torch.arange(scores.shape[-1], device=scores.device)
    found = [scores.argmax(-1, keepdim=True)]
    while len(found) < k:
        scores = scores.masked_fill(index == found[-1], -torch.inf)
        found.append(scores.argmax(-1, keepdim=True))
    return torch.cat(found, dim=-1)


@register_block(MoESpec)
class MoE(Routed):
    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        weights, choices = self.route(x, context)
        if self.spec.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        y = self.transform(x.unsqueeze(2), choices.masked_fill(~context.mask.unsqueeze(-1), -1))  # [B, T, k, W]
        return (y * weights.unsqueeze(-1)).sum(2).to(x.dtype)


@register_block(SwitchSpec)
class Switch(Routed):
    def __init__(self, spec: SwitchSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        self.bypass = Linear(width, width) if spec.soft_bypass else None

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        weight, choice = self.route(x, context)  # [B, T, 1]
        served = context.mask.unsqueeze(-1)
        if self.spec.expert_capacity:
            served = served & self._within_capacity(choice, state["load"], context.in_prompt.unsqueeze(-1))
        y = self.transform(x.unsqueeze(2), choice.masked_fill(~served, -1)).squeeze(2)
        y = (weight * torch.where(served, y, x if self.spec.overflow == "identity" else 0)).to(x.dtype)
        return y if self.bypass is None else y + torch.tanh(self.bypass(x))

    def _within_capacity(self, choice: Tensor, load: Tensor, counted: Tensor) -> Tensor:
        """Whether each token finds room. `load` [B, E] counts the tokens that have asked for each expert."""
        asks = ((choice == torch.arange(load.shape[-1], device=load.device)) & counted).long()  # [B, T, E]
        queue = load.unsqueeze(1) + (asks.cumsum(1) if asks.shape[1] > 1 else asks)
        load.copy_(queue[:, -1])
        return (queue.gather(-1, choice) <= self.spec.expert_capacity) | ~counted
