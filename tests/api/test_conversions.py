"""Conversions between blocks: each keeps more than a plain start would, and the report measures what is lost."""

import copy
import json
import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
from tiny import VOCABULARY, noise, random_block, random_model, run_block, stack, tokens

import blockloom as bl
from blockloom.blocks.ops import reference_ops
from blockloom.cli import main
from blockloom.data import read_corpus
from blockloom.growth import Conversion, convert_block, register_conversion, registry
from blockloom.growth.conversions.heads import split_heads
from blockloom.specs.block import parse_block
from blockloom.testing import assert_close, randomize
from blockloom.testing.strategies import WIDTH

TOKENIZER = Path(__file__).parents[1] / "golden" / "tokenizer"
ATTENTION = {"kind": "attention", "num_heads": 4, "head_dim": 8, "rope": True}
MLP = {"kind": "mlp", "intermediate_size": 16}
SPEC = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_layers": 2,
    "blocks": {"attn": ATTENTION, "dense": MLP},
    "schedule": {"mixer": [{"use": "attn"}], "ffn": [{"use": "dense"}]},
}
RECURRENT = [
    {"kind": "gated_delta", "num_heads": 4, "head_dim": 8},
    {"kind": "gated_delta", "num_heads": 6, "num_key_heads": 2, "head_dim": 5, "value_dim": 12, "conv_size": 1},
    {"kind": "mamba2", "num_heads": 4, "head_dim": 8, "num_groups": 4, "state_size": 8},
    {"kind": "mamba2", "num_heads": 3, "state_size": 16, "bias": True, "min_step": 0.01, "max_step": 0.5},
    {"kind": "kda", "num_heads": 4, "head_dim": 8},
]
# As in a trained model, the inputs have a mean, and some channels hardly vary around it.
SPREAD = torch.tensor([0.02] * 4 + [1.0] * (WIDTH - 4))
CALIBRATION, HELD_OUT = (noise(rows, 64, WIDTH, seed=rows) * SPREAD + noise(WIDTH) for rows in (24, 3))
grow = partial(bl.grow, calibration_tokens=32, length=16)


@pytest.fixture(autouse=True, scope="module")
def no_gradients():
    with torch.no_grad():
        yield


def block(fields):
    return random_block(parse_block(fields))


def tiny_model(changes=None):
    return random_model(bl.load_spec(SPEC).replace(changes or {}))


def converted(source, fields):
    """The source becomes a fresh block with these fields, and is itself left as it was."""
    target = bl.build(stack(parse_block(fields)), dtype="float64").residuals[0].block
    before = copy.deepcopy(source.state_dict())
    convert_block(source, target, stack(source.spec), CALIBRATION)
    torch.testing.assert_close(source.state_dict(), before, rtol=0, atol=0)
    return target


def error(source, target):
    """The squared error on held-out inputs, as a share of that of a block which outputs zero."""
    expected = run_block(source, HELD_OUT)
    return float((run_block(target, HELD_OUT) - expected).square().sum() / expected.square().sum())


def mean_pooled(source, fields):
    target, heads = block(fields), split_heads(source)
    groups = target.spec.kv_heads
    queries = source.qkv.weight[: len(target.qkv.weight) - 2 * groups * 8]
    pooled = [rows.unflatten(0, (groups, -1)).mean(1).flatten(0, 1)[:, :-1] for rows in (heads.keys, heads.values)]
    target.load_state_dict(source.state_dict() | {"qkv.weight": torch.cat([queries, *pooled])})
    return target


def test_a_window_keeps_the_weights_and_the_probe_is_long_enough_to_show_it():
    source = tiny_model()
    model, report = grow(source, {"blocks.attn.window": 24, "blocks.attn.sink_tokens": 2})
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert [part.note for part in report.of("converted")] == ["a window of 24 and 2 sink tokens"] * 2
    assert report.changes == ["blocks.attn: window was null and is 24", "blocks.attn: sink_tokens was 0 and is 2"]
    assert (report.probe, report.calibration) == ("52 tokens of text that the source sampled", None)
    assert report.difference > 1e-3
    assert report.kl > 1e-7
    assert grow(model, {"blocks.attn.sink_tokens": 0})[1].changes == ["blocks.attn: sink_tokens was 2 and is 0"]


