"""Choosing what to quantise, and int8."""

import pytest
import torch
from tiny import mixed_batch, mixture, random_model

import blockloom as bl
from blockloom.blocks import Linear
from blockloom.blocks.weight_formats import INT8
from blockloom.compile.quantize import inference_copy
from blockloom.testing import assert_close


def quantised_parts(model):
    parts = {"embedding": model.embedding, "head": model.head}
    parts |= {placed.name: part for placed, part in zip(model.spec.placements, model.residuals, strict=True)}
    return {name for name, part in parts.items() if any(p.dtype == torch.int8 for p in part.parameters())}


DEFAULT = {"embedding", "head", "attn", "switch", "moe", "dense", "ext"}


@pytest.mark.parametrize(
    ("quantize", "expected"),
    [
        (None, set()),
        ("int8", DEFAULT),
        ("int8-all", DEFAULT | {"ssm"}),
        ({"mamba": "int8", "head": "none", "attn": None}, DEFAULT - {"head", "attn"} | {"ssm"}),
    ],
)
def test_mamba_is_left_alone_unless_asked(quantize, expected):
    model = bl.build(mixture(), quantize=quantize)
    assert quantised_parts(model) == expected
    assert all(m.weight.is_floating_point() for name, m in model.named_modules() if name.endswith("router"))


@pytest.mark.parametrize("quantize", ["int2", {"nothing": "int8"}, {"attn": "int4-all"}, {"*": "int2"}, True])
def test_a_bad_choice_is_named(quantize):
    with pytest.raises(bl.InputError, match="quantize"):
        bl.build(mixture(), quantize=quantize)


def test_it_computes_what_its_rounded_weights_do():
    model, batch = random_model(mixture(), torch.float32), mixed_batch()
    twin = inference_copy(model, "int8-all")
    for plain, small in zip(model.modules(), twin.modules(), strict=True):
        if isinstance(plain, Linear):
            step = plain.weight.abs().amax(-1, keepdim=True) / 127
            assert ((small.values() - plain.weight).abs() <= 0.5001 * step).all()
            plain.assign(small.values())
    assert_close(twin(**batch.inputs()).logits, model(**batch.inputs()).logits)


def test_quantising_while_loading_equals_quantising_afterwards(tmp_path):
    model = random_model(mixture(), torch.float32)
    bl.save(model, tmp_path / "plain")
    bl.save(bl.load(tmp_path / "plain", quantize="int8"), tmp_path / "int8")
    expected = inference_copy(model, "int8").state_dict()
    torch.testing.assert_close(bl.load(tmp_path / "int8").state_dict(), expected, rtol=0, atol=0)


def test_float16_sums_do_not_overflow_before_they_are_scaled():
    linear, x = Linear(4096, 2).half(), torch.full((1, 4096), 8.0, dtype=torch.float16)
    linear.use_format(INT8)
    linear.assign(torch.full((2, 4096), 2.0**-10))
    assert linear(x).tolist() == [[32, 32]]


def test_a_cast_does_not_round_the_scales():
    model = bl.build(mixture(), quantize="int8")
    before = model.embedding.scale.clone()
    assert torch.equal(model.bfloat16().embedding.scale, before)
