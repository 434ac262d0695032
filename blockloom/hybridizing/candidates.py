"""What each block of the teacher may become. These are specs only: `library.py` gives them weights."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from blockloom.common.errors import InputError, SpecError
from blockloom.specs import BlockSpec, ModelSpec
from blockloom.specs.block import COMMON_FIELDS, parse_block, spec_class
from blockloom.specs.documents import read_document
from blockloom.specs.explaining import explain
from blockloom.specs.kinds import AttentionSpec, MLPSpec
from blockloom.specs.model import Branch, Placement
from blockloom.specs.parallel import ParallelSpec
from blockloom.specs.problems import report, shown

KEPT, NONE = "kept", "none"

Candidates = Mapping[str, Mapping[str, object] | BlockSpec | None]
"""By name: a whole block, which has a `kind`; fields that change a layer's own mixer; or None for no mixer."""

_WINDOW_DIVISORS = (64, 32, 16, 8)  # of the context
_SMALLEST_WINDOW = 8
_SINK_TOKENS = 4
_MAX_CANDIDATES = 32


@dataclass(frozen=True)
class Site:
    """One block of the teacher, and the blocks that may take its place. None stands for no block at all."""

    placement: Placement
    candidates: dict[str, BlockSpec | None]  # the first is `KEPT`

    @cached_property
    def windows(self) -> dict[str, AttentionSpec]:
        """The candidates that are the teacher's full attention with a window, and so have all of its weights."""
        own = self.placement.block
        return {
            name: block
            for name, block in self.candidates.items()
            if isinstance(block, AttentionSpec)
            and block.window
            and not block.global_kv_heads
            and block.model_copy(update={"window": None, "sink_tokens": 0}) == own
        }


def read_candidates(source: Candidates | str | os.PathLike[str]) -> Candidates:
    """A user's candidates, from a mapping or from a YAML or JSON file. They may stand under the key `blocks`."""
    origin, data = "candidates", source
    if isinstance(source, str | os.PathLike):
        document = read_document(Path(source).expanduser(), str(source))
        document.check()
        origin, data = str(source), document.data
    if isinstance(data, Mapping) and list(data) == ["blocks"]:
        data = data["blocks"]  # type: ignore[assignment]
    example = "such as `short: {window: 256, sink_tokens: 4}`"
    if not isinstance(data, Mapping) or not data:
        raise InputError(f"{origin}: must give each candidate a name and a block, {example}")
    if len(data) > _MAX_CANDIDATES:
        raise InputError(f"{origin}: has {len(data)} candidates, and the limit is {_MAX_CANDIDATES}")
    for name, block in data.items():
        if not isinstance(name, str) or name == KEPT:
            raise InputError(f"{origin}: {shown(name)} cannot name a candidate; choose another name")
        if block is not None and not isinstance(block, Mapping | BlockSpec):
            raise InputError(f"{origin}: {shown(name)} must be a block or null, {example}, not {shown(block)}")
    return data


def find_sites(spec: ModelSpec, context: int, given: Candidates | None, narrows_mlps: bool) -> list[Site]:
    """A site for each of `spec.placements`, with the `given` candidates or else the default ones."""
    sites: list[Site] = []
    problems: dict[str, str] = {}
    must_read_prefix = next((p for p in spec.placements if p.block.reads_prefix), None) if spec.prefix_lm else None
    for placed in spec.placements:
        own = replaced_branch(placed)
        offered = _defaults(own.block, spec.hidden_size, context, narrows_mlps) if given is None else given
        candidates: dict[str, BlockSpec | None] = {KEPT: placed.block}
        for name, fields in offered.items():
            try:
                block = _block(fields, own.block, spec.hidden_size)
            except ValueError as error:
                problems.setdefault(name, f"candidate {name}: {error}")
            else:
                problems[name] = f"candidate {name}: no layer can take it, or it changes none within the context"
                if placed is not must_read_prefix and _may_replace(block, placed, spec, context):
                    candidates[name] = _in_slot(block, placed)
        sites.append(Site(placed, candidates))
    for name in given or ():
        if not any(name in site.candidates for site in sites):
            raise SpecError(problems[name])
    return sites


