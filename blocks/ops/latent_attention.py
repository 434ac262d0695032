"""Attention over a cache of latent vectors, from which each head's keys and values are projected.

`latents` is [B, 1, S, R + r]: for each token, a latent vector c and then r channels that end every head's key. `up` is
[H, n + P, R]. With its two parts, a head's key is `[up_k @ c, those r channels]` and its value is `up_v @ c`. The
queries are [B, T, H, n + r], and the result is [B, T, H, P].

There are two ways to the same result. The expanded one computes those keys and values, and costs least when many
queries read them. The absorbed one multiplies each query by `up_k`, attends over the cache as it is, and multiplies the
result by `up_v`. It does no work for a cached token but to read it, so decoding takes that one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu import latent_attention_op as cpu
from ..cpu.deferral import deferrable
from ..cpu.latent_attention_op import expanding_pays
from ..gpu import attention_ops as gpu
from ..opaque import as_rows
from .attention import attention, bounds_agree
from .attention_reference import Visible, entries_read, filled_entries
from .dispatch import fits_cpu_kernels, fits_gpu_kernels, is_plain_training, needs_fixed_shapes, wants_reference


@deferrable(seconds=5)
def latent_attention(
    q: Tensor, latents: Tensor, up: Tensor, kv_end: Tensor, counts: Tensor, dropout: float = 0
) -> Tensor:
    """The attended values, with the fields of `Visible`. What pads get is finite but meaningless."""
    visible = Visible(kv_end, counts)
    if not dropout and _suits_cpu(q, latents, up, visible):
        operands = (tensor.contiguous() for tensor in (latents, up, kv_end, counts))
        return cpu.latent_attention(as_rows(q, inner=2), *operands).unflatten(0, kv_end.shape)
    # Where shapes must be fixed, all of the cache would be expanded. In training it holds only the call's own tokens.
    has_many_queries = not needs_fixed_shapes(q) and expanding_pays(q.shape[1], up)
    if wants_reference() or is_plain_training(q, latents, up) or has_many_queries:
        return _expanded(q, latents, up, visible, dropout)
    return _absorbed(q, latents, up, visible, dropout)


def _suits_cpu(q: Tensor, latents: Tensor, up: Tensor, visible: Visible) -> bool:
    """The kernels trust these shapes. Any others go to torch, which broadcasts them or raises."""
    if not fits_cpu_kernels(q, latents, up) or q.ndim != 4 or latents.ndim != 4 or up.ndim != 3:
        return False
    (heads, outputs, rank), shared = up.shape, latents.shape[3] - up.shape[2]
    agree = q.shape[2] == heads and latents.shape[1] == 1 and rank > 0 and 0 <= shared < q.shape[3] < outputs + shared
    is_small = max(latents.shape[3], q.shape[3], outputs + shared - q.shape[3]) <= cpu.MAX_ENTRY_SIZE
    return agree and is_small and bounds_agree(q, latents, visible)


def _split(q: Tensor, latents: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """`up_k` [H, n, R] and `up_v` [H, P, R], in the dtype of the queries."""
    own_channels = q.shape[-1] - (latents.shape[-1] - up.shape[-1])
    up = up.to(q.dtype)
    return up[:, :own_channels], up[:, own_channels:]


def expand_latents(q: Tensor, latents: Tensor, up: Tensor, visible: Visible) -> tuple[Tensor, Tensor]:
    """The keys [B, H, entries, n + r] and the values [B, H, entries, P], of at least the entries that `q` sees."""
    filled, (heads, _, rank) = filled_entries(latents, entries_read(latents, visible), visible).to(q.dtype), up.shape
    keys, values = (torch.einsum("bsr,hdr->bhsd", filled[:, 0, :, :rank], part) for part in _split(q, latents, up))
    return torch.cat([keys, filled[..., rank:].expand(-1, heads, -1, -1).to(keys.dtype)], dim=-1), values


def _expanded(q: Tensor, latents: Tensor, up: Tensor, visible: Visible, dropout: float) -> Tensor:
    keys, values = expand_latents(q, latents, up, visible)
    key_size, value_size = keys.shape[-1], values.shape[-1]
    size = max(key_size, value_size)  # `attention` takes keys and values of one size
    if key_size < size:
        q, keys = (F.pad(x, (0, size - key_size)) for x in (q * (size / key_size) ** 0.5, keys))
    return attention(q, keys, F.pad(values, (0, size - value_size)), *visible, dropout=dropout)[..., :value_size]


def _absorbed(q: Tensor, latents: Tensor, up: Tensor, visible: Visible, dropout: float) -> Tensor:
    up_k, up_v = _split(q, latents, up)
    _, own_channels, rank = up_k.shape
    absorbed = torch.einsum("bthn,hnr->bthr", q[..., :own_channels], up_k)
    absorbed = torch.cat([absorbed, q[..., own_channels:].to(absorbed.dtype)], dim=-1)
    if not dropout and _suits_gpu(absorbed, latents, rank, visible):
        y = gpu.attention(absorbed, latents, None, *visible, 0.0, None, q.shape[-1] ** -0.5, rank)
    else:
        absorbed = absorbed * (latents.shape[-1] / q.shape[-1]) ** 0.5  # `attention` divides by the root of the former
        y = attention(absorbed, latents, latents, *visible, dropout=dropout)[..., :rank]
    return torch.einsum("bthr,hpr->bthp", y, up_v)


def _suits_gpu(absorbed: Tensor, latents: Tensor, rank: int, visible: Visible) -> bool:
    if not fits_gpu_kernels(absorbed, latents) or latents.ndim != 4 or latents.shape[1] != 1:
        return False
    is_small = 0 < rank <= gpu.MAX_LATENT_SIZE and 0 <= latents.shape[3] - rank <= gpu.MAX_EXTRA_SIZE
    return is_small and absorbed.shape[3] == latents.shape[3] and bounds_agree(absorbed, latents, visible)
