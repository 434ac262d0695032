"""The registry of conversions: for a pair of block kinds, how the weights of one become those of the other."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from blockloom.blocks import Block
from blockloom.common.errors import InputError
from blockloom.specs import BlockSpec, ModelSpec

from .comparing import block_changes, tensors_fit
from .tensors import copy_tensors, float_copy


@dataclass(frozen=True)
class Conversion:
    """How to start a new block from a trained one, and what the report says about that."""

    fill: Callable[[Any, Any, Any], None]
    """`fill(source, target, inputs)` sets the weights of the fresh block `target`. It never writes to `source`."""
    note: str = ""
    """What is done beyond copying. The report calls a block with a note "converted", and one without "kept"."""
    changes: Sequence[str] = ()
    """Each reason why the new block computes something else."""
    calibrated: bool = False
    """Whether `fill` needs `inputs`, the block's inputs on calibration text: [B, T, W], without pads.

    If so, both blocks are in eval mode and in the dtype of `inputs`, float32 or wider. If not, `inputs` is None.
    """


Rule = Callable[[Any, Any, ModelSpec], Conversion | None]
"""From the specs of the old block, the new block and the source model, to a conversion, or None if it has none."""

KV_READER = "attention with kv_from"
"""The source kind of such a block, since the conversions from attention expect keys and values."""

_RULES: dict[tuple[str, str], list[Rule]] = defaultdict(list)
_R = TypeVar("_R", bound=Rule)


def register_conversion(source_kind: str, target_kind: str) -> Callable[[_R], _R]:
    """A decorator for a function `(old_spec, new_spec, model_spec)` that returns a `Conversion` or None.

    The function that was registered last is asked first, so yours comes before the built-in ones.
    """

    def register(rule: _R) -> _R:
        _RULES[source_kind, target_kind].append(rule)
        return rule

    return register


def copy_block(source: Block, target: Block, inputs: Tensor | None) -> None:
    """The `fill` of a block that keeps its weights as they are."""
    copy_tensors(source, target)


def find_conversion(old: BlockSpec, new: BlockSpec, model: ModelSpec) -> Conversion | None:
    """The conversion for two blocks, chosen from their specs alone. None if the old weights are of no use."""
    old, new = old.bare(), new.bare()  # the other fields are the layer's to apply
    if old == new:
        return Conversion(copy_block)
    for rule in reversed(_RULES.get((old.kind if old.kv_source is None else KV_READER, new.kind), [])):
        if conversion := rule(old, new, model):
            return conversion
    if old.kind == new.kind and tensors_fit(old, new, model):
        return Conversion(copy_block, changes=block_changes(old, new, model))
    return None


@torch.no_grad()
def convert_block(source: Block, target: Block, model: ModelSpec, inputs: Tensor | None = None) -> Conversion:
    """Set the fresh block `target` from `source`, a block of a model with the spec `model`.

    `inputs` are the block's inputs on some text, [B, T, W] without pads. Only a calibrated conversion needs them.
    """
    kinds = f"{source.spec.kind} to {target.spec.kind}"
    conversion = find_conversion(source.spec, target.spec, model)
    if conversion is None:
        raise InputError(f"no conversion from {kinds} fits these two blocks")
    if not conversion.calibrated:
        conversion.fill(source, target, None)
        return conversion
    if inputs is None:
        raise InputError(f"this conversion from {kinds} needs the block's inputs on some text")
    if not inputs.isfinite().all():
        raise InputError(f"cannot convert {kinds}: the block's inputs hold NaN or infinity; check the earlier layers")
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    fitted = float_copy(target, dtype)
    conversion.fill(float_copy(source, dtype), fitted, inputs.to(dtype))
    copy_tensors(fitted, target)
    return conversion
