"""Filling what stands outside the blocks: the embedding, the positions, the spout and the head."""

from typing import Any

from torch import Tensor

from blockloom.blocks import Embedding
from blockloom.blocks.ops import upcast
from blockloom.graphs.model import Model

from .comparing import differences
from .layers import Pairs
from .report import GrowthReport, Part
from .tensors import copy_norm, copy_tensors

# The fields that change the arithmetic even where every tensor is kept.
_ARITHMETIC: dict[str, Any] = {
    "norm": {"type", "placement", "eps", "final"},
    "head": {"projection", "logit_divisor", "logit_softcap", "num_labels", "pad_token_id"},
    "embedding_scale": True,
    "residual_scale": True,
}


def fill_ends(source: Model, model: Model, pairs: Pairs, report: GrowthReport) -> None:
    before, after = (each.spec.model_dump(mode="json", include=_ARITHMETIC) for each in (source, model))
    report.change(*differences(before, after))
    if source.spec.prefix_lm and not model.spec.prefix_lm:
        report.change("prefix_lm was true and is false")
    _fill_tokens("embedding", source.embedding.values(), model.embedding.weight, report)
    _fill_positions("positions", source.positions, model.positions, report)
    _fill_extra_positions(source, model, pairs, report)
    _fill_spout(source, model, pairs, report)
    _fill_head(source, model, report)


def _report_unmatched(name: str, old: object, new: object, report: GrowthReport) -> None:
    """Report the source's part as dropped and the grown model's as new. Either may be None."""
    if old is not None:
        report.parts.append(Part("dropped", name))
        report.change(f"the source's {name} is dropped")
    if new is not None:
        report.parts.append(Part("new", name))


def _fill_tokens(name: str, old: Tensor, new: Tensor, report: GrowthReport) -> None:
    """A new token gets the mean row, and so the mean logit: it is never the likeliest."""
    new[: len(old)] = old
    if added := len(new) - len(old):
        new[len(old) :] = upcast(old).mean(0)
        note = f"{added:,} new tokens, which take a little of the probability"
        report.parts.append(Part("converted", name, note=note))
    else:
        report.parts.append(Part("kept", name))


def _fill_positions(name: str, old: Embedding | None, new: Embedding | None, report: GrowthReport) -> None:
    if new is not None:
        new.weight.zero_()
    if old is None or new is None:
        _report_unmatched(name, old, new, report)
    else:
        before, after = len(old.weight), len(new.weight)
        new.weight[:before] = old.values()[:after]
        if before == after:
            report.parts.append(Part("kept", name))
        else:
            report.parts.append(Part("converted", name, note=f"{before:,} positions to {after:,}"))


def _extra_positions(model: Model) -> tuple[int, Embedding | None]:
    """The second position table, if there is one, after the index of the block that it stands before."""
    residuals = model.residuals
    for index, branch in enumerate(model.spec.branches):
        if (positions := residuals[branch.placement].positions) is not None:
            return index, positions
    return 0, None


def _fill_extra_positions(source: Model, model: Model, pairs: Pairs, report: GrowthReport) -> None:
    before, old = _extra_positions(source)
    after, new = _extra_positions(model)
    _fill_positions("ext positions", old, new, report)
    if old is None or new is None:
        return
    moved = any((origin < before) != (index < after) for index, origin in pairs.items())
    if moved or (model.residuals[model.spec.branches[after].placement].placement == "post" and after not in pairs):
        report.change("the second position table moves with the first ext layer; set `positions: false` on a new one")


def _fill_spout(source: Model, model: Model, pairs: Pairs, report: GrowthReport) -> None:
    old, new = source.spout, model.spout
    if source.spec.spout != model.spec.spout:
        _report_unmatched("spout", old, new, report)
    elif old and new:
        copy_tensors(old.layers, new.layers)
        old_shares, new_shares = old.out.values().split(old.shares), new.out.weight.split(new.shares)
        for index, origin in pairs.items():
            if new_shares[index].shape == old_shares[origin].shape:
                new_shares[index].copy_(old_shares[origin])
            else:
                report.change(f"blocks.{model.spec.branches[index].name}: its share of the spout has another size")
        report.parts.append(Part("kept", "spout"))


def _fill_head(source: Model, model: Model, report: GrowthReport) -> None:
    old, new = source.head, model.head
    if old.norm is None or new.norm is None:
        _report_unmatched("head.norm", old.norm, new.norm, report)
    else:
        copy_norm(old.norm, new.norm)
        report.parts.append(Part("kept", "head.norm"))

    if old.projection is None or new.projection is None:
        _report_unmatched("head.projection", old.projection, new.projection, report)
    else:
        copy_tensors(old.projection, new.projection)
        report.parts.append(Part("kept", "head.projection"))

    same_outputs = source.spec.head.num_labels == model.spec.head.num_labels
    if same_outputs and new.out is not None:
        _fill_tokens("head.out", (old.out or source.embedding).values(), new.out.weight, report)
    else:
        _report_unmatched("head.out", old.out, new.out, report)

    if same_outputs and old.logit_bias is not None and new.logit_bias is not None:
        _fill_tokens("head.logit_bias", old.logit_bias, new.logit_bias, report)
    else:
        _report_unmatched("head.logit_bias", old.logit_bias, new.logit_bias, report)
