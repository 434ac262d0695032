"""What users do with a model, on one design that has every sort of wiring."""

import runpy
from pathlib import Path

import pytest
import torch
from teachers import QUICK, teacher, texts
from tiny import random_model, runner_of, tokens, wired

import blockloom as bl
from blockloom.searching.candidates import design_of
from blockloom.specs.families import config_from_spec
from blockloom.specs.sharding.plan import device_map_problem, units
from blockloom.testing import assert_close

EXPORTED = Path(__file__).parents[2] / "examples" / "run_exported.py"
IDS = tokens(2, 9)
FEW_GRAPHS = {
    "num_layers": 3,
    "schedule": {"mixer": [{"pattern": ["local", ["attn", "local_reader"], ["reader", "dense"]]}]},
}
SHORT = {"steps": 3, "batch_size": 2, "length": 9, "pairs": 2}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("blockloom.training.tasks._HELD_OUT_ANSWERS", 8)
    monkeypatch.setattr("blockloom.training.metrics.draw_metrics", lambda rows, path: None)


@pytest.fixture
def model():
    return random_model(wired())


def assert_tied(model):
    assert model.layers[0].mixer.branches[1] is model.layers[2].mixer.block
    assert model.layers[0].ffn.block is model.layers[4].mixer.branches[1]
    assert sum(weight.numel() for weight in model.parameters()) == bl.estimate(model.spec).parameters


def test_a_second_turn_reuses_the_first(model):
    prompt = tokens(1, 40)[0].tolist()
    reusing, plain = (bl.Engine(model, 1, 64, "eager", prefix_cache_bytes=size) for size in (2**20, 0))
    (first,) = reusing.complete([prompt], max_new_tokens=4, temperature=0)
    second = [[*prompt, *first.token_ids, 1, 2]]
    (actual,), (expected,) = (each.complete(second, max_new_tokens=4, logprobs=0) for each in (reusing, plain))
    assert actual.cached_tokens >= len(prompt)
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-9)


def test_an_engine_quantises_shared_weights_once(model, tmp_path):
    bl.save(model, tmp_path)
    engine, loaded = bl.Engine(model, 2, 9, "eager", "int8-all"), bl.load(tmp_path, quantize="int8-all")
    assert engine.model.layers[0].ffn.block is engine.model.layers[2].ffn.block
    assert engine.model.unit_bytes() == loaded.unit_bytes() != model.unit_bytes()
    assert_close(engine.logits(IDS, decode_last=3), loaded(IDS).logits)


@pytest.mark.slow
def test_compiled_steps_equal_the_model():
    model = random_model(wired(FEW_GRAPHS), torch.float32)
    engine = bl.Engine(model, 2, 12, "inductor", prefill_chunk=4)
    for _ in range(3):  # compiled, captured, replayed
        assert_close(engine.logits(IDS, decode_last=3), model(IDS).logits)
    assert runner_of(engine).steps["decode", 2, True].captured is not None


@pytest.mark.slow
def test_an_export_gives_the_engines_tokens(tmp_path):
    model = random_model(wired(FEW_GRAPHS), torch.float32)
    bl.export(model, tmp_path / "model.pt2", 2, 16, 4)
    exported = runpy.run_path(str(EXPORTED))["Exported"](str(tmp_path / "model.pt2"))
    expected = bl.Engine(model, 2, 16, "eager").generate(IDS, 5)[:, 9:]
    assert exported.generate(IDS.tolist(), 5) == expected.tolist()


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "only": "local"}])
def test_training_keeps_weights_tied(model, tmp_path, options):
    before = model.layers[1].mixer.block.qkv.weight.clone()
    bl.train(model, "mqar", tmp_path, **SHORT, **options)
    saved = bl.load(tmp_path)
    assert_tied(saved)
    assert not torch.equal(saved.layers[1].mixer.block.qkv.weight, before)
    assert torch.equal(saved(IDS).logits, model(IDS).logits)


def test_transformers_loads_and_saves_it_tied(model, tmp_path):
    from blockloom.adapters.transformers import BlockloomForCausalLM

    bl.to_transformers(model).save_pretrained(tmp_path)
    loaded = BlockloomForCausalLM.from_pretrained(tmp_path)
    assert sum(weight.numel() for weight in loaded.parameters()) == bl.estimate(model.spec).parameters
    expected = bl.Engine(model, 2, 16, "eager").generate(IDS, 5)
    assert torch.equal(loaded.generate(IDS, max_new_tokens=5, do_sample=False), expected)


