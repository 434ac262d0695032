"""From a point of the space to a design, and the checks that drop most points before any weights exist."""

import hashlib
import json
import pickle
from collections import Counter
from collections.abc import Callable, Container, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from blockloom.common.errors import BlockloomError, SpecError
from blockloom.specs import BlockSpec, ModelSpec, estimate
from blockloom.specs.block import spec_class
from blockloom.specs.families.fitting import explicit
from blockloom.specs.formats import format_problem
from blockloom.specs.kinds import AttentionSpec, SwitchSpec
from blockloom.specs.layers import Branch
from blockloom.specs.model import assign_path, parse_spec
from blockloom.specs.solving import Unreachable, solve_width
from blockloom.specs.writing import brief

from .dimensions import Choices
from .space import SPEEDS, Point, Space

Check = Callable[[ModelSpec], object]
"""Raises a `BlockloomError` for a spec that cannot be used."""


@dataclass(frozen=True)
class Candidate:
    point: Point
    spec: ModelSpec
    design: str
    metrics: dict[str, float]


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:24]


def design_of(spec: ModelSpec, length: int | None = None) -> str:
    """A digest that is equal for specs that compute the same function, on sequences of up to `length` tokens.

    Names, rules and unused blocks don't count, and neither does a default that is written out.
    """
    fields = {name: explicit(_without_idle_limit(spec.blocks[name], length), spec) for name in spec.uses}
    # Weight sets are left out here, since `describe` says what is shared.
    blocks = {name: digest(own | {"weight_sets": None}) for name, own in fields.items()}
    first_uses: dict[tuple[str, int], int] = {}  # of each set of weights

    def describe(index: int, branch: Branch) -> str:
        first_use = first_uses.setdefault((branch.name, branch.weight_set), index)
        beside, shared = "+" if branch.position else "", "" if branch.owns_weights else f"={first_use}"
        source = f"<{branch.kv_source.layer}.{branch.kv_source.position}" if branch.kv_source else ""
        return f"{beside}{blocks[branch.name]}{shared}{source}"

    order = " ".join(describe(index, branch) for index, branch in enumerate(spec.branches))
    outer = spec.model_dump(mode="json", exclude_defaults=True, exclude={"name", "num_layers", "blocks", "schedule"})
    return digest([outer, order])


def _without_idle_limit(block: BlockSpec, length: int | None) -> BlockSpec:
    """The block without a window or an expert capacity that sequences of `length` tokens never reach."""
    if length is None:
        return block
    if isinstance(block, AttentionSpec) and block.entries(length - 1) == length - 1:  # the last token predicts nothing
        return block.model_copy(update={"window": None, "sink_tokens": 0, "global_kv_heads": 0})
    if isinstance(block, SwitchSpec) and (block.expert_capacity or length) >= length:
        return block.model_copy(update={"expert_capacity": None, "overflow": "identity"})
    return block


class CandidateFilter:
    """Turns points into candidates, and counts the points that it drops, by reason."""

    def __init__(self, space: Space, check: Check = lambda spec: None) -> None:
        self.space, self.check = space, check
        self.dropped: Counter[str] = Counter()
        self.first_problem: str | None = None
        base = brief(space.base)
        self._base = pickle.dumps(base)  # unpickling is the quickest way to make deep copies
        self._paths = sorted(space.vary, key=lambda path: path.count("."))  # so that a block is set before its fields
        self._fields = _inapplicable_fields(space)

    def spec(self, point: Point) -> ModelSpec:
        data = self._data(point)
        if fixed := self.space.fixed_parameters:
            count = round(fixed.count or estimate(self.space.base).parameters)
            return solve_width(data, fixed.solve, count, fixed.multiple_of, fixed.tolerance)
        # `parse_spec` words its errors well but slowly, and only the first problem is ever shown.
        return ModelSpec.model_validate(data) if self.first_problem else parse_spec(data, "candidate")

    def design(self, spec: ModelSpec) -> str:
        """Equal for specs that the space's task cannot tell apart."""
        return design_of(spec, self.space.task.longest if self.space.task else None)

    def _data(self, point: Point) -> dict[str, Any]:
        data: dict[str, Any] = pickle.loads(self._base)
        for path in self._paths:
            value = self.space.vary[path].value(point[path])
            assign_path(data, path, deepcopy(value) if isinstance(value, dict | list) else value)
        for name, kinds in self._fields.items():  # a field that only the block's other kinds have does not apply
            block = data["blocks"].get(name) if isinstance(data["blocks"], dict) else None
            if isinstance(block, dict) and isinstance(block.get("kind"), str):
                for field in kinds.get(block["kind"], ()):
                    block.pop(field, None)
        return data

    def admit(self, point: Point, taken: Container[str]) -> Candidate | None:
        """The point's candidate, unless it is invalid, too large, among those `taken`, or unfit for the format."""
        space, load = self.space, self.space.workload
        try:
            spec = self.spec(point)
            if space.needs(SPEEDS) and (spec.learned_positions or load.context) < load.context:
                raise SpecError(f"learned_positions ({spec.learned_positions}) is below the context ({load.context})")
            if spec.head.num_labels and (space.task or space.needs(SPEEDS)):
                raise SpecError("a classifier predicts no tokens, so it has no quality or speed here")
            self.check(spec)
        except (BlockloomError, ValidationError) as error:
            reason = "not at the fixed parameter count" if isinstance(error, Unreachable) else "invalid"
            self._drop(reason, str(error).removeprefix("candidate:").strip())
            return None
        if not self.meets(metrics := self.sizes(spec)):
            return None
        if (design := self.design(spec)) in taken:
            self.dropped["duplicate"] += 1
            return None
        if space.format and (problem := format_problem(spec, space.format)):
            self._drop(f"not in the {space.format} format", problem)
            return None
        return Candidate(point, spec, design, metrics)

    def _drop(self, reason: str, problem: str) -> None:
        self.dropped[reason] += 1
        self.first_problem = self.first_problem or problem

    def sizes(self, spec: ModelSpec) -> dict[str, float]:
        load = self.space.workload
        cost = estimate(spec, load.context, load.batch_size, load.dtype)
        return {
            "parameters": cost.parameters,
            "active_parameters": cost.active_parameters,
            "cache_bytes": cost.kv_cache_bytes + cost.state_bytes,
        }

    def meets(self, metrics: Mapping[str, float]) -> bool:
        if broken := self.space.violated_constraint(metrics):
            self.dropped[f"{broken} out of bounds"] += 1
        return broken is None


def _inapplicable_fields(space: Space) -> dict[str, dict[str, set[str]]]:
    """For each block whose kind varies, and each of its kinds, the fields that only its other kinds have."""
    kinds: dict[str, list[Any]] = {}
    for path, dimension in space.vary.items():
        match path.split("."), dimension:
            case ["blocks", name, "kind"], Choices(choices=choices):
                kinds.setdefault(name, []).extend(choices)
            case ["blocks", name], Choices(choices=choices):
                kinds.setdefault(name, []).extend(block.get("kind") for block in choices if isinstance(block, dict))
    inapplicable = {}
    for name, own in kinds.items():
        if name in space.base.blocks:
            own.append(space.base.blocks[name].kind)
        try:
            fields = {kind: set(spec_class(kind).model_fields) for kind in map(str, own)}
        except ValueError as error:
            raise SpecError(f"vary: blocks.{name}: {error}") from None
        inapplicable[name] = {kind: set().union(*fields.values()) - known for kind, known in fields.items()}
    return inapplicable


def count_reasons(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common()) or "none"
