"""Every registered kind has the shared properties, and a kind from outside the package is treated like the rest."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from ruamel.yaml import YAML
from tiny import KINDS

import blockloom as bl
from blockloom import specs
from blockloom.blocks import BLOCKS
from blockloom.compile.regions import has_compiler
from blockloom.specs import BLOCK_SPECS
from blockloom.specs.schema import json_schema
from blockloom.testing import PROPERTIES, check_block

EXAMPLE = Path(__file__).parents[2] / "examples" / "linear_attention"
RUNNABLE = [name for name, property in PROPERTIES.items() if has_compiler() or not property.compiles]

pytestmark = pytest.mark.filterwarnings("error:.*cannot be replayed")

# CI has no time to compile every kind alone. It takes the main ones that no other test compiles in this way.
COMPILED_IN_CI = {
    "compiled_equals_eager": {"mla", "kda", "gated_delta", "mamba2", "short_conv"},
    "compiled_gradients_equal_the_reference": {"attention", "mla", "short_conv"},
}


def marks(kind, name):
    if not PROPERTIES[name].compiles:
        return []
    return [pytest.mark.slow] if kind in COMPILED_IN_CI[name] else [pytest.mark.slow, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("kind", "name"),  # an ext block is the mlp's module with other defaults, so it is not compiled a second time
    [
        pytest.param(kind, name, marks=marks(kind, name))
        for kind in KINDS
        for name in RUNNABLE
        if kind != "ext" or not PROPERTIES[name].compiles
    ],
)
def test_every_kind(kind, name):
    check_block(kind, [name])


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    yield importlib.import_module("linear_attention").LinearAttention
    del sys.modules["linear_attention"], BLOCKS["linear_attention"], BLOCK_SPECS["linear_attention"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks("linear_attention", name)) for name in RUNNABLE])
def test_the_example_block_has_every_property(example, name):
    check_block("linear_attention", [name])


@pytest.fixture
def brief_shrinking(monkeypatch):
    """Hypothesis would spend most of a minute on making a failure smaller."""
    monkeypatch.setattr("hypothesis.internal.conjecture.engine.MAX_SHRINKING_SECONDS", 1)


def test_a_block_that_lets_pads_into_its_state_is_caught(example, monkeypatch, brief_shrinking):
    forward = example.forward

    def leaky(self, x, state, context):
        return forward(self, x, state, type(context)(**vars(context) | {"mask": torch.ones_like(context.mask)}))

    monkeypatch.setattr(example, "forward", leaky)
    with pytest.raises(AssertionError, match="error"):
        check_block("linear_attention", ["a_padded_row_equals_that_row_alone"], examples=30, num_heads=2)


def test_a_tensor_that_is_never_initialised_is_caught(monkeypatch, brief_shrinking):
    monkeypatch.delattr(BLOCKS["mamba"], "reset_parameters")
    with pytest.raises(AssertionError):
        check_block("mamba", ["every_tensor_is_initialised"], examples=1)


def test_unknown_names_are_refused():
    with pytest.raises(bl.InputError, match="unknown kind 'nothing'"):
        check_block("nothing")
    with pytest.raises(bl.InputError, match="no property is named 'nothing'"):
        check_block("mlp", ["nothing"])


def test_an_installed_block_is_found_by_its_entry_point(tmp_path):
    shutil.copy(EXAMPLE / "linear_attention.py", tmp_path)
    (metadata := tmp_path / "blockloom_linear_attention-0.1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: blockloom-linear-attention\nVersion: 0.1.0\n")
    (metadata / "entry_points.txt").write_text("[blockloom.blocks]\nlinear_attention = linear_attention\n")

    def run(*arguments):
        command, environment = [sys.executable, "-m", "blockloom", *arguments], os.environ | {"PYTHONPATH": tmp_path}
        return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)

    assert run("verify", EXAMPLE / "model.yaml", "--backend", "eager", "--json")["passed"]
    jsonschema.validate(YAML(typ="safe").load(EXAMPLE / "model.yaml"), run("schema"))
    with pytest.raises(bl.SpecError, match="unknown kind 'linear_attention'"):
        bl.load_spec(EXAMPLE / "model.yaml")


def test_the_schema_takes_every_preset_and_refuses_a_stray_field():
    validator = jsonschema.Draft202012Validator(json_schema())
    for path in (Path(specs.__file__).parent / "presets").glob("*.yaml"):
        validator.validate(data := YAML(typ="safe").load(path))
        validator.validate(bl.load_spec(data).to_dict())
    assert not validator.is_valid(data | {"blocks": {"x": {"kind": "mlp", "intermediate_size": 4, "top_k": 1}}})
