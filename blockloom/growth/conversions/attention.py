"""From attention to attention: a window, another number of key and value heads, or shared ones.

Shapes: H query heads of size d, in G groups of r that share a key and a value; W hidden size. A projection is held as
rows [..., W + 1], whose last column is the bias.
"""

from dataclasses import replace

import torch
from einops import rearrange, reduce, repeat
from torch import Tensor

from blockloom.blocks import Attention
from blockloom.specs import ModelSpec
from blockloom.specs.kinds import AttentionSpec

from ..comparing import block_changes, tensors_fit, visibility
from ..fitting import fit_output, run_block, with_ones
from ..registry import KV_READER, Conversion, copy_block, register_conversion
from ..tensors import copy_tensors
from .heads import Heads, assign_rows, split_heads


@register_conversion("attention", "attention")
def to_window(old: AttentionSpec, new: AttentionSpec, model: ModelSpec) -> Conversion | None:
    """A window keeps every weight as it is."""
    if new.window is None or visibility(new) == visibility(old):
        return None
    if not tensors_fit(old, new, model):
        return None
    changes = block_changes(old, new, model)
    if old.window is None and not new.sink_tokens:
        changes.append("most trained models need to see their first tokens; to keep those, set sink_tokens: 4")
    note = f"a window of {new.window:,} and {new.sink_tokens:,} sink tokens"
    if new.global_kv_heads:
        note += f", in all but the first {new.global_kv_heads} of {new.kv_heads} key and value heads"
    return Conversion(copy_block, note, changes)


@register_conversion("attention", "attention")
def to_other_kv_heads(old: AttentionSpec, new: AttentionSpec, model: ModelSpec) -> Conversion | None:
    if new.kv_from is not None or old.kv_heads == new.kv_heads or not _has_same_queries(old, new, model):
        return None
    heads = f"{old.kv_heads} key and value heads"
    # With another number of key and value heads, the same `global_kv_heads` covers other query heads.
    changes = []
    if old.global_heads != new.global_heads:
        changes.append(f"global_kv_heads covered {old.global_heads} query heads and covers {new.global_heads}")
    if new.kv_heads % old.kv_heads == 0:
        changes += block_changes(old, new, model, handled={"num_kv_heads", "global_kv_heads"})
        return Conversion(_repeat_kv_heads, f"{heads} repeated to {new.kv_heads}", changes)
    changes += block_changes(old, new, model, handled={"global_kv_heads"})
    return Conversion(_merge_kv_heads, f"{heads} merged into {new.kv_heads}", changes, calibrated=True)


@register_conversion("attention", "attention")
def to_shared_kv(old: AttentionSpec, new: AttentionSpec, model: ModelSpec) -> Conversion | None:
    """A block that starts to read another layer's keys and values keeps its queries and its output."""
    if new.kv_from is None or not _has_same_queries(old, new, model):
        return None
    return Conversion(_copy_queries, f"reads the keys and values of {new.kv_from}", block_changes(old, new, model))


@register_conversion(KV_READER, "attention")
def from_shared_kv(old: AttentionSpec, new: AttentionSpec, model: ModelSpec) -> Conversion | None:
    """It keeps its queries and its output, whether it gets keys and values of its own or reads repeated ones."""
    if not _has_same_queries(old, new, model):
        return None
    if new.kv_from is None:
        return Conversion(_add_keys_and_values, "new keys, and values of zero", block_changes(old, new, model))
    if new.kv_heads % old.kv_heads == 0 and old.global_heads == new.global_heads:
        return Conversion(copy_block, changes=block_changes(old, new, model, {"num_kv_heads", "global_kv_heads"}))
    return None


def _has_same_queries(old: AttentionSpec, new: AttentionSpec, model: ModelSpec) -> bool:
    before, after = ((each.num_heads, each.head_size(model.hidden_size), each.output_gate) for each in (old, new))
    return before == after


