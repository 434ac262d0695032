"""The JSON Schema of specs, with every block kind that is registered or installed."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

from pydantic import Field, create_model

from .block import known_kinds, spec_class
from .loading import presets
from .model import ModelSpec

Schema = dict[str, Any]

_EXTENDS = "A preset, or a file or checkpoint folder relative to this file, that this spec changes."


def full_schema(kinds: Iterable[str]) -> Schema:
    """The schema of a spec that is written out in full, with a description for every field."""
    block: Any = reduce(operator.or_, map(spec_class, kinds))
    blocks: Any = dict[str, block]
    field: Any = blocks, Field(description=ModelSpec.model_fields["blocks"].description)
    model = create_model("ModelSpec", __base__=ModelSpec, __doc__=ModelSpec.__doc__, blocks=field)
    schema = model.model_json_schema()
    for definition in schema["$defs"].values():
        if kind := definition["properties"].get("kind"):
            kind.setdefault("description", definition.get("description", "The kind of block."))
    extends = {"type": "string", "description": _EXTENDS, "examples": presets()}
    editors = {"type": "string", "description": "Where editors find this schema. Blockloom ignores it."}
    schema["properties"] = {"extends": extends, **schema["properties"], "$schema": editors}
    return schema


def json_schema() -> Schema:
    """The schema for editors. A spec with `extends` may leave out any field, remove blocks, and have dotted keys."""
    schema = full_schema(known_kinds())
    definitions, block = schema["$defs"], schema["properties"]["blocks"]["additionalProperties"]
    complete = _demands(schema, definitions)
    for definition in schema, *definitions.values():
        definition.pop("required", None)
    block["anyOf"].append({"type": "null"})
    dotted = r"^[^.]+\."
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "patternProperties": {dotted: {"description": "With `extends`: replaces the one value at this path."}},
        "if": {"not": {"required": ["extends"]}},
        "then": complete | {"propertyNames": {"not": {"pattern": dotted}}},
    }


def _demands(node: Schema, definitions: Schema) -> Schema:
    """Only the `required` of a schema, at every depth."""
    options = [definitions[each["$ref"].rpartition("/")[2]] for each in node.get("anyOf", [node]) if "$ref" in each]
    if len(options) > 1:  # a block: its class has its kind as a default, but a spec must name it
        cases = [
            {"if": {"properties": {"kind": each["properties"]["kind"]}}, "then": demands}
            for each in options
            if (demands := _demands(each, definitions))
        ]
        return {"type": "object", "required": ["kind"], "allOf": cases}
    node = options[0] if options else node
    found = {"required": node["required"]} if "required" in node else {}
    for name, field in node.get("properties", {}).items():
        if inner := _demands(field, definitions):
            found.setdefault("properties", {})[name] = inner | {"description": field.get("description", "")}
    if isinstance(entry := node.get("additionalProperties"), dict):
        found["additionalProperties"] = _demands(entry, definitions)
    return found