def replaced_branch(placed: Placement) -> Branch:
    """Among blocks in parallel, candidates stand in for the attention, or else for the first that has the slot."""
    fitting = [branch for branch in placed.branches if branch.block.slot == placed.slot]
    return next((branch for branch in fitting if isinstance(branch.block, AttentionSpec)), fitting[0])


def _in_slot(block: BlockSpec | None, placed: Placement) -> BlockSpec | None:
    """What the slot holds with this candidate in it."""
    if block is None or len(placed.branches) == 1:
        return block
    replaced = replaced_branch(placed)
    return ParallelSpec.of([block if branch is replaced else branch.block for branch in placed.branches])


def _defaults(own: BlockSpec, width: int, context: int, narrows_mlps: bool) -> Candidates:
    if own.slot == "ffn":
        if not (narrows_mlps and isinstance(own, MLPSpec)):
            return {}
        sizes = (own.intermediate_size * quarters // 4 for quarters in (3, 2))
        return {f"mlp{size}": own.model_copy(update={"intermediate_size": size}) for size in sizes if size}
    found: dict[str, Mapping[str, object] | None] = {}
    if isinstance(own, AttentionSpec):
        for window in sorted({max(_SMALLEST_WINDOW, context // divisor) for divisor in _WINDOW_DIVISORS}):
            if window < (own.window or context):
                found[f"window{window}"] = {"window": window, "sink_tokens": own.sink_tokens or _SINK_TOKENS}
        if fewer := [heads for heads in range(1, own.kv_heads) if own.kv_heads % heads == 0]:
            found[f"kv{fewer[-1]}"] = {"num_kv_heads": fewer[-1]}
        found["gated_delta"] = {"kind": "gated_delta", "num_heads": own.num_heads, "head_dim": own.head_size(width)}
    return found | {NONE: None}


def _block(fields: Mapping[str, object] | BlockSpec | None, own: BlockSpec, width: int) -> BlockSpec | None:
    if fields is None:
        return None
    if isinstance(fields, Mapping) and "kind" not in fields:
        fields = own.model_dump(exclude_defaults=True) | {"kind": own.kind} | dict(fields)
    try:
        block = parse_block(fields)
    except ValidationError as error:
        problems = explain(error, spec_class(dict(fields)["kind"]), fields)
        raise ValueError(str(report(problems, str(dict(fields)["kind"])))) from None
    block.check(width)
    if block.kv_source not in (None, own.kv_source):
        raise ValueError("it cannot have kv_from, since each layer's candidates are scored alone")
    for name in COMMON_FIELDS:
        if getattr(block, name) not in (getattr(own, name), getattr(own.bare(), name)):
            raise ValueError(f"{name} cannot change, since a candidate keeps the norms and scales of its layer")
    return block.model_copy(update={name: getattr(own, name) for name in COMMON_FIELDS})


def _may_replace(block: BlockSpec | None, placed: Placement, spec: ModelSpec, context: int) -> bool:
    own, width = replaced_branch(placed).block, spec.hidden_size
    if placed.shares_kv or any(branch.block.weight_sets for branch in placed.branches):
        return False  # a change would reach other layers too, and scores are for one layer at a time
    if spec.spout and own.spout_size(width) != (block.spout_size(width) if block else 0):
        return False  # the spout's projection has rows for each block
    if block is None:  # the layer must keep a block, and a table of positions its place
        has_ffn = placed.slot == "mixer" and spec.layers[placed.layer].ffn is not None
        return has_ffn and len(placed.branches) == 1 and placed.layer != spec.extra_positions_layer
    if isinstance(block, AttentionSpec) and block.window and block.sink_tokens + block.window >= context:
        return False  # no test at this context could see what it loses
    return block.slot == placed.slot and block.adds_positions == own.adds_positions and block != own
