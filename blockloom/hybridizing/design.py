"""A design: one choice for each block of the teacher, and the spec that it comes to."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from blockloom.specs import BlockSpec, ModelSpec
from blockloom.specs.kinds import AttentionSpec
from blockloom.specs.model import SLOTS, parse_spec
from blockloom.specs.parallel import branches_of
from blockloom.specs.schedule import Names, Rule

from .candidates import KEPT, Site


class Choice(NamedTuple):
    """A candidate's name. With a window, the teacher's key and value heads in `global_heads` still see everything."""

    candidate: str = KEPT
    global_heads: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.candidate}_global{len(self.global_heads)}" if self.global_heads else self.candidate


Design = tuple[Choice, ...]


def block_of(site: Site, choice: Choice) -> BlockSpec | None:
    block = site.candidates[choice.candidate]
    if block is None or not choice.global_heads:
        return block
    return block.model_copy(update={"global_kv_heads": len(choice.global_heads)})


def head_order(choice: Choice, kv_heads: int) -> list[int]:
    """The teacher's key and value heads in the student's order, in which the global ones come first."""
    return [*choice.global_heads, *(head for head in range(kv_heads) if head not in choice.global_heads)]


def spec_of(teacher: ModelSpec, sites: Sequence[Site], design: Design) -> ModelSpec:
    """Each distinct block is written once, with the list of its layers."""
    blocks: dict[str, BlockSpec] = dict(teacher.blocks)
    layers: dict[str, dict[Names, list[int]]] = {slot: {} for slot in SLOTS}
    for site, choice in zip(sites, design, strict=True):
        if (block := block_of(site, choice)) is not None:
            names = []
            for own, chosen in zip(site.placement.branches, branches_of(block), strict=True):
                name = own.name if chosen == own.block else choice.name
                while blocks.setdefault(name, chosen) != chosen or name in names:  # the name is another block's
                    name += f"_{own.name}"
                names.append(name)
            layers[site.placement.slot].setdefault(tuple(names), []).append(site.placement.layer)

    schedule = teacher.schedule.model_dump(mode="json")
    for slot, named in layers.items():
        if any(choice != Choice() for site, choice in zip(sites, design, strict=True) if site.placement.slot == slot):
            schedule[slot] = _rules(named, teacher.num_layers)
    used = {name for rules in schedule.values() for rule in rules for name in Rule.model_validate(rule).names}
    blocks = {name: block for name, block in blocks.items() if name in used}
    changes = {"name": f"{teacher.name}-hybrid", "blocks": blocks, "schedule": schedule}
    return parse_spec(teacher.to_dict() | changes, "the hybrid")


def _rules(layers: dict[Names, list[int]], num_layers: int) -> list[dict[str, object]]:
    """A rule for each name, the commonest first. If no slot is empty, that first one needs no list."""
    names = sorted(layers, key=lambda name: -len(layers[name]))
    rules: list[dict[str, object]] = [{"use": name, "layers": layers[name]} for name in names]
    if sum(map(len, layers.values())) == num_layers:
        del rules[0]["layers"]
    return rules


def design_digest(design: Design) -> str:
    return hashlib.sha256(json.dumps(design).encode()).hexdigest()[:16]


def largest_window(blocks: Iterable[BlockSpec | None], context: int) -> int:
    """Of those that hide something within the context; 0 if there is none."""
    branches = (branch for block in blocks if block is not None for branch in branches_of(block))
    windows = (block.window for block in branches if isinstance(block, AttentionSpec))
    return max((window for window in windows if window and window < context), default=0)
