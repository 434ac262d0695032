"""Softmax attention over the static cache. H is the number of query heads, G of key heads, d their size."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockloom.specs.kinds import AttentionSpec

from . import ops
from .contract import Block, Context, State, register_block
from .linear import Linear
from .norm import Norm
from .ops.dispatch import fuses_on_cpu
from .ops.kernel_limits import has_attention_kernel
from .rope import apply_rope
from .window import Ring

_KV = tuple[Tensor, Tensor] | None  # this call's keys and values [B, T, G, d]; None if they are another layer's
_Attended = tuple[Tensor, Tensor | None]  # the values [B, T, H, d], and the weights if the caller records them


class _Entries(NamedTuple):
    """What queries attend to."""

    keys: Tensor  # [B, G, S, d]
    values: Tensor
    visible: ops.Visible
    ring: Ring | None  # the window, if `visible` applies one


@register_block(AttentionSpec)
class Attention(Block):
    """The rows of `qkv` are the queries, keys and values. With an output gate, a head's gate follows its query."""

    def __init__(self, spec: AttentionSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        self.heads, self.kv_heads, self.head_size = spec.num_heads, spec.kv_heads, spec.head_size(width)
        self.qkv = Linear(width, spec.projected_heads * self.head_size, spec.bias)
        has_norms = spec.qk_norm, spec.qk_norm and spec.kv_from is None
        self.q_norm, self.k_norm = (
            Norm(size, eps, zero_centered=spec.qk_norm_zero_centered) if has_norm else nn.Identity()
            for size, has_norm in zip(spec.qk_norm_sizes(width), has_norms, strict=True)
        )
        self.sink_logits = nn.Parameter(torch.empty(self.heads)) if spec.sink_logits else None
        self.out = Linear(self.heads * self.head_size, width, spec.has_out_bias)

    def reset_parameters(self) -> None:
        if self.sink_logits is not None:
            nn.init.zeros_(self.sink_logits)

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        spec, size = self.spec, self.head_size
        q, kv = self.qkv(x).unflatten(-1, (-1, size)), None  # [B, T, H, d]
        if spec.kv_from is None:
            q, k, v = q.split([q.shape[2] - 2 * self.kv_heads, self.kv_heads, self.kv_heads], dim=2)
        if spec.output_gate:
            q, gate = q.unflatten(2, (-1, 2)).unbind(3)
        q = self._normalize(self.q_norm, q)
        if spec.kv_from is None:
            k = self._normalize(self.k_norm, k)
            if spec.rope:
                q, k = apply_rope(spec.rope, context.positions, q, k)
            kv = k, v
        elif spec.rope:
            (q,) = apply_rope(spec.rope, context.positions, q)
        if spec.scale is not None:
            q = q * (spec.scale * size**0.5)  # the ops divide by the square root of the head size
        if spec.global_kv_heads:
            y, weights = self._attend_by_head(q, kv, state, context)
        else:
            y, weights = self._attend(q, kv, state, context)
        if context.record.attentions is not None and weights is not None:
            context.record.attentions.append(weights)
        return self.out((y * gate.sigmoid() if spec.output_gate else y).flatten(2))

    def _normalize(self, norm: nn.Module, x: Tensor) -> Tensor:
        return norm(x.flatten(2)).view(x.shape) if self.spec.qk_norm_across_heads else norm(x)

    def _attend_by_head(self, q: Tensor, kv: _KV, state: State, context: Context) -> _Attended:
        """The global heads attend over a cache of every token, and the other heads over the window's."""
        spec, first_local = self.spec, self.spec.global_heads
        q_global, q_local = q.split([first_local, self.heads - first_local], dim=2)
        first = spec.global_kv_heads
        kv_global = kv and (kv[0][:, :, :first], kv[1][:, :, :first])
        kv_local = kv and (kv[0][:, :, first:], kv[1][:, :, first:])
        y_global, weights_global = self._attend(q_global, kv_global, state, context, group="global_")
        y_local, weights_local = self._attend(q_local, kv_local, state, context, first_head=first_local)
        y = torch.cat([y_global, y_local], dim=2)
        if weights_global is None or weights_local is None:
            return y, None
        # The global heads' weights cover every real token. Those of the window may go on, with columns for pads.
        weights_local = F.pad(weights_local, (0, weights_global.shape[-1] - weights_local.shape[-1]))
        return y, torch.cat([weights_global, weights_local], dim=1)

    def _attend(
        self, q: Tensor, kv: _KV, state: State, context: Context, group: str = "", first_head: int = 0
    ) -> _Attended:
        """`q` holds the block's heads from `first_head` on. `group` begins the names of their state."""
        spec = self.spec
        dropout = spec.dropout if self.training else 0
        needs_weights = context.head_mask is not None or context.record.attentions is not None
        heads = slice(first_head, first_head + q.shape[2])
        softmax = ops.Softmax(spec.score_cap, None if self.sink_logits is None else self.sink_logits[heads])
        # Layers that share keys and values read them from the cache, unless the cache may not keep them all.
        bypasses_cache = not context.advances or (spec.window is not None and (needs_weights or q.shape[1] != 1))
        if spec.kv_from is not None and bypasses_cache:
            entries = context.record.shared_kv[spec.kv_from, group]
        else:
            cached, windowed = (state[f"{group}keys"], state[f"{group}values"]), bool(spec.window) and not group
            entries = self._entries(q, kv, *cached, context, windowed, needs_weights)
        if self.lends_kv_as is not None and bypasses_cache:
            context.record.shared_kv[self.lends_kv_as, group] = entries
        keys, values, visible, ring = entries
        if not needs_weights:
            window = ring.window if ring else None
            return ops.attention(q, keys, values, *visible, softmax=softmax, dropout=dropout, window=window), None

        weights = ops.attention_weights(q, keys, visible, softmax)  # [B, H, T, entries]
        if context.head_mask is not None:
            weights = weights * context.head_mask.to(weights.dtype)[heads, None, None]
        y = ops.apply_weights(F.dropout(weights, dropout), values, visible)
        if context.record.attentions is None:
            return y, None
        return y, weights if ring is None else ring.weights_by_token(weights, context)

    def _entries(
        self, q: Tensor, kv: _KV, keys: Tensor, values: Tensor, context: Context, windowed: bool, needs_weights: bool
    ) -> _Entries:
        """Store `kv` in the cache, which is `keys` and `values`, and return what the queries attend to."""
        ring = Ring(keys.shape[2], self.spec.sink_tokens) if windowed else None
        if kv is not None and _can_skip_cache(q, context):
            keys, values = kv[0].to(keys.dtype).transpose(1, 2), kv[1].to(values.dtype).transpose(1, 2)
            visible = ops.Visible(context.kv_end, context.counts) if ring is None else ring.visible(context)
            return _Entries(keys, values, visible, ring)
        if ring is None:
            slots, kv_end = context.slots, context.kv_end
        elif not needs_weights and (q.shape[1] == 1 or ring.size < self.spec.sink_tokens + self.spec.window):
            # No entry that a token needs is overwritten: it is the only token, or the cache is too short to wrap.
            # So each sees all that is stored up to itself, in whatever order, and the cache is read in place.
            tokens = context.lengths.unsqueeze(1) + torch.arange(q.shape[1], device=q.device)
            slots = ring.slots(tokens) if q.shape[1] == 1 else tokens % ring.size  # only pads pass the end
            kv_end = (tokens + 1).clamp(max=ring.size)
        else:
            assert kv is not None
            keys, values = ring.append(keys, kv[0], context), ring.append(values, kv[1], context)
            return _Entries(keys, values, ring.visible(context), ring)
        if kv is not None:
            ops.store_entries(keys, values, *kv, slots, context.counts)
        return _Entries(keys, values, ops.Visible(kv_end, context.counts), None)

    def reads_whole_cache(self, dtype: torch.dtype, device: torch.device) -> bool:
        return not has_attention_kernel(self.head_size, dtype, device)

    def take_spout(self, vector: Tensor, state: State) -> None:
        key, value = vector.unflatten(-1, (2, self.kv_heads, self.head_size)).unbind(1)
        first_local = self.spec.global_kv_heads
        state["keys"][:, :, 0] = key[:, first_local:]
        state["values"][:, :, 0] = value[:, first_local:]
        if self.spec.global_kv_heads:
            state["global_keys"][:, :, 0] = key[:, :first_local]
            state["global_values"][:, :, 0] = value[:, :first_local]


def _can_skip_cache(q: Tensor, context: Context) -> bool:
    """Whether the cache would only hold this call's tokens, in order, and then be thrown away, as in training.

    The answer depends on values, so it is only sought where reading them costs nothing: on a CPU, outside a compiler.
    """
    if context.advances or not fuses_on_cpu(q):
        return False
    return bool((context.slots == torch.arange(q.shape[1], device=q.device)).all())
