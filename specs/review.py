"""What `blockloom validate` says of a source: every error, or else notes on what has no effect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from blockloom.common.errors import BlockloomError, SpecError

from .block import SLOTS
from .documents import Place
from .extending import override
from .limits import bounded
from .loading import SpecSource, read_source, spec_of
from .model import ModelSpec
from .problems import MAX_REPORTED, Problem, problems_of

_OVERRIDES = "--set"


@dataclass(frozen=True)
class Review:
    spec: ModelSpec | None
    """None if there are errors."""
    errors: tuple[Problem, ...] = ()
    notes: tuple[Problem, ...] = ()


def review(source: SpecSource, overrides: Mapping[str, Any] | None = None, revision: str | None = None) -> Review:
    """Check a source, and then the same with overrides, as every command takes them."""
    try:
        document = read_source(source, revision)
    except BlockloomError as error:
        return Review(None, getattr(error, "problems", ()) or (Problem((), str(error)),))
    errors: list[Problem] = []
    try:
        spec = spec_of(document)
        document.data = spec.to_dict()
    except SpecError as error:
        errors += problems_of(error)
    if overrides:
        document.files.insert(0, _OVERRIDES)
        for path, value in bounded(overrides, _OVERRIDES).items():
            override(document, path, value, Place.of(value, _OVERRIDES))
        try:
            spec = spec_of(document)
        except SpecError as error:
            errors += problems_of(error)
    if errors:
        return Review(None, tuple({str(problem): problem for problem in errors}.values()))
    return Review(spec, (), tuple(document.locate(islice(_notes(spec), MAX_REPORTED))))


def _notes(spec: ModelSpec) -> Iterator[Problem]:
    for slot in SLOTS:
        later: set[int] = set()
        for number, rule in reversed(list(enumerate(getattr(spec.schedule, slot)))):
            path, taken = ("schedule", slot, number), rule.taken(spec.num_layers)
            if not taken:
                fix = f"remove it, or make its conditions meet within layers 0 to {spec.num_layers - 1}"
                yield Problem(path, "the rule takes no layer", fix)
            elif later.issuperset(taken):
                yield Problem(path, "the rule takes no layer, since later rules win them all", "move it down the list")
            elif beyond := [index for index in rule.layers or () if not -spec.num_layers <= index < spec.num_layers]:
                fix = f"layers count from 0, so the last is {spec.num_layers - 1}"
                if beyond[0] < 0:
                    fix = f"counted from the end, the first layer is {-spec.num_layers}"
                yield Problem((*path, "layers"), f"there is no layer {beyond[0]}", fix)
            if len(later) < spec.num_layers:
                later.update(taken)
    for name, block in spec.blocks.items():
        if name not in spec.uses:
            fix = f"remove it, or give it a layer under schedule.{block.slot}"
            yield Problem(("blocks", name), "the block is never used", fix)
        elif block.weight_sets and block.weight_sets >= spec.uses[name]:
            message = f"no layers share weights, since only {spec.uses[name]} use the block"
            yield Problem(("blocks", name, "weight_sets"), message, "lower it, or remove it")
