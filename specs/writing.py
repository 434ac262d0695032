"""A spec as short YAML, for people to read and edit."""

import io
from collections import Counter
from itertools import cycle, islice
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from .kinds import AttentionSpec, MLASpec
from .model import SLOTS, ModelSpec

_SHORT_PATTERN = 4  # a pattern of up to this many entries reads better than rules


def brief(spec: ModelSpec) -> dict[str, Any]:
    """The spec as plain data, without the fields that are at their defaults."""
    data = spec.model_dump(mode="json", exclude_defaults=True)
    data["blocks"] = {name: {"kind": spec.blocks[name].kind} | block for name, block in data["blocks"].items()}
    for slot, rules in data["schedule"].items():
        data["schedule"][slot] = [rule if "pattern" in rule else {"use": None} | rule for rule in rules]
    return data


def with_short_schedule(spec: ModelSpec) -> ModelSpec:
    """The same model, with each slot that is one long `pattern`, as a config gives it, written as a few rules."""
    changes = {}
    for slot in SLOTS:
        rules = brief(spec)["schedule"].get(slot, [])
        if len(rules) == 1 and rules[0].keys() == {"pattern"} and len(pattern := rules[0]["pattern"]) > _SHORT_PATTERN:
            uses = [tuple(use) if isinstance(use, list) else use for use in islice(cycle(pattern), spec.num_layers)]
            (usual, _), *others = Counter(uses).most_common()
            exceptions = [{"use": use} | _conditions([each == use for each in uses]) for use, _ in others]
            changes[f"schedule.{slot}"] = [{"use": usual}, *exceptions]
    return spec.replace(changes)


def _conditions(wanted: list[bool]) -> dict[str, object]:
    """The fields of a rule that takes exactly the wanted layers."""
    layers = [index for index, is_wanted in enumerate(wanted) if is_wanted]
    first, last = layers[0], layers[-1]
    period = layers[1] - first if len(layers) > 1 else 1
    if len(layers) == 1 or layers != list(range(first, last + 1, period)):
        return {"layers": layers}
    start = first if first >= period else 0
    stop = last + 1 if last + period < len(wanted) else None
    return {"period": period, "offset": first % period, "start": start, "stop": stop}


def spec_yaml(spec: ModelSpec) -> str:
    """With one line for each block, each rule and each section."""
    data = {"version": spec.version, **brief(spec)}
    for name, block in data["blocks"].items():
        if block.get("rope") == {} and isinstance(spec.blocks[name], AttentionSpec | MLASpec):
            block["rope"] = True  # an empty mapping means the same, but looks switched off
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.width = 2**16
    yaml.indent(sequence=4, offset=2)
    yaml.dump({key: _on_lines(value, {"blocks": 1, "schedule": 2}.get(key, 0)) for key, value in data.items()}, text)
    return text.getvalue()


def _on_lines(value: object, depth: int) -> object:
    """Mark the mappings that are `depth` levels down, so that each is written on one line."""
    if isinstance(value, list) and depth:
        return [_on_lines(item, depth - 1) for item in value]
    if not isinstance(value, dict):
        return value
    if depth:
        return {key: _on_lines(item, depth - 1) for key, item in value.items()}
    mapping = CommentedMap(value)
    mapping.fa.set_flow_style()
    return mapping
