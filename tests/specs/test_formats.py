"""Which formats a spec fits, and what a refusal of GGUF says about llama.cpp's converter."""

import pytest
from hypothesis import given

import blockloom as bl
from blockloom.specs.formats import FORMATS, format_problem
from blockloom.testing.strategies import model_specs

ROUTE = "convert_hf_to_gguf.py"
CONVERTED = ("mixtral", "qwen2", "qwen3-4b", "qwen3-30b", "gpt2", "mamba", "bamba", "granite", "nemotron", "lfm2")


@pytest.mark.parametrize(
    ("preset", "changes", "misfits"),
    [
        ("jamba-7m", {}, []),
        ("bamba-9b", {}, ["gguf"]),
        ("qwen3.5-27b", {}, []),
        ("qwen3-next-80b-a3b", {}, []),
        ("jamba-7m", {"blocks.attn.window": 8}, ["transformers", "gguf"]),
        ("jamba-7m", {"schedule.mixer": [{"pattern": ["attn", "attn", "ssm"]}]}, ["transformers"]),
    ],
)
def test_a_spec_fits_the_formats_that_can_hold_it(preset, changes, misfits):
    spec = bl.load_spec(preset).replace(changes)
    assert [format for format in FORMATS if format_problem(spec, format)] == misfits


@given(model_specs())
def test_every_spec_gets_an_answer(spec):
    assert format_problem(spec, "blockloom") is format_problem(spec, "remote-code") is None
    for format in ("transformers", "gguf"):
        problem = format_problem(spec, format)
        assert problem is None or problem.startswith(f"{spec.name} fits no")


def test_an_unknown_format_is_refused():
    with pytest.raises(bl.InputError, match="remote-code, transformers, gguf, not 'onnx'"):
        format_problem(bl.load_spec("gpt2"), "onnx")


@pytest.mark.parametrize("preset", [name for name in bl.presets() if name.startswith(CONVERTED)])
def test_the_refusal_of_gguf_names_the_converter(preset):
    assert ROUTE in format_problem(bl.load_spec(preset), "gguf")


@pytest.mark.parametrize(
    ("preset", "changes", "warning"),
    [
        ("mistral-7b", {}, "sliding_window = 4096"),
        ("qwen3-4b", {"blocks.dense.activation": "gelu"}, 'hidden_act = "gelu"'),
        ("mamba-130m", {"blocks.ssm.expand": 3}, "expand = 3"),
        ("gpt2", {"blocks.dense.intermediate_size": 99}, "n_inner = 99"),
        ("gpt2", {"head.num_labels": 2, "head.tied": False}, ""),
        ("gptsan-240m", {}, ""),
        ("jamba-7m", {"blocks.attn.window": 8}, ""),
    ],
)
def test_the_converter_is_not_advised_where_it_would_fail_or_change_the_model(preset, changes, warning):
    problem = format_problem(bl.load_spec(preset).replace(changes), "gguf")
    assert ROUTE not in problem
    assert warning in problem
    assert ("converter" in problem) == bool(warning)