def _copy_queries(source: Attention, target: Attention, inputs: None) -> None:
    """One of the two blocks has no other rows in its `qkv`."""
    copy_tensors(source, target)
    rows = min(len(source.qkv.weight), len(target.qkv.weight))
    target.qkv.weight[:rows] = source.qkv.values()[:rows]
    if source.qkv.bias is not None and target.qkv.bias is not None:
        target.qkv.bias[:rows] = source.qkv.bias[:rows]


def _add_keys_and_values(source: Attention, target: Attention, inputs: None) -> None:
    _copy_queries(source, target, inputs)
    target.qkv.weight[-target.kv_heads * target.head_size :] = 0


def _copy_with_key_norm(source: Attention, target: Attention) -> None:
    """A norm across all key heads has weights for each. A new head gets the mean of those that its queries read."""
    copy_tensors(source, target)
    if source.spec.qk_norm_across_heads and target.spec.qk_norm_across_heads:
        old, new = (block.get_parameter("k_norm.weight") for block in (source, target))
        by_query = repeat(old, "(g d) -> (g r) d", g=source.kv_heads, r=source.heads // source.kv_heads)
        new.copy_(reduce(by_query, "(g r) d -> (g d)", "mean", g=target.kv_heads))


def _repeat_kv_heads(source: Attention, target: Attention, inputs: None) -> None:
    _copy_with_key_norm(source, target)
    rows = _qkv_rows(split_heads(source), target.kv_heads)
    target.qkv.weight.copy_(rows[:, :-1])
    if target.qkv.bias is not None:
        target.qkv.bias.copy_(rows[:, -1])


def _merge_kv_heads(source: Attention, target: Attention, inputs: Tensor) -> None:
    """Try mean-pooling, and merging after an alignment of the heads. Keep what comes closest to the source's output.

    Aligning is usually far better. But a `qk_norm` can spoil it for the keys, and an `output_gate` for the values.
    """
    expected = run_block(source, inputs)
    tokens = with_ones(inputs).flatten(0, 1)
    moment = tokens.T @ tokens / len(tokens)

    def fit(heads: Heads, out: Tensor) -> float:
        _copy_with_key_norm(source, target)
        assign_rows(target.qkv, _qkv_rows(heads, target.kv_heads), inputs)
        target.out.weight.copy_(out)
        return fit_output(target, target.out, inputs, expected)

    heads, out = split_heads(source), source.out.weight
    queries, keys = _align_keys(source, heads, target.kv_heads, moment)
    values, aligned_out = _align_values(heads, out, target.kv_heads, moment)
    candidates = [(heads, out), (replace(heads, queries=queries, keys=keys, values=values), aligned_out)]
    if source.spec.qk_norm:
        candidates.append((replace(heads, values=values), aligned_out))
    if source.spec.output_gate:
        candidates.append((replace(heads, queries=queries, keys=keys), out))
    errors = [fit(*candidate) for candidate in candidates]
    best = errors.index(min(errors))
    if best != len(candidates) - 1:  # `target` holds the last one
        fit(*candidates[best])


def _qkv_rows(heads: Heads, groups: int) -> Tensor:
    """The rows of a `qkv` with this many key and value heads, each the mean over its query heads."""
    queries = heads.queries if heads.gates is None else torch.cat([heads.queries, heads.gates], dim=1)
    keys, values = (reduce(rows, "(g r) d w -> g d w", "mean", g=groups) for rows in (heads.keys, heads.values))
    return torch.cat([rows.flatten(0, 1) for rows in (queries, keys, values)])


def _align_values(heads: Heads, out: Tensor, groups: int, moment: Tensor) -> tuple[Tensor, Tensor]:
    """Values that are equal within each group, and the output weight that goes with them."""
    out = rearrange(out, "w (g r d) -> g r w d", g=groups, d=heads.values.shape[1])
    values = rearrange(heads.values, "(g r) d w -> g r d w", g=groups)
    shared, recover = _share_projection(values, out.mT @ out, moment)
    values = repeat(shared, "g d w -> (g r) d w", r=values.shape[1])
    return values, rearrange(out @ recover, "g r w d -> w (g r d)")


def _align_keys(source: Attention, heads: Heads, groups: int, moment: Tensor) -> tuple[Tensor, Tensor]:
    """Queries, and keys that are equal within each group, whose scores come close to the old ones.

    Rotary positions turn each pair of channels as one complex number. Only a complex factor commutes with that turn,
    so each pair is merged on its own. The channels that are not rotated are merged all together.
    """
    rope, size = source.spec.rope, source.head_size
    rotated = rope.rotated(size) if rope else 0
    parts = []
    if rope:
        channels = "(pair part)" if rope.interleaved else "(part pair)"
        halves = (
            rearrange(rows[:, :rotated], f"h {channels} w -> part h pair w", part=2)
            for rows in (heads.queries, heads.keys)
        )
        pairs = [torch.complex(*each) for each in halves]
        queries, keys = (rearrange(rows, "(g r) pair w -> pair g r 1 w", g=groups) for rows in pairs)
        merged = rearrange(_share_keys(queries, keys, moment), "qk pair g r 1 w -> qk (g r) pair w")
        parts.append(rearrange([merged.real, merged.imag], f"part qk h pair w -> qk h {channels} w"))
    if rotated < size:
        plain = [rows[:, rotated:] for rows in (heads.queries, heads.keys)]
        queries, keys = (rearrange(rows, "(g r) d w -> g r d w", g=groups) for rows in plain)
        # A shift of all these keys by one vector changes no softmax, so their mean need not be kept.
        covariance = moment - torch.outer(moment[-1], moment[-1])
        parts.append(rearrange(_share_keys(queries, keys, moment, covariance), "qk g r d w -> qk (g r) d w"))
    queries, keys = torch.cat(parts, dim=2)
    return queries, keys


def _share_keys(queries: Tensor, keys: Tensor, moment: Tensor, key_moment: Tensor | None = None) -> Tensor:
    """From queries and keys [..., r, n, W + 1] to new ones, stacked, in which the r keys are equal."""
    moment = moment.to(queries.dtype)
    query_moment = queries @ moment @ queries.mH
    shared, recover = _share_projection(keys, query_moment, moment if key_moment is None else key_moment)
    return torch.stack([recover.mH @ queries, shared.unsqueeze(-3).expand_as(keys)])


def _share_projection(rows: Tensor, importance: Tensor, moment: Tensor) -> tuple[Tensor, Tensor]:
    """The one projection that best stands in for r of them, by weighted principal components.

    `rows` [..., r, n, W + 1] are the r projections, real or complex. An error `e` in the output of one of them costs
    `e^H @ importance @ e`, with `importance` [..., r, n, n]. `moment` is the inputs' second moment, [W + 1, W + 1].

    Returns `shared` [..., n, W + 1] and `recover` [..., r, n, n], such that `recover @ shared` is close to `rows`.
    """
    size = rows.shape[-2]
    weighted = (torch.linalg.cholesky(_regularized(importance)).mH @ rows).flatten(-3, -2)
    components = torch.linalg.eigh(weighted @ moment @ weighted.mH).eigenvectors[..., -size:]
    shared = components.mH @ weighted
    # Rows of the usual length train at the usual learning rate.
    shared = shared / shared.norm(dim=-1, keepdim=True).clamp(min=1e-20) * rows.norm(dim=-1).mean()
    with_shared = moment @ shared.mH
    inverse = torch.linalg.inv(_regularized(shared @ with_shared))
    return shared, rows @ (with_shared @ inverse).unsqueeze(-3)


def _regularized(matrices: Tensor) -> Tensor:
    """Positive semi-definite matrices, made invertible by a slightly larger diagonal."""
    diagonal = matrices.diagonal(dim1=-2, dim2=-1).real
    return matrices + torch.diag_embed(1e-4 * diagonal.abs() + 1e-6 * diagonal.abs().mean() + 1e-20)
