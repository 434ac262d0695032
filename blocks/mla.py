"""Multi-head latent attention (DeepSeek-V2). `ops/latent_attention.py` has its equations and its shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockloom.specs.kinds import MLASpec

from . import ops
from .contract import Block, Context, State, register_block
from .linear import Linear
from .norm import Norm
from .ops.kernel_limits import has_latent_kernel
from .rope import apply_rope


@register_block(MLASpec)
class MLA(Block):
    """The rows of `kv_down` are the latent vector and then the shared key. Those of `kv_up` are ordered by head, and
    each head has its key and then its value.

    `kv_up` is a plain matrix, and so is never quantised, because decoding also multiplies by its transpose.
    """

    def __init__(self, spec: MLASpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        eps = spec.latent_norm_eps or eps
        self.q_down = Linear(width, spec.q_rank, spec.bias) if spec.q_rank else nn.Identity()
        self.q_norm = Norm(spec.q_rank, eps) if spec.q_rank else nn.Identity()
        self.q_proj = Linear(spec.q_rank or width, spec.num_heads * spec.key_size)
        self.kv_down = Linear(width, spec.entry_size, spec.bias)
        self.kv_norm = Norm(spec.kv_rank, eps)
        self.kv_up = nn.Parameter(torch.empty(spec.num_heads * (spec.head_dim + spec.value_size), spec.kv_rank))
        self.out = Linear(spec.num_heads * spec.value_size, width, spec.bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Keys and values start at about half the size of the normalised latent vector."""
        self.kv_up.copy_(torch.empty_like(self.kv_up, dtype=torch.float32).normal_(std=self.spec.kv_rank**-0.5 / 2))

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        spec, latents = self.spec, state["latents"]
        q = self.q_proj(self.q_norm(self.q_down(x))).unflatten(-1, (spec.num_heads, -1))
        entry = self.kv_down(x).unsqueeze(2)  # one head, which all queries read
        latent, shared_key = entry[..., : spec.kv_rank], entry[..., spec.kv_rank :]
        if spec.rope:
            q_rotated, shared_key = apply_rope(spec.rope, context.positions, q[..., spec.head_dim :], shared_key)
            q = torch.cat([q[..., : spec.head_dim], q_rotated], dim=-1)
        if spec.scale is not None:
            q = q * (spec.scale * spec.key_size**0.5)  # the ops divide by the square root of the key's size
        ops.store_tokens(latents, torch.cat([self.kv_norm(latent), shared_key], dim=-1), context.slots, context.counts)

        up, visible = self.kv_up.unflatten(0, (spec.num_heads, -1)), ops.Visible(context.kv_end, context.counts)
        dropout = spec.dropout if self.training else 0
        if context.head_mask is None and context.record.attentions is None:
            return self.out(ops.latent_attention(q, latents, up, context.kv_end, context.counts, dropout).flatten(2))

        keys, values = ops.expand_latents(q, latents, up, visible)
        weights = ops.attention_weights(q, keys, visible)
        if context.head_mask is not None:
            weights = weights * context.head_mask.to(weights.dtype)[:, None, None]
        if context.record.attentions is not None:
            context.record.attentions.append(weights)
        return self.out(ops.apply_weights(F.dropout(weights, dropout), values, visible).flatten(2))

    def reads_whole_cache(self, dtype: torch.dtype, device: torch.device) -> bool:
        spec = self.spec
        return not has_latent_kernel(spec.kv_rank, spec.rope_dim, max(spec.key_size, spec.value_size), dtype, device)

    def take_spout(self, vector: Tensor, state: State) -> None:
        state["latents"][:, 0, 0] = vector
