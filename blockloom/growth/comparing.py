"""Comparing the specs of two blocks: whether the tensors of one fit the other, and which fields change the output."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache

import torch

from blockloom.blocks import build_block
from blockloom.specs import BlockSpec, ModelSpec
from blockloom.specs.families.fitting import explicit
from blockloom.specs.kinds import AttentionSpec

_TRAINING_ONLY = {"dropout", "router_jitter", "balance_loss_weight", "z_loss_weight"}
# A new bias starts at zero, so it changes nothing. A removed bias is reported as a lost tensor.
_BIASES = {"bias", "out_bias", "conv_bias", "router_bias", "shared_bias", "selection_bias"}


def differences(old: Mapping[str, object], new: Mapping[str, object], path: str = "") -> list[str]:
    """One sentence for each field, however deeply nested, whose value differs."""
    found = []
    for key in {**new, **old}:  # a field at its default may be left out of either
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            found += differences(before, after, f"{path}{key}.")
        elif before != after:
            found.append(f"{path}{key} was {json.dumps(before)} and is {json.dumps(after)}")
    return found


def block_changes(old: BlockSpec, new: BlockSpec, model: ModelSpec, handled: Collection[str] = ()) -> list[str]:
    """Why two blocks of one kind compute different results. The caller accounts for the fields in `handled`."""
    ignored = {*_TRAINING_ONLY, *_BIASES, *handled}
    before, after = explicit(old, model), explicit(new, model)
    before = {field: value for field, value in before.items() if field not in ignored}
    after = {field: value for field, value in after.items() if field not in ignored}
    if changed := differences(before, after):
        return changed
    if lost := _shapes(old, model.hidden_size).keys() - _shapes(new, model.hidden_size).keys():
        return [f"it has no place for {', '.join(sorted(lost))}"]
    return []


def visibility(block: BlockSpec) -> tuple[int | None, int, int] | None:
    """The settings that decide which tokens each head of attention sees. None for any other kind."""
    if not isinstance(block, AttentionSpec):
        return None
    return block.window, block.sink_tokens, block.global_heads


def tensors_fit(old: BlockSpec, new: BlockSpec, model: ModelSpec) -> bool:
    """Whether each tensor that both blocks have is of the same shape in both."""
    before, after = _shapes(old, model.hidden_size), _shapes(new, model.hidden_size)
    return all(before[name] == after[name] for name in before.keys() & after.keys())


@lru_cache(maxsize=256)
def _shapes(block: BlockSpec, width: int) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in build_block(block, width, 1).state_dict().items()}
