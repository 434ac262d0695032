"""The manual's reference page for specs, from the schema. `python -m blockloom.specs.reference` prints it."""

import json
import sys
from collections.abc import Iterator

from blockloom.common.quantities import LENGTH_PATTERN

from . import kinds
from .base import MAX_SIZE
from .block import BLOCK_SPECS, COMMON_FIELDS, BlockSpec
from .schema import Schema, full_schema

_INTRODUCTION = f"""\
# Spec reference

<!-- Generated from the fields' docstrings: python -m blockloom.specs.reference > docs/spec-reference.md -->

Every field of a [spec](specs.md), as `blockloom schema` describes it. [Blocks](blocks.md) says what each kind computes.
A size is a whole number from 1, and an index one from 0, to {MAX_SIZE:,}.
A length is a size that may also be written as `32k` or `1M`, where `k` is 1,024 and `M` is 1,024 × 1,024.
A layer is an index, or a negative number that counts from the end: -1 is the last.
"""
_SECTIONS = {"Schedule": "schedule", "Rule": "rule", "NormSpec": "norm", "HeadSpec": "head", "SpoutSpec": "spout"}
_INSIDE_BLOCKS = {"RopeSpec": "rope", "RopeScaling": "scaling", "ProjectionScales": "projection_scales"}
_EVERY_BLOCK = "A block of any kind can have these fields. [Wiring layers](wiring.md) shows them in use."
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {"string": "text", "boolean": "flag", "integer": "whole number", "object": "mapping"}


def reference() -> str:
    built_in = {cls.__name__: kind for kind, cls in BLOCK_SPECS.items() if cls.__module__.startswith(kinds.__name__)}
    schema = full_schema(built_in.values())
    mixers_first = sorted(built_in.items(), key=lambda item: (BLOCK_SPECS[item[1]].slot != "mixer", item[1]))
    titles = _SECTIONS | dict(mixers_first) | _INSIDE_BLOCKS
    lines = [_INTRODUCTION, *_section("Top level", schema, titles)]
    for name in sorted(schema["$defs"], key=list(titles).index):
        definition = schema["$defs"][name]
        if name == mixers_first[0][0]:
            lines += _section("Every block", BlockSpec.model_json_schema() | {"description": _EVERY_BLOCK}, titles)
        own = {key: field for key, field in definition["properties"].items() if key not in COMMON_FIELDS}
        lines += _section(f"`{titles[name]}`", definition | {"properties": own}, titles)
    return "\n".join(lines)


def _section(title: str, schema: Schema, titles: dict[str, str]) -> Iterator[str]:
    yield f"## {title}\n\n{schema['description']}\n\n| Field | Type | Default | Meaning |\n|---|---|---|---|"
    for name, field in schema["properties"].items():
        if name == "kind":
            continue
        default = field.get("default")
        unset = "required" if name in schema.get("required", ()) else ""
        written = default if isinstance(default, str) else json.dumps(default)
        default = unset if default is None or isinstance(default, dict) else f"`{written}`"
        yield f"| `{name}` | {_type(field, titles)} | {default} | {field['description']} |"
    yield ""


def _type(field: Schema, titles: dict[str, str]) -> str:
    if "$ref" in field:
        title = titles[field["$ref"].rpartition("/")[2]]
        return f"[{title}](#{title})"
    if any(option.get("pattern") == LENGTH_PATTERN for option in field.get("anyOf", ())):
        return "length"
    if "anyOf" in field:
        return " or ".join(_type(option, titles) for option in field["anyOf"] if option.get("type") != "null")
    if "enum" in field or "const" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    if field["type"] == "array":
        entry = _type(field["items"], titles)
        return f"list of ({entry})" if " or " in entry else f"list of {entry}"
    if field.get("maximum") == MAX_SIZE:
        return "size" if "minimum" not in field else "index" if field["minimum"] == 0 else "layer"
    bounds = ", ".join(f"{sign} {field[key]:g}" for key, sign in _BOUNDS.items() if key in field)
    return f"{_TYPES.get(field['type'], field['type'])} {bounds}".rstrip()


if __name__ == "__main__":
    sys.stdout.buffer.write(reference().encode())
