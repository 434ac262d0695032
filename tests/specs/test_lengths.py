"""Lengths that are written as `32k`."""

import re
from typing import get_args, get_type_hints

import jsonschema
import pytest
from spaces import space
from tiny import mixture

import blockloom as bl
from blockloom.cli import app, options
from blockloom.searching import load_space
from blockloom.specs.schema import json_schema


def test_a_spec_stores_the_number():
    scaling = {"type": "yarn", "factor": 4.0, "original_length": "8k"}
    spec = mixture({"learned_positions": "1M", "blocks.attn.rope.scaling": scaling})
    assert (spec.learned_positions, spec.blocks["attn"].rope.scaling.original_length) == (2**20, 8192)
    assert (
        bl.load_spec("jamba-7m").replace({"blocks.attn.window": "32K"}).to_dict()["blocks"]["attn"]["window"] == 32768
    )
    jsonschema.validate(spec.to_dict() | {"learned_positions": "32k"}, json_schema())


def test_counts_of_tokens_are_lengths():
    counts = {"blocks.attn.window": "4k", "blocks.attn.sink_tokens": "1k", "blocks.switch.expert_capacity": "2k"}
    spec = mixture(counts | {"prefix_lm": False})
    assert (spec.blocks["attn"].sink_tokens, spec.blocks["switch"].expert_capacity) == (1024, 2048)


@pytest.mark.parametrize("text", ["0k", "-1k", "1.5k", "k", "32", "32 k", "32k\n", "٣k", "65M", "9" * 5000 + "k"])
def test_other_texts_are_refused(text):
    with pytest.raises(bl.SpecError, match="learned_positions"):
        mixture({"learned_positions": text})


@pytest.mark.parametrize("text", ["1.5k", "32kb"])
def test_a_near_miss_is_shown_the_form(text):
    with pytest.raises(bl.SpecError, match="as in 32k"):
        mixture({"learned_positions": text})


def test_python_arguments():
    model = bl.build(mixture({"learned_positions": None}))
    assert bl.estimate(model.spec, "2k") == bl.estimate(model.spec, 2048)
    assert model.new_cache(1, "1k").max_length == bl.Engine(model, 1, "1k", "eager").max_length == 1024
    with pytest.raises(bl.InputError, match="context must be a whole number, or a text such as '32k', not '2g'"):
        bl.estimate(model.spec, "2g")


def test_a_search_space():
    vary = {"blocks.attn.window": ["1k", "4k"], "learned_positions": {"min": "4k", "max": "8k"}}
    start = [{"blocks.attn.window": 4096}]
    loaded = load_space(space(vary=vary, start_with=start, workload={"context": "2k"}, task={"length": "1k"}))
    assert (loaded.workload.context, loaded.task.length) == (2048, 1024)
    assert loaded.starting_points() == [{"blocks.attn.window": 1, "learned_positions": 4096}]
    assert loaded.vary["blocks.attn.window"].is_ordered


def test_every_option_that_counts_tokens_takes_them():
    assert options.lengths(["512,4k", "1M"]) == [512, 4096, 2**20]
    for command in app.registered_commands:
        for name, hint in get_type_hints(command.callback, include_extras=True).items():
            if re.search("(length|context|tokens|chunk)$", name) and get_args(hint)[0] in (int, int | None):
                assert get_args(hint)[1].parser is options.length, f"{command.callback.__name__} --{name}"