def test_global_heads_keep_the_weights_and_the_probe_shows_the_change():
    source = tiny_model({"blocks.attn.window": 200})
    model, report = grow(source, {"blocks.attn.global_kv_heads": 1})
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert report.changes == ["blocks.attn: global_kv_heads was 0 and is 1"]
    assert report.of("converted")[0].note.endswith("in all but the first 1 of 4 key and value heads")
    assert report.difference > 1e-3


def test_global_heads_are_compared_by_the_query_heads_that_they_cover():
    source = tiny_model({"blocks.attn": ATTENTION | {"num_kv_heads": 2, "window": 3, "global_kv_heads": 1}})
    model, report = grow(source, {"blocks.attn.num_kv_heads": 4, "blocks.attn.global_kv_heads": 2})
    assert report.unchanged
    assert_close(model(tokens(2, 9)).logits, source(tokens(2, 9)).logits, 1e-12)
    _, report = grow(source, {"blocks.attn.num_kv_heads": 4})
    assert report.changes == ["blocks.attn: global_kv_heads covered 2 query heads and covers 1"]
    _, report = grow(model, {"blocks.attn.num_kv_heads": 2, "blocks.attn.global_kv_heads": 1})
    assert report.changes == ["blocks.attn: num_kv_heads was 4 and is 2"]


def test_a_window_too_long_to_probe_is_not_reported_as_no_difference():
    _, report = grow(tiny_model(), {"blocks.attn.window": 100_000})
    assert math.isnan(report.difference)
    assert "not measured, since a change takes effect only after 100,000 tokens" in str(report)
    assert "set sink_tokens" in str(report)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"bias": True, "qk_norm": True, "output_gate": True},
        {"qk_norm": True, "qk_norm_across_heads": True, "sink_logits": True},
    ],
)
def test_more_kv_heads_keep_the_output(fields):
    source = tiny_model({"blocks.attn": ATTENTION | fields | {"num_kv_heads": 2}})
    model, report = grow(source, {"blocks.attn.num_kv_heads": 4})
    assert report.unchanged
    assert_close(model(tokens(2, 9)).logits, source(tokens(2, 9)).logits, 1e-12)


