"""Attention as its equations say, with an explicit mask and explicit weights. Shapes are those of `attention`."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from .dispatch import needs_fixed_shapes, upcast


class Visible(NamedTuple):
    """The cache entries that each token sees, of which there is always at least one."""

    kv_end: Tensor  # [B, T]; a token sees only entries below this
    counts: Tensor  # [B], the real tokens of each row, which come before its pads
    kv_start: Tensor | None = None  # [B, T]; a token sees no entry below this, except the sinks
    sinks: int = 0  # this many first entries are not hidden by `kv_start`


class Softmax(NamedTuple):
    """How scaled scores become weights."""

    score_cap: float | None = None  # a score first becomes `score_cap * tanh(score / score_cap)`
    sink_logits: Tensor | None = None  # [H]; each joins its head's softmax, and its weight is then dropped

    @property
    def is_plain(self) -> bool:
        return self.score_cap is None and self.sink_logits is None


PLAIN_SOFTMAX = Softmax()


def attention_weights(q: Tensor, keys: Tensor, visible: Visible, softmax: Softmax = PLAIN_SOFTMAX) -> Tensor:
    """Weights [B, H, T, entries], over at least the entries that any token reads."""
    mask = visibility_mask(keys, visible)
    grouped = rearrange(upcast(q), "b t (g r) d -> b g (r t) d", g=keys.shape[1])
    scores = grouped @ filled_entries(keys, mask.shape[-1], visible).to(grouped.dtype).mT * q.shape[-1] ** -0.5
    scores = rearrange(scores, "b g (r t) s -> b (g r) t s", t=q.shape[1])
    if softmax.score_cap is not None:
        scores = softmax.score_cap * torch.tanh(scores / softmax.score_cap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if softmax.sink_logits is None:
        return scores.softmax(-1).to(q.dtype)
    sinks = softmax.sink_logits.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1].to(q.dtype)


def apply_weights(weights: Tensor, values: Tensor, visible: Visible) -> Tensor:
    """The attended values, [B, T, H, d]."""
    grouped = rearrange(weights, "b (g r) t s -> b g (r t) s", g=values.shape[1])
    y = grouped @ filled_entries(values, weights.shape[-1], visible).to(weights.dtype)
    return rearrange(y, "b g (r t) d -> b t (g r) d", t=weights.shape[2])


def real_tokens(per_token: Tensor, counts: Tensor) -> Tensor:
    """[B, T], true for real tokens."""
    return torch.arange(per_token.shape[1], device=counts.device) < counts.unsqueeze(1)


def entries_read(cache: Tensor, visible: Visible) -> int:
    """How many of the first entries any token sees. Where shapes must be fixed, that is the whole cache."""
    return cache.shape[2] if needs_fixed_shapes(cache) else min(cache.shape[2], int(visible.kv_end.max()))


def visibility_mask(keys: Tensor, visible: Visible) -> Tensor:
    """[B, 1, T, entries]."""
    entry = torch.arange(entries_read(keys, visible), device=keys.device)
    mask = entry < visible.kv_end[:, None, :, None]
    if visible.kv_start is None:
        return mask
    in_window = entry >= visible.kv_start[:, None, :, None]
    return mask & (in_window | (entry < visible.sinks) if visible.sinks else in_window)


def filled_entries(cache: Tensor, entries: int, visible: Visible) -> Tensor:
    """The first `entries`, with zeros past each row's end: a weight of zero would not cancel a stale NaN there."""
    cache = cache[:, :, :entries]
    if cache.requires_grad or torch.compiler.is_exporting():  # these start from an empty cache, so spare the copy
        return cache
    end = torch.where(real_tokens(visible.kv_end, visible.counts), visible.kv_end, 0).amax(1, keepdim=True)
    is_filled = torch.arange(cache.shape[2], device=cache.device) < end
    return torch.where(is_filled[:, None, :, None], cache, 0)
