"""The JSON Schema, and the reference page that is made from it."""

from pathlib import Path

import jsonschema
import pytest

from blockloom.specs import BLOCK_SPECS, load_spec
from blockloom.specs.loading import parse_yaml
from blockloom.specs.reference import reference
from blockloom.specs.schema import json_schema

ROOT = Path(__file__).parents[2]
SCHEMA = json_schema()
FULL, BASED = load_spec("jamba-7m").to_dict(), {"extends": "jamba-7m"}


def test_the_reference_page_is_current():
    page = (ROOT / "docs/spec-reference.md").read_text(encoding="utf-8")
    assert page == reference(), "run: python -m blockloom.specs.reference > docs/spec-reference.md"


def test_every_field_is_described():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert {cls.__name__ for cls in BLOCK_SPECS.values() if "blockloom" in cls.__module__} <= SCHEMA["$defs"].keys()
    for section in SCHEMA, *SCHEMA["$defs"].values():
        assert [name for name, field in section["properties"].items() if not field.get("description")] == []


def with_block(block):
    return FULL | {"blocks": FULL["blocks"] | {"more": block}}


@pytest.mark.parametrize(
    ("data", "valid"),
    [
        (FULL | {"$schema": "spec.schema.json"}, True),
        (BASED | {"blocks": {"experts": {"top_k": 1}}, "schedule.mixer.1.offset": 2}, True),
        (BASED | {"blocks": {"attn": None}, "schedule": {"mixer": [{"use": "ssm"}]}}, True),
        (BASED | {"blocks": {"experts": {"topk": 1}}}, False),
        (BASED | {"num_layers": True}, False),
        (FULL | {"head.tied": True}, False),
        ({key: value for key, value in FULL.items() if key != "hidden_size"}, False),
        (with_block({"kind": "attention", "num_heads": 2, "rope": True}), True),
        (with_block({"kind": "attention", "num_heads": 2, "rope": {"scaling": {"type": "yarn"}}}), False),
        (with_block({"kind": "attention"}), False),
        (with_block({"expand": 2}), False),
        (with_block(None), False),
    ],
)
def test_the_schema_agrees_with_the_loader(data, valid):
    assert jsonschema.Draft202012Validator(SCHEMA).is_valid(data) == valid
    if valid:
        load_spec(data)
    else:
        with pytest.raises(ValueError, match="spec"):
            load_spec(data)


def test_an_extending_example_fits_the_schema():
    data = parse_yaml((ROOT / "examples/hybrid-deep.yaml").read_bytes(), "example")
    assert jsonschema.Draft202012Validator(SCHEMA).is_valid(data)