@pytest.mark.parametrize("rope", [True, False, {"fraction": 0.5}, {"interleaved": True}])
def test_kv_heads_that_differ_only_in_their_basis_merge_without_loss(rope):
    fields = ATTENTION | {"rope": rope}
    source = block(fields)
    rotated = source.spec.rope.rotated(8) if rope else 0
    halves = [0, 2, 4, 6, 1, 3, 5, 7] if rope == {"interleaved": True} else slice(rotated)
    _, keys, values = source.qkv.weight.view(3, 4, 8, WIDTH)
    for head in (1, 3):
        factors = noise(rotated // 2, 1, seed=head, dtype=torch.complex128)
        pairs = torch.complex(*keys[head - 1, halves].chunk(2)) * factors
        plain = torch.linalg.qr(noise(8 - rotated, 8 - rotated, seed=head)).Q @ keys[head - 1, rotated:]
        keys[head, halves], keys[head, rotated:] = torch.cat([pairs.real, pairs.imag]), plain
        values[head] = noise(8, 8, seed=head) @ values[head - 1] / 3
    merged = fields | {"num_kv_heads": 2}
    assert error(source, converted(source, merged)) < 1e-4
    assert error(source, mean_pooled(source, merged)) > 0.05


@pytest.mark.parametrize(
    ("fields", "kv_heads"),
    [
        ({}, 1),
        ({"qk_norm": True}, 2),
        ({"output_gate": True}, 2),
        ({"num_heads": 6, "num_kv_heads": 3, "window": 9}, 2),
    ],
)
def test_merged_kv_heads_beat_mean_pooling(fields, kv_heads):
    source, merged = block(ATTENTION | fields), ATTENTION | fields | {"num_kv_heads": kv_heads}
    assert error(source, converted(source, merged)) < 0.8 * error(source, mean_pooled(source, merged))


@pytest.mark.parametrize("fields", RECURRENT)
def test_a_recurrent_block_beats_any_constant_output_and_every_parameter_can_learn(fields):
    sharp = ATTENTION | {"num_kv_heads": 2, "bias": True, "window": 6, "sink_tokens": 1}
    assert error(block(sharp), converted(block(sharp), fields)) < 0.5
    source = block(sharp | {"scale": 0.05})  # attention that depends little on content, which a decay can imitate
    target = converted(source, fields)
    expected = run_block(source, HELD_OUT)
    best_constant = (expected - expected.mean((0, 1))).square().sum() / expected.square().sum()  # zero scores 1
    assert error(source, target) < 0.9 * best_constant
    with torch.enable_grad():
        run_block(target, HELD_OUT).square().sum().backward()
    assert all(parameter.grad.abs().max() > 1e-9 for parameter in target.parameters())


@pytest.mark.parametrize("fields", RECURRENT[::2])
def test_a_head_decays_over_the_distance_at_which_its_teacher_attends(fields):
    for window in (4, 16):
        source = block(ATTENTION | {"window": window})
        source.qkv.weight[:32] = 0  # without queries, attention is even over the window
        target = converted(source, fields)
        rates = target.A_log.exp() * torch.nn.functional.softplus(target.dt_bias).view(4, -1).mean(1)
        typical = math.factorial(window) ** (1 / window) - 1  # the geometric mean of 1 + distance, less 1
        assert (1 / rates.expm1()).tolist() == pytest.approx([typical] * 4, rel=0.3)


@pytest.mark.parametrize("fields", [MLP, {"kind": "ext", "intermediate_size": 16}])
def test_a_narrower_mlp_keeps_the_units_that_the_inputs_use(fields):
    source = block(fields)
    source.up.weight[::2] = 0
    source.down.weight[:, ::2] *= 100  # large weights, on units that never fire
    if source.up.bias is not None:
        source.up.bias[::2] = 0
    assert error(source, converted(source, fields | {"intermediate_size": 8})) < 1e-20


def test_the_units_that_stay_stand_in_for_the_others():
    source = block(MLP)
    source.up.weight[1::2] = source.up.weight[::2]
    source.down.weight[:, 1::2] = source.down.weight[:, ::2] * 0.02
    # Dropping the weak twins without a refit would leave an error of (0.02 / 1.02) ** 2.
    assert error(source, converted(source, MLP | {"intermediate_size": 8})) < 0.2 * (0.02 / 1.02) ** 2


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "int8-all"}])
def test_calibration_is_seeded_and_takes_narrow_weights_and_a_model_in_training(options):
    spec = bl.load_spec(SPEC).replace({"blocks.attn.dropout": 0.5, "blocks.dense.dropout": 0.5})
    source = randomize(bl.build(spec, **options)).train()
    changes = {"blocks.ssm": RECURRENT[2], "schedule.mixer": [{"pattern": ["attn", "ssm"]}]}
    changes |= {"blocks.attn.num_kv_heads": 2, "blocks.dense.intermediate_size": 9}
    with reference_ops():  # so that no kernel is compiled
        (model, report), (again, _) = grow(source, changes), grow(source, changes)
    torch.testing.assert_close(model.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert (model.dtype, source.training) == (source.dtype, True)
    assert len(report.of("converted")) == 4
    assert "Calibrated on 32 tokens of text that the source sampled." in str(report)


def test_the_reported_kl_is_that_of_the_start_of_the_data():
    text = "The quick brown fox jumps over the lazy dog. " * 3
    source = tiny_model({"vocab_size": 257})
    corpus = read_corpus([text], None)
    model, report = grow(source, {"blocks.dense.intermediate_size": 4}, data=corpus)
    ids = torch.tensor([list(text.encode()[:16])])
    before, after = (each(ids).logits.log_softmax(-1) for each in (source, model))
    assert report.kl == pytest.approx(float((before.exp() * (before - after)).sum(-1).mean()))
    with pytest.raises(bl.InputError, match="too few"):
        grow(source, {"blocks.attn.window": 500}, data=corpus)
    with pytest.raises(bl.InputError, match="vocab_size is only 29"):
        grow(tiny_model(), data=corpus)
    with pytest.raises(bl.InputError, match="no tokenizer"):
        grow(source, data=[text])


@pytest.mark.parametrize("changes", [{"num_layers": 3}, {"blocks.dense.intermediate_size": 4}])
def test_a_broken_source_is_refused(changes):
    source = tiny_model()
    source.layers[0]["mixer"].norm.weight[0] = math.nan
    with pytest.raises(bl.InputError, match="NaN"):
        grow(source, changes)


def test_a_users_conversion_comes_first_and_gets_the_grown_models_own_inputs(monkeypatch):
    monkeypatch.setattr(registry, "_RULES", defaultdict(list, copy.deepcopy(registry._RULES)))
    seen = []

    def fill(source, target, inputs):
        seen.append(inputs)
        target.out_proj.weight.zero_()

    @register_conversion("attention", "gated_delta")
    def mine(old, new, model):
        return Conversion(fill, "mine", ["it is zero"], calibrated=True) if new.num_heads == 4 else None

    corpus = read_corpus(["a" * 200], None)
    source = tiny_model({"vocab_size": 257})
    model, report = grow(source, {"blocks.attn": RECURRENT[0]}, data=corpus, calibration_tokens=16)
    assert {part.note for part in report.of("converted")} == {"mine"}
    stream = model(torch.full((1, 16), ord("a")), output_hidden_states=True).hidden_states[1]
    assert_close(seen[1], model.layers[1]["mixer"].norm(stream), 1e-12)
    assert grow(source, {"blocks.attn": RECURRENT[1]})[1].of("converted")[0].note == "from attention"


def test_convert_block_says_what_it_lacks():
    source = block(ATTENTION)
    with pytest.raises(bl.InputError, match="needs the block's inputs"):
        convert_block(source, block(RECURRENT[0]), stack(source.spec))
    with pytest.raises(bl.InputError, match="no conversion from attention to mamba "):
        convert_block(source, block({"kind": "mamba"}), stack(source.spec), CALIBRATION)


def test_the_command_calibrates_on_data(tmp_path, capsys):
    tokenizer = bl.load_tokenizer(TOKENIZER)
    bl.save(tiny_model({"vocab_size": len(tokenizer)}), tmp_path / "old", tokenizer=tokenizer)
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    arguments = ["--set", "blocks.attn.num_kv_heads=1", "--data", str(tmp_path / "text.txt"), "--json"]
    arguments += ["--length", "16", "--calibration-tokens", "48"]
    with pytest.raises(SystemExit) as stop:
        main(["grow", str(tmp_path / "old"), str(tmp_path / "new"), *arguments])
    assert stop.value.code == 0
    report = json.loads(capsys.readouterr().out)
    assert report["calibration"].startswith("48 tokens of")
    assert report["calibration"].endswith("text.txt")
    assert report["kl"] > 0
    assert bl.load(tmp_path / "new").spec.blocks["attn"].kv_heads == 1


def test_calibration_ends_with_the_last_converted_block():
    source, rows_seen = tiny_model({"vocab_size": 257}), []
    corpus = read_corpus(["abc" * 200], None)
    changes = {"blocks.ssm": RECURRENT[0], "schedule.mixer": [{"pattern": ["ssm", "attn"]}]}

    def note_rows(module, arguments):
        if type(module) is type(source.layers[0]["ffn"].block):
            rows_seen.append(len(arguments[0]))

    with reference_ops(), torch.nn.modules.module.register_module_forward_pre_hook(note_rows):
        grow(source, changes, data=corpus)
    assert set(rows_seen) == {1}  # the probe, and never the two calibration rows


def test_the_checkpoints_generation_settings_do_not_shape_the_sampled_text():
    source = tiny_model()
    _, expected = grow(source, {"blocks.dense.intermediate_size": 4})
    source.generation = source.generation.model_copy(update={"top_k": 1, "eos_token_id": tuple(range(20))})
    assert grow(source, {"blocks.dense.intermediate_size": 4})[1].kl == expected.kl
