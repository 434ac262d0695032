"""Replies that are held to a JSON schema. The models are random, so only the constraint can make their output valid."""

import json
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from texts import text_model, text_tokenizer
from tiny import mixture, random_model

import blockloom as bl
from blockloom.engine.json_schema import schema_constraints

SCHEMA = {
    "type": "object",
    "properties": {
        "名": {"type": "string", "maxLength": 4},
        "n": {"type": "integer", "minimum": -5, "maximum": 300},
        "of": {"type": "array", "items": {"enum": ["a .", None, 1.5]}, "maxItems": 2},
    },
    "required": ["名", "n"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def engine():
    return bl.Engine(text_model(), 4, 128, "eager")


def assert_valid(results, schema=SCHEMA):
    for result in results:
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize("options", [{}, {"ignore_eos": True}, {"eos_token_id": 70, "frequency_penalty": 0.5}])
def test_every_sample_is_valid(engine, options):
    results = engine.complete(["x"] * 4, 100, json_schema=SCHEMA, temperature=2, top_k=0, seed=0, **options)
    assert_valid(results)
    assert len({result.text for result in results}) == 4


def test_the_likeliest_allowed_token_is_chosen(engine):
    digits = engine.tokenizer.convert_tokens_to_ids(list("3579"))
    logits = engine.logits([engine.tokenizer("x")["input_ids"]])[0, -1]
    assert engine.generate("x", json_schema={"enum": [3, 5, 7, 9]}) == "3579"[logits[digits].argmax()]


def test_the_end_token_may_follow_only_a_whole_value(engine):
    eager_to_end = {engine.tokenizer.eos_token_id: 100}
    (result,) = engine.complete("x", json_schema={"type": "integer", "minimum": 1000}, logit_bias=eager_to_end)
    assert 1000 <= json.loads(result.text) < 100_000
    assert result.token_ids[-1] == engine.tokenizer.eos_token_id


def test_a_pydantic_class_and_token_ids(engine):
    class Pet(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat", "dog"]

    (result,) = engine.complete([[1, 2]], json_schema=Pet, ignore_eos=True)
    assert Pet.model_validate_json(result.text).kind in ("cat", "dog")


def test_a_tokenizer_that_llguidance_cannot_read_and_that_cleans_spaces():
    tokenizer = bl.load_tokenizer(Path(__file__).parents[1] / "golden" / "tokenizer", clean_up_tokenization_spaces=True)
    model = random_model(mixture({"vocab_size": len(tokenizer) + 2}))
    engine = bl.Engine(model, 4, 80, "eager", tokenizer=tokenizer)
    assert_valid(engine.complete(["あ"] * 4, 70, json_schema=SCHEMA, temperature=2, top_k=0, seed=0))
    assert engine.generate("あ", json_schema={"const": "é ."}) == '"é ."'


def test_a_constraint_can_go_back_to_an_earlier_reply():
    tokenizer = text_tokenizer()
    used, fresh = schema_constraints(SCHEMA, tokenizer, len(tokenizer), frozenset(), 2)
    ended, begun = (tokenizer(text)["input_ids"] for text in ('{"名": "a", "n": 1}', '{"名": "b'))
    assert used.is_finished(ended)
    assert np.array_equal(used.allowed(np.array(begun)), fresh.allowed(np.array(begun)))
    assert not used.is_finished(begun)


def test_a_long_chain_of_references_does_not_overflow_the_stack(engine):
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(3000)} | {"3000": {"const": 7}}
    assert engine.generate("x", json_schema={"$ref": "#/$defs/0", "$defs": chain}) == "7"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "use anyOf"),
        ({"$ref": "#"}, "no value satisfies it"),
        ({"$ref": "#/missing"}, "cannot be enforced"),
        ({"const": {1, 2}}, "is not JSON"),
        ("{}", "must be a dict"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(engine, schema, message):
    with pytest.raises(bl.InputError, match=message):
        engine.generate("x", json_schema=schema)
