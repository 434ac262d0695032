"""Measuring how far the grown model's output is from the source's."""

import math
from collections.abc import Iterator

from torch import Tensor

from blockloom.common.errors import InputError
from blockloom.graphs.model import Model
from blockloom.specs import BlockSpec, ModelSpec
from blockloom.specs.kinds import SwitchSpec

from .comparing import visibility
from .layers import Pairs

MAX_PROBE_LENGTH = 8192
_CHUNK = 256  # tokens whose logits are held at a time


def tokens_before_change(source: ModelSpec, spec: ModelSpec, pairs: Pairs) -> int:
    """How many tokens a row can have before every changed window, and every changed expert capacity, takes effect."""
    longest_row = min(each.learned_positions or math.inf for each in (source, spec))
    found = [0]
    for index, origin in pairs.items():
        before, after = source.branches[origin].block, spec.branches[index].block
        old, new = _limits(before, source.hidden_size), _limits(after, spec.hidden_size)
        has_changed = old != new or visibility(before) != visibility(after)
        if has_changed and (first := min(old | new, default=0)) < longest_row:
            found.append(first)
    return max(found)


def _limits(block: BlockSpec, width: int) -> set[int]:
    """The lengths beyond which the block forgets tokens or turns them away."""
    if isinstance(block, SwitchSpec) and block.expert_capacity:
        return {block.expert_capacity * block.num_experts}
    states = block.state(width, 2**40).values()
    return {state.shape[state.token_axis] for state in states if state.wraps and state.token_axis is not None}


def compare(source: Model, model: Model, ids: Tensor) -> tuple[float, float]:
    """On ids [1, T]: the largest change of a logit over the largest logit, and the mean KL from the source."""
    largest_change = largest_logit = kl = 0.0
    for before, after in zip(_logits(source, ids), _logits(model, ids), strict=True):
        for name, logits in (("source", before), ("grown model", after)):
            if not logits.isfinite().all():
                raise InputError(f"the {name} gives NaN or infinite logits; check the weights, or try dtype float32")
        known = before.shape[-1]  # the grown model may have more tokens
        largest_change = max(largest_change, float((after[..., :known] - before).abs().max()))
        largest_logit = max(largest_logit, float(before.abs().max()))
        kl += float((before.softmax(-1) * (before.log_softmax(-1) - after.log_softmax(-1)[..., :known])).sum())
    difference = largest_change / max(largest_logit, 1e-30)
    return difference, math.nan if source.spec.head.num_labels else max(kl, 0.0) / ids.shape[1]


def _logits(model: Model, ids: Tensor) -> Iterator[Tensor]:
    ids = ids.to(model.device)
    if model.spec.head.num_labels:
        yield model(ids).logits.cpu().double()
        return
    cache = model.new_cache(1, ids.shape[1])
    for chunk in ids.split(_CHUNK, dim=1):
        yield model(chunk, cache=cache).logits.cpu().double()
