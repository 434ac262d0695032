"""int4 with calibration text."""

import random

import pytest
import torch
from ranks import GROUPED

import blockloom as bl
from blockloom.blocks.gptq import Moments, fit_int4
from blockloom.blocks.weight_formats import INT4
from blockloom.cli import main
from blockloom.graphs.modules import formats_of

TEXT, UNSEEN = ("".join(random.Random(size).choices("abcde ", k=size)) for size in (6000, 1600))
SPEC = GROUPED.replace({"vocab_size": 256, "spout": None, "prefix_lm": False, "init_std": 0.1})


def output_error(values, stored, x):
    return float((x @ (INT4.dequantize(*stored) - values).T).square().mean())


def nearest(values):
    scale = INT4.scales(values, lambda own: own)
    return INT4.quantize(values, scale), scale


def test_correlated_inputs_halve_the_error_on_unseen_ones():
    torch.manual_seed(0)
    values, mixing = torch.randn(40, 160), torch.randn(160, 160) / torch.arange(1, 161).unsqueeze(1)
    seen, unseen = torch.randn(2, 2000, 160) @ mixing
    assert output_error(values, fit_int4(values, Moments.of(seen, seen)), unseen) < 0.5 * output_error(
        values, nearest(values), unseen
    )


@pytest.mark.parametrize("tokens", [0, 3])
def test_few_inputs_do_no_harm(tokens):
    torch.manual_seed(0)
    values, seen, unseen = torch.randn(40, 160), torch.randn(tokens, 160), torch.randn(500, 160)
    assert output_error(values, fit_int4(values, Moments.of(seen, seen)), unseen) < 1.05 * output_error(
        values, nearest(values), unseen
    )


def test_it_makes_up_for_an_error_in_its_inputs():
    torch.manual_seed(0)
    values, x = torch.randn(40, 64), torch.randn(4000, 64)
    assert output_error(2 * values, fit_int4(values, Moments.of(x / 2, x)), x / 2) < 0.02 * float(
        (x @ values.T).square().mean()
    )


@pytest.mark.parametrize("recipe", ["int4", "int4-all"])
@pytest.mark.parametrize("changes", [{}, {"num_layers": 4, "blocks.attn.weight_sets": 1, "head.tied": True}])
@torch.no_grad()
def test_a_model_comes_closer_to_the_original_which_stays_as_it_was(recipe, changes):
    model, ids = bl.build(SPEC.replace(changes)), torch.tensor(list(UNSEEN.encode())).view(20, 80)
    expected = model(ids).logits
    if not model.spec.head.tied:  # text cannot improve a lookup table, whose error would hide part of the gain
        recipe = {"*": recipe, "embedding": None}
    plain, calibrated = bl.quantize(model, recipe), bl.quantize(model, recipe, [TEXT])
    plain_error, calibrated_error = ((each(ids).logits - expected).abs().median() for each in (plain, calibrated))
    assert calibrated_error < 0.7 * plain_error
    assert formats_of(calibrated) == formats_of(plain)
    assert not formats_of(model)
    assert torch.equal(model(ids).logits, expected)


@torch.no_grad()
def test_shared_weights_are_fitted_to_the_inputs_of_all_their_layers():
    attention = {"kind": "attention", "num_heads": 4, "rope": True, "weight_sets": 1}
    blocks = {"attn": attention, "dense": {"kind": "mlp", "intermediate_size": 128, "weight_sets": 1}}
    schedule = {"mixer": [{"use": "attn"}], "ffn": [{"use": "dense"}]}
    model = bl.build({"vocab_size": 256, "hidden_size": 64, "num_layers": 4, "blocks": blocks, "schedule": schedule})
    ids = torch.tensor(list(UNSEEN.encode())).view(20, 80)
    plain, calibrated = bl.quantize(model, "int4"), bl.quantize(model, "int4", [TEXT])
    errors = [(each(ids).logits - model(ids).logits).abs().median() for each in (plain, calibrated)]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantize": "int8"}, "only int4"),
        ({"calibration": [""]}, "no text|too short"),
        ({"calibration": ["a" * 600]}, "nearly all one token"),
        ({"calibration_tokens": 0}, "calibration_tokens"),
        ({"model": "jamba-7m"}, "use `load` first"),
        ({"model": bl.build(GROUPED)}, "has only 29 tokens"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(bl.InputError, match=message):
        bl.quantize(**{"model": bl.build(SPEC), "calibration": [TEXT]} | arguments)


def test_the_command_writes_what_the_function_returns(tmp_path):
    model, text = bl.build(SPEC), tmp_path / "text.txt"
    bl.save(model, tmp_path / "plain")
    text.write_text(TEXT)
    options = ["--quantize", "int4", "--calibration", str(text)]
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(tmp_path / "plain"), str(tmp_path / "small"), *options])
    expected = bl.quantize(model, "int4", text).state_dict()
    torch.testing.assert_close(bl.load(tmp_path / "small").state_dict(), expected, rtol=0, atol=0)


def test_the_command_refuses_options_that_would_do_nothing(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "jamba-7m", str(tmp_path), "--quantize", "int4", "--calibration-tokens", "4k"])
    assert "go with --calibration" in capsys.readouterr().err
