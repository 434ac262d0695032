"""Softmax attention over the static cache. H is the number of query heads, G of key heads, d their size."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from blockloom.specs.kinds import AttentionSpec, RopeSpec

from . import ops
from .contract import Block, Context, State, register_block
from .linear import Linear


@register_block(AttentionSpec)
class Attention(Block):
    def __init__(self, spec: AttentionSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        self.heads, self.kv_heads, self.head_size = spec.num_heads, spec.kv_heads, spec.head_size(width)
        self.qkv = Linear(width, (self.heads + 2 * self.kv_heads) * self.head_size, spec.bias)
        self.out = Linear(self.heads * self.head_size, width, spec.bias)

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        qk, v = self.qkv(x).unflatten(-1, (-1, self.head_size)).split([self.heads + self.kv_heads, self.kv_heads], 2)
        if self.spec.rope:
            qk = _rotate(qk, context.positions, self.spec.rope)
        q, k = qk.split([self.heads, self.kv_heads], dim=2)  # [B, T, H or G, d]
        keys, values = state["keys"], state["values"]  # [B, G, S, d]
        ops.store_entries(keys, values, k, v, context.slots, context.counts)
        dropout = self.spec.dropout if self.training else 0
        if dropout or context.head_mask is not None or context.record.attentions is not None:
            y = ops.apply_weights(self._weights(q, keys, context, dropout), values)
        else:
            y = ops.attention(q, keys, values, context.visible, context.counts)
        return self.out(y.flatten(2))

    def _weights(self, q: Tensor, keys: Tensor, context: Context, dropout: float) -> Tensor:
        weights = ops.attention_weights(q, keys, context.visible)  # [B, H, T, S]
        if context.head_mask is not None:
            weights = weights * context.head_mask.to(weights.dtype)[:, None, None]
        if context.record.attentions is not None:
            context.record.attentions.append(weights)
        return F.dropout(weights, dropout)

    def take_spout(self, vector: Tensor, state: State) -> None:
        key, value = vector.unflatten(-1, (2, self.kv_heads, self.head_size)).unbind(1)
        state["keys"][:, :, 0] = key
        state["values"][:, :, 0] = value


def rope_frequencies(rope: RopeSpec, head_size: int, device: torch.device | None = None) -> Tensor:
    """Radians per position, [d / 2], in float32 as the published models were trained."""
    frequencies = 1 / rope.theta ** (torch.arange(0, head_size, 2, dtype=torch.float32, device=device) / head_size)
    if (scaling := rope.scaling) is None:
        return frequencies
    if scaling.type == "linear":
        return frequencies / scaling.factor
    turns = frequencies * (scaling.original_length / math.tau)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))


def _rotate(x: Tensor, positions: Tensor, rope: RopeSpec) -> Tensor:
    angles = positions[:, :, None, None] * rope_frequencies(rope, x.shape[-1], x.device)  # [B, T, 1, d / 2]
    cos, sin = torch.stack([angles.cos(), angles.sin()])  # stacked, so that a compiler computes them once for all heads
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
