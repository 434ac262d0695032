"""int4 weights: the format, and a model that holds them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants
from ranks import GROUPED
from safetensors.torch import load_file
from tiny import mixed_batch, mixture, random_model, tokens

import blockloom as bl
from blockloom.blocks import ops
from blockloom.blocks.weight_formats import INT4
from blockloom.compile.quantize import inference_copy
from blockloom.graphs.modules import formats_of, linear_layers
from blockloom.testing import assert_close

GOLDEN = Path(__file__).parents[1] / "golden"
Q4_0 = GGMLQuantizationType.Q4_0


def names_by_layer(model):
    return {name: format.name for name, format in formats_of(model).items()}


def test_it_is_stored_as_q4_0_and_rounds_no_worse():
    torch.manual_seed(0)
    values = torch.randn(64, 256) ** 3
    values[0, :32] = 0
    scale = INT4.scales(values, lambda own: own)
    weight = INT4.quantize(values, scale)
    blocks = torch.cat([scale.unsqueeze(-1).view(torch.uint8), weight.view(64, -1, 16)], dim=-1).flatten(1)
    ours = INT4.dequantize(weight, scale)
    assert np.array_equal(quants.dequantize(blocks.numpy(), Q4_0), ours.numpy())
    theirs = torch.from_numpy(quants.dequantize(quants.quantize(values.numpy(), Q4_0), Q4_0))
    our_errors, their_errors = ((each - values).square().sum(-1) for each in (ours, theirs))
    assert (our_errors < their_errors).all()


def test_the_head_and_recurrent_blocks_get_int8_and_so_do_rows_that_are_not_whole_groups():
    formats = names_by_layer(bl.build(GROUPED, quantize="int4", device="meta"))
    in_int8 = {name for name, format in formats.items() if format == "int8"}
    assert in_int8 == {name for name in formats if name.startswith(("head.", "layers.0.mixer.", "layers.3.mixer."))}
    assert set(names_by_layer(bl.build(GROUPED, quantize="int4-all", device="meta")).values()) == {"int4"}
    assert set(names_by_layer(bl.build(mixture(), quantize="int4-all", device="meta")).values()) == {"int8"}


@pytest.mark.parametrize("quantize", ["int8", "int4", "int4-all", {"*": "int4", "attn": None}])
def test_the_estimate_is_the_size_of_the_tensors(quantize):
    model = bl.build(GROUPED, quantize=quantize, dtype="bfloat16", device="meta")
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert bl.estimate(GROUPED, quantize=quantize).weight_bytes == held


@torch.no_grad()
def test_it_computes_what_its_rounded_weights_do():
    model, batch = random_model(GROUPED, torch.float32), mixed_batch()
    twin = inference_copy(model, "int4-all")
    for name, plain in linear_layers(model).items():
        plain.assign(twin.get_submodule(name).values())
    expected = model(**batch.inputs()).logits
    with ops.reference_ops():
        assert_close(twin(**batch.inputs()).logits, expected)
    errors = (twin(**batch.inputs()).logits - expected).abs()  # the kernels also round activations
    assert errors.median() < 0.01 * expected.abs().max()


def test_every_way_of_making_it_gives_the_same_tensors(tmp_path):
    model = bl.build(GROUPED, seed=2)
    expected = inference_copy(model, "int4")
    bl.save(model, tmp_path / "plain")
    bl.save(bl.load(tmp_path / "plain", quantize="int4"), tmp_path / "int4")
    manifest = json.loads((tmp_path / "int4" / "blockloom.json").read_text())
    assert manifest["weight_formats"] == names_by_layer(expected)
    for made in (
        bl.load(tmp_path / "int4"),
        bl.load(tmp_path / "int4", quantize="int4"),
        bl.build(GROUPED, seed=2, quantize="int4"),
    ):
        torch.testing.assert_close(made.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_other_formats_read_into_it_and_get_its_values(tmp_path):
    spec = bl.load_spec("jamba-7m").replace({"num_layers": 2, "vocab_size": 64})
    model = bl.build(spec)
    bl.save(model, tmp_path / "plain", "transformers")
    small = bl.load(tmp_path / "plain", quantize="int4-all")
    torch.testing.assert_close(small.state_dict(), inference_copy(model, "int4-all").state_dict(), rtol=0, atol=0)
    bl.save(small, tmp_path / "rounded", "transformers")
    with ops.reference_ops():
        assert_close(bl.load(tmp_path / "rounded")(tokens(1, 9)).logits, small(tokens(1, 9)).logits)


def test_rounding_twice_is_refused(tmp_path):
    bl.save(bl.build(GROUPED, quantize="int8"), tmp_path)
    with pytest.raises(bl.InputError, match="is int8 already"):
        bl.load(tmp_path, quantize="int4")


def test_a_split_that_cuts_a_group_is_refused():
    spec = GROUPED.replace({"blocks.moe.intermediate_size": 96})
    with pytest.raises(bl.InputError, match="48 inputs are not whole groups of 32"):
        bl.build(spec, quantize="int4", device="meta", tensor_parallel=2)


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ([], "must be a JSON object"),
        ({"embedding": "int3"}, "must be int8 or int4"),
        ({"nothing": "int4"}, "no such layer"),
        ({"embedding": "int8"}, "don't match"),
    ],
)
def test_a_manifest_with_wrong_formats_is_refused(tmp_path, formats, message):
    bl.save(bl.build(GROUPED, quantize="int4"), tmp_path)
    manifest = tmp_path / "blockloom.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"weight_formats": formats}))
    with pytest.raises(bl.CheckpointError, match=message):
        bl.load(tmp_path)


@pytest.mark.parametrize(("folder", "formats"), [("version-1-int8", {"int8"}), ("version-2-int4", {"int4", "int8"})])
def test_stored_checkpoints_open(folder, formats):
    model, expected = bl.load(GOLDEN / folder), load_file(GOLDEN / folder / "expected.safetensors")
    assert set(names_by_layer(model).values()) == formats
    assert_close(model.double()(expected["input_ids"]).logits, expected["logits"])


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_float32_model_passes_verification(quantize):
    assert all(check.passed for check in bl.verify(bl.build(GROUPED, quantize=quantize), 12, backend="eager"))
