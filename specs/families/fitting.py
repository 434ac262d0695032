"""Whether another format can hold a spec: translate it as well as possible, translate it back, and compare."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

from pydantic import BaseModel

from blockloom.common.errors import SpecError

from ..block import BlockSpec
from ..kinds import (
    AttentionSpec,
    GatedDeltaSpec,
    KDASpec,
    Mamba2Spec,
    MambaSpec,
    MLASpec,
    MoESpec,
    RopeSpec,
    SwitchSpec,
)
from ..kinds.mamba2 import ProjectionScales
from ..model import SLOTS, ModelSpec

_TRAINING_ONLY = {"init_std", "dropout", "router_jitter", "balance_loss_weight", "z_loss_weight"}
_SPELLING = {"version", "name", "blocks", "schedule"}
_SHOWN = 6
_SCALING_FIELDS = {
    "linear": (),
    "llama3": ("original_length", "low_freq_factor", "high_freq_factor"),
    "yarn": ("original_length", "beta_slow", "beta_fast", "truncate", "attention_factor"),
}


def all_fields(section: BaseModel, exclude: Set[str] = frozenset()) -> dict[str, Any]:
    """A spec or a part of one as plain data, with the fields that `model_dump` leaves out at their defaults."""
    dumped = section.model_dump(mode="json", exclude=set(exclude))
    return {
        name: all_fields(value) if isinstance(value, BaseModel) else dumped.get(name, value)
        for name, value in section
        if name in type(section).model_fields and name not in exclude
    }


def explicit(block: BlockSpec, spec: ModelSpec) -> dict[str, Any]:
    """The block's fields, written so that blocks which compute the same are equal."""
    data, width = all_fields(block), spec.hidden_size
    if block.norm_placement == spec.norm.placement:
        data["norm_placement"] = None
    if isinstance(block, AttentionSpec):
        data |= _explicit_attention(block, width)
    elif isinstance(block, MambaSpec):
        data["dt_rank"] = block.rank(width)
    elif isinstance(block, Mamba2Spec):
        data |= {"head_dim": block.head_size(width), "grouped_norm": block.grouped_norm or block.num_groups == 1}
        data["projection_scales"] = all_fields(block.projection_scales or ProjectionScales())
        data["grouped_norm"] |= block.output_norm == "none"
        del data["expand"]
    elif isinstance(block, GatedDeltaSpec):
        data |= {"num_key_heads": block.key_heads, "value_dim": block.value_size}
        data["output_norm_eps"] = None if block.output_norm_eps == spec.norm.eps else block.output_norm_eps
    elif isinstance(block, KDASpec):
        data["gate_rank"] = block.rank
    elif isinstance(block, MLASpec):
        data |= {"value_dim": block.value_size, "scale": block.scale or block.key_size**-0.5}
        data |= {"rope": _explicit_rope(block.rope), "latent_norm_eps": block.latent_norm_eps or spec.norm.eps}
    elif isinstance(block, MoESpec):
        if block.top_groups in (None, block.expert_groups):
            data |= {"expert_groups": 1, "top_groups": None}
        data["shared_bias"] = block.shared_bias and bool(block.shared_size or block.latent_size)
    elif isinstance(block, SwitchSpec):
        data["expert_capacity"] = block.expert_capacity or spec.learned_positions  # no row can ask for more
    return data


def _explicit_attention(block: AttentionSpec, width: int) -> dict[str, Any]:
    size = block.head_size(width)
    return {
        "num_kv_heads": block.kv_heads,
        "head_dim": size,
        "rope": _explicit_rope(block.rope),
        "out_bias": None if block.has_out_bias == block.bias else block.out_bias,
        "qk_norm_zero_centered": block.qk_norm and block.qk_norm_zero_centered,
        "scale": None if _equal(block.scale, size**-0.5) else block.scale,
    }


def _explicit_rope(rope: RopeSpec | None) -> dict[str, Any] | None:
    if rope is None:
        return None
    data = all_fields(rope)
    if scaling := rope.scaling:
        fields = scaling.model_dump() | {"attention_factor": scaling.magnitude}
        data["scaling"] = {name: fields[name] for name in ("type", "factor", *_SCALING_FIELDS[scaling.type])}
    return data