def test_growing_keeps_the_output_and_the_ties(model):
    grown, report = bl.grow(model, append={"local_reader": 1}, changes={"schedule.ffn.0.stop": 4})
    assert report.unchanged
    assert_close(grown(IDS).logits, model(IDS).logits)
    assert_tied(grown)


def test_appended_layers_share_no_weights():
    source = teacher({"blocks.attn.weight_sets": 1, "blocks.dense.weight_sets": 1}, torch.float64)
    grown, report = bl.grow(source, append={"ext": 1, "dense": 2})
    assert report.unchanged
    assert_close(grown(IDS).logits, source(IDS).logits)
    assert not set(grown.layers[:3].parameters()) & set(grown.layers[3:].parameters())
    assert [layer.names for layer in grown.spec.layers[3:]] == [("attn_own", "ext"), *[("attn_own", "dense_own")] * 2]


def test_a_reader_keeps_its_weights_when_its_keys_and_values_change():
    reader = teacher({}, torch.float64).spec.to_dict()["blocks"]["attn"] | {"kv_from": "attn"}
    source = teacher({"blocks.reader": reader, "schedule.mixer": [{"pattern": ["attn", "reader"]}]}, torch.float64)
    old = source.layers[1].mixer.block
    assert old.kv_heads < old.heads
    repeated, report = bl.grow(source, {f"blocks.{name}.num_kv_heads": old.heads for name in ("attn", "reader")})
    assert report.unchanged
    assert_close(repeated(IDS).logits, source(IDS).logits)
    new = bl.grow(source, {"blocks.reader.kv_from": None})[0].layers[1].mixer.block
    queries, keys, values = new.qkv.weight.split([len(old.qkv.weight), *[old.kv_heads * old.head_size] * 2])
    assert torch.equal(queries, old.qkv.weight)
    assert torch.equal(new.out.weight, old.out.weight)
    assert keys.all()
    assert not values.any()


def test_a_plain_model_grows_into_one_that_shares_and_learns_from_it():
    source = teacher({"vocab_size": 29}, torch.float64)
    reader = source.spec.to_dict()["blocks"]["attn"] | {"kv_from": "attn"}
    mixers = [{"use": "attn"}, {"use": "reader", "layers": [-1]}]
    changes = {"blocks.reader": reader, "schedule.mixer": mixers, "blocks.dense.weight_sets": 1}
    student, report = bl.grow(source, changes)
    assert not report.unchanged
    old, new = (each.layers[2].mixer.block.qkv.weight for each in (source, student))
    assert torch.equal(new, old[: len(new)])
    before = new.clone()
    bl.train(student, "mqar", teacher=source, matching=0.4, **SHORT)
    assert not torch.equal(student.layers[2].mixer.block.qkv.weight, before)


@pytest.mark.slow
def test_hybridize_changes_only_what_no_other_layer_depends_on():
    free = wired().to_dict()["blocks"]["attn"] | {"weight_sets": None}
    mixers = [{"pattern": ["free", "attn", ["free", "ssm"], "reader", "free"]}]
    source = random_model(wired({"vocab_size": 256, "blocks.free": free, "schedule.mixer": mixers}), torch.float32)
    result = bl.hybridize(source, texts(), max_cache=0.6, steps=1, **QUICK)
    assert result.report.cache <= 0.6
    assert [result.model.spec.layers[index].mixer_name for index in (1, 3)] == ["attn", "reader"]
    assert result.model.layers[0].ffn.block is result.model.layers[2].ffn.block


def test_a_search_tells_wirings_apart(tmp_path):
    vary = {"blocks.dense.weight_sets": [1, 2], "blocks.reader.kv_from": ["attn", None]}
    space = {"base": wired(), "vary": vary, "objectives": ["parameters", "cache_bytes"]}
    trials = bl.search(space, tmp_path, 4).trials
    assert len({bl.estimate(trial.spec) for trial in trials}) == 4


def test_weight_sets_that_share_nothing_change_no_design():
    plain = bl.load_spec("jamba-7m")
    idle = plain.replace({"blocks.dense.weight_sets": plain.uses["dense"]})
    assert design_of(idle) == design_of(plain)
    assert config_from_spec(idle) == config_from_spec(plain)


def test_layers_that_share_stay_on_one_device():
    devices = {unit: "cuda:1" if unit == "layers.4" else "cuda:0" for unit in units(wired())}
    assert "layers 0 and 4 share the weights of blocks.dense" in device_map_problem(
        wired({"blocks.reader.kv_from": None}), devices
    )
    assert "layers 2 and 4 share the keys and values of blocks.attn" in device_map_problem(wired(), devices)