def _equal(ours: object, theirs: object) -> bool:
    """Numbers may differ by the rounding of how they were worked out."""
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-12)
    return ours == theirs


def nearest(spec: ModelSpec, round_trips: Mapping[str, Callable[[ModelSpec], ModelSpec]], target: str) -> str:
    """The first family whose round trip of `spec` computes the same. If none does, the error shows the nearest."""
    # Each family that doesn't fit gets a distance, compared in this order: the block kinds that it lacks, whether it
    # misplaces a block, the number of fields that it changes, and how shallow those fields are.
    misfits = []
    for title, round_trip in round_trips.items():
        try:
            restored = round_trip(spec)
        except SpecError as error:
            misfits.append(
                ((len(SLOTS) * spec.num_layers + 1, 0, 0, 0), title, [str(error).removeprefix(f"{title}: ")])
            )
            continue
        misplaced = list(_misplaced(spec, restored, title))
        problems = misplaced[:1] + list(dict.fromkeys(_changed_fields(spec, restored, title)))
        if not problems:
            return title
        missing_kinds = {branch.block.kind for branch in spec.branches} - {
            block.kind for block in restored.blocks.values()
        }
        depth = sum(problem.partition(" ")[0].count(".") for problem in problems)  # a deeper field is a smaller change
        misfits.append(((len(missing_kinds), len(misplaced[:1]), len(problems), -depth), title, problems))
    _, title, problems = min(misfits, key=lambda misfit: misfit[0])  # the first among equals
    shown = problems[:_SHOWN]
    if len(problems) > _SHOWN:
        shown.append(f"and {len(problems) - _SHOWN} more")
    raise SpecError("\n  ".join([f"{spec.name} fits no {target} architecture. The nearest is {title}:", *shown]))


def _misplaced(spec: ModelSpec, restored: ModelSpec, title: str) -> Iterator[str]:
    for index, layers in enumerate(zip(spec.layers, restored.layers, strict=True)):
        for slot in SLOTS:
            ours, theirs = (
                "+".join(each.blocks[name].kind for name in layer.names_in(slot)) or "nothing"
                for each, layer in zip((spec, restored), layers, strict=True)
            )
            if ours != theirs:
                yield f"schedule.{slot} puts {ours} in layer {index}, where {title} has {theirs}"


def _changed_fields(spec: ModelSpec, restored: ModelSpec, title: str) -> Iterator[str]:
    ours, theirs = (all_fields(each, exclude=_SPELLING) for each in (spec, restored))
    ours["norm"]["placement"] = theirs["norm"]["placement"]  # compared block by block, however it is written
    yield from _differences("", ours, theirs, title)
    others = {(branch.layer, branch.slot, branch.position): branch.block for branch in restored.branches}
    for branch in spec.branches:
        block, other = branch.block, others.get((branch.layer, branch.slot, branch.position))
        if other is None or other.kind != block.kind:
            continue
        path = f"blocks.{branch.name}."
        fields, needed = explicit(block, spec), explicit(other, restored)
        fields["norm_placement"] = needed["norm_placement"]
        if (block.weight_sets or 0) >= spec.uses[branch.name]:  # every layer has a set of its own
            fields["weight_sets"] = None
        if not branch.position:  # the first of a slot's blocks places its norms
            key = f"{path}norm_placement" if block.norm_placement or other.norm_placement else "norm.placement"
            placements = spec.norm.placement_for(block), restored.norm.placement_for(other)
            yield from _differences("", {key: placements[0]}, {key: placements[1]}, title)
        yield from _differences(path, fields, needed, title)


def _differences(path: str, ours: Mapping[str, Any], theirs: Mapping[str, Any], title: str) -> Iterator[str]:
    for key, value in ours.items():
        other = theirs.get(key)
        if isinstance(value, dict) and isinstance(other, dict):
            yield from _differences(f"{path}{key}.", value, other, title)
        elif not _equal(value, other) and key not in _TRAINING_ONLY:
            yield f"{path}{key} is {json.dumps(value)}, where {title} needs {json.dumps(other)}"
