"""Growing: what is kept, that the output stays, that the new weights can learn, and that the report is true."""

import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tiny import KINDS, VOCABULARY, mixed_batch, mixture, random_model, tokens

import blockloom as bl
from blockloom.blocks.ops import reference_ops
from blockloom.cli import main
from blockloom.specs import BLOCK_SPECS, GenerationSettings
from blockloom.testing import assert_close, randomize
from blockloom.testing.strategies import WIDTH, batches, block_specs, model_specs

GOLDEN = Path(__file__).parents[1] / "golden"
PLACEMENTS = ["pre", "post_branch", "post"]
DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_layers": 3,
    "init_std": 0.3,
    "blocks": {
        "attn": {"kind": "attention", "num_heads": 3, "rope": True},
        "dense": {"kind": "mlp", "intermediate_size": 17, "bias": True},
    },
    "schedule": {"mixer": [{"use": "attn"}], "ffn": [{"use": "dense"}]},
}
LIKE_DENSE = {"activation_scale": 1.0, "limit": None, "up_offset": 0.0}
LIKE_DENSE |= {"intermediate_size": 17, "bias": True, "gated": True, "activation": "silu"}
MOE, SWITCH = (LIKE_DENSE | {"kind": kind, "num_experts": 4} for kind in ("moe", "switch"))
IDS = tokens(4, 12)
grow = partial(bl.grow, calibration_tokens=24, length=12)  # little text, since sampling it takes time


@pytest.fixture(autouse=True, scope="module")
def no_kernels():
    with reference_ops():
        yield


def dense(changes=None):
    return random_model(bl.load_spec(DENSE).replace(changes or {}))


def assert_unchanged(source, model, report, inputs=None):
    """A router near zero, and a norm applied twice, are right to about 1e-6."""
    inputs = inputs or {"input_ids": IDS}
    assert report.unchanged, report.changes
    assert_close(model(**inputs).logits[..., :VOCABULARY], source(**inputs).logits, 1e-5)


def trained(model, steps=3):
    """The names of the parameters that have had a gradient in these steps."""
    optimizer, reached = torch.optim.SGD(model.parameters(), 0.05), set()
    for _ in range(steps):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        reached |= {name for name, p in model.named_parameters() if p.grad is not None and p.grad.abs().max() > 1e-14}
        optimizer.step()
    return reached


def origins(report):
    found = {part.layer: part.source_layer for part in reversed(report.parts) if part.layer is not None}
    return [found[layer] for layer in sorted(found)]


@settings(max_examples=30)
@given(st.data())
def test_new_layers_anywhere_in_any_model_change_nothing(data):
    spec = data.draw(model_specs()).replace({"norm.eps": 1e-7})
    block = data.draw(st.sampled_from(KINDS).flatmap(lambda kind: block_specs(kind, spec.hidden_size))).model_dump()
    block |= {key: value for key, value in {"overflow": "zero", "positions": False}.items() if key in block}
    at = data.draw(st.integers(spec.norm.placement == "post", spec.num_layers))
    if any(each.norm_placement or each.weight_sets for each in spec.blocks.values()):
        block["norm_placement"] = "sandwich"  # a new post-norm needs an unshared one before it
    slot, changes = BLOCK_SPECS[block["kind"]].slot, {}
    for each in ("mixer", "ffn"):
        names = [layer.names_in(each) or None for layer in spec.layers]
        changes[f"schedule.{each}"] = [{"pattern": [*names[:at], "new" if each == slot else None, *names[at:]]}]
    source = random_model(spec)
    model, report = grow(source, changes | {"blocks.new": block, "num_layers": spec.num_layers + 1})
    assert_unchanged(source, model, report, data.draw(batches(spec)).inputs())
    assert len(report.new_layers) == 1


@settings(max_examples=40, phases=[Phase.generate])  # shrinking two specs takes minutes
@given(st.data())
def test_the_report_is_true_of_any_two_specs(data):
    spec = data.draw(model_specs(max_layers=2)).replace({"norm.eps": 1e-7})
    other = data.draw(model_specs(max_layers=2))
    name = spec.branches[-1].name
    twin = data.draw(block_specs(spec.blocks[name].kind, spec.hidden_size)).model_dump()
    offers = {f"blocks.{name}.{key}": value for key, value in twin.items()}
    offers |= {f"{part}.{key}": value for part in ("norm", "head") for key, value in other.to_dict()[part].items()}
    offers |= other.model_dump(include={"learned_positions", "spout", "residual_scale", "num_layers"})
    try:
        changed = spec.replace(
            {key: offers[key] for key in data.draw(st.sets(st.sampled_from(sorted(offers)), max_size=3))}
        )
    except bl.SpecError:
        changed = other if other.hidden_size == spec.hidden_size else spec
    source = random_model(spec)
    model, report = grow(source, changed)
    assert not any("rounding" in change for change in report.changes)  # the reasoning alone was right
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    if report.unchanged:
        assert_unchanged(source, model, report)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_appended_parameter_learns(kind, placement):
    sizes = {"num_heads": 3, "head_dim": 16, "intermediate_size": 9, "num_experts": 3}
    block = {"kind": kind} | {k: v for k, v in sizes.items() if k in BLOCK_SPECS[kind].model_fields}
    norm = {"placement": placement, "eps": 1e-7, "zero_centered": placement == "post_branch"}
    source = dense({"num_layers": 1, "norm": norm, "learned_positions": 12})
    model, report = grow(source, {"blocks.new": block}, append={"new": 1})
    assert_unchanged(source, model, report)
    assert trained(model) >= {name for name, _ in model.named_parameters() if name.startswith("layers.1.")}


EXPERTS = [
    MOE,
    MOE | {"renormalize": True, "intermediate_size": 20},
    MOE | {"top_k": 4},
    MOE | {"scoring": "sigmoid", "routed_scale": 2.5, "top_k": 3, "router_bias": True},
    MOE | {"shared_size": 5, "renormalize": True},
    MOE | {"shared_size": 17, "shared_bias": True, "shared_gate": True, "intermediate_size": 5, "latent_size": 7},
    SWITCH,
]


def assert_experts_diverge(model):
    assert trained(model) >= {name for name, _ in model.named_parameters() if ".ffn." in name}
    weights = model.layers[0]["ffn"].block.up.weight.flatten(1)
    assert torch.pdist(weights).min() > 1e-6


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("experts", EXPERTS)
def test_a_dense_block_becomes_experts_that_diverge(experts, placement):
    source = dense({"num_layers": 1, "norm.placement": placement})
    model, report = grow(source, {"blocks.dense": experts})
    assert_unchanged(source, model, report)
    assert [part.name for part in report.of("converted")] == ["dense"]
    assert_experts_diverge(model)


@settings(max_examples=30)
@given(st.sampled_from(["moe", "switch"]).flatmap(lambda kind: block_specs(kind, **LIKE_DENSE)))
def test_any_routing_keeps_a_dense_blocks_output(block):
    source = dense({"num_layers": 1})
    model, report = grow(source, {"blocks.dense": block.model_dump()})
    overflows = getattr(block, "expert_capacity", None)
    if overflows or (getattr(block, "latent_size", None) and not (block.shared_size and block.shared_bias)):
        assert not report.unchanged
        assert not overflows or "expert_capacity" in report.changes[0]
    else:
        assert_unchanged(source, model, report)


@pytest.mark.parametrize(
    "block",
    [
        MOE,
        MOE | {"renormalize": True, "selection_bias": True},
        MOE | {"scoring": "sigmoid", "selection_bias": True, "router_bias": True, "shared_size": 5},
        MOE | {"top_k": 1},
        SWITCH | {"expert_capacity": 20, "overflow": "zero"},
    ],
)
def test_more_experts(block):
    source = dense({"num_layers": 1, "blocks.dense": block | {"num_experts": 3}})
    top_k = {"blocks.dense.top_k": 4} if source.spec.blocks["dense"].experts_per_token == 2 else {}
    model, report = grow(source, {"blocks.dense.num_experts": 6} | top_k)
    assert_unchanged(source, model, report)
    assert_experts_diverge(model)


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab_size": 40, "head.tied": False},
        {"learned_positions": 100, "blocks.dense.intermediate_size": 30, "blocks.moe.intermediate_size": 30},
        {"blocks.attn.bias": True, "blocks.moe.router_bias": True, "blocks.moe.shared_size": 8},
        {"norm.zero_centered": True, "blocks.attn.dropout": 0.5, "name": "other"},
        {"num_layers": 7, "blocks.switch.expert_capacity": 2, "schedule.ffn.0.stop": 4},
    ],
)
def test_other_growth_that_keeps_the_output(changes):
    source = random_model(mixture({"head": {"tied": True, "logit_bias": True}}))
    before = copy.deepcopy(source.train().state_dict())
    model, report = grow(source, changes)
    assert source.training
    assert_unchanged(source.eval(), model, report, mixed_batch().inputs())
    assert model(IDS).logits.argmax(-1).max() < VOCABULARY
    randomize(model, seed=5)
    torch.testing.assert_close(source.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "changes", "reason"),
    [
        ({}, {"blocks.attn.rope.theta": 50.0}, "rope.theta was 10000.0 and is 50.0"),
        ({}, {"blocks.attn.num_heads": 6}, "num_heads was 3 and is 6"),
        ({}, {"blocks.dense.bias": False}, "bias was true"),
        ({}, {"blocks.dense.activation": "relu"}, "activation"),
        ({}, {"norm.placement": "post"}, "norm.placement"),
        ({}, {"num_layers": 2}, "dropped"),
        ({}, {"head.tied": True}, "head.out is dropped"),
        ({}, {"blocks.dense": SWITCH | {"gated": False}}, "needs activation: silu, gated: true"),
        ({}, {"blocks.dense": SWITCH | {"expert_capacity": 1}}, "expert_capacity"),
        ({"blocks.attn.bias": True}, {"blocks.attn.bias": False}, "no place for out.bias"),
        ({"blocks.dense": MOE}, {"blocks.dense.num_experts": 8}, "multiplying num_experts and top_k"),
        ({"blocks.dense": SWITCH | {"expert_capacity": 1}}, {"blocks.dense.num_experts": 8}, "full expert"),
        ({"blocks.dense": MOE}, {"blocks.dense.num_experts": 3}, "from 4 to 3 experts"),
        ({"norm.placement": "post", "schedule.mixer.0.start": 1}, {"schedule.mixer.0.start": 0}, "normalises"),
        ({"norm.placement": "post", "norm.eps": 0.1}, {"num_layers": 4}, "more than rounding"),
        (
            {
                "learned_positions": 20,
                "blocks.ext": LIKE_DENSE | {"kind": "ext"},
                "schedule.ffn.0": {"pattern": ["dense", "ext"]},
            },
            {"schedule.ffn.0": {"use": "ext"}},
            "position table moves",
        ),
    ],
)
def test_a_changed_output_is_reported_with_its_cause(source, changes, reason):
    _, report = grow(dense(source), changes)
    assert not report.unchanged
    assert reason in str(report)
    assert report.difference > 1e-3


def test_blocks_match_by_what_they_are():
    source = dense()
    blocks = {"dense": DENSE["blocks"]["attn"], "attn": DENSE["blocks"]["dense"], "ssm": {"kind": "mamba"}}
    schedule = {"mixer": [{"pattern": ["dense", "ssm", "dense", "dense", "dense"]}], "ffn": [{"use": "attn"}]}
    model, report = grow(source, DENSE | {"num_layers": 5, "blocks": blocks, "schedule": schedule})
    assert_unchanged(source, model, report)
    assert origins(report) == [0, None, 1, 2, None]
    assert origins(grow(model, DENSE)[1]) == [0, 2, 3]
    assert origins(grow(source, {"num_layers": 4}, layers=[None, 0, 2, None])[1]) == [None, 0, 2, None]


def test_a_classifier_head_is_new():
    model, report = grow(dense(), {"head.num_labels": 3})
    assert model(IDS).logits.shape == (4, 3)
    assert [part.name for part in report.of("new") + report.of("dropped")] == ["head.out"] * 2
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["unchanged"] is False


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "int8-all"}])
def test_narrow_weights(options):
    source = randomize(bl.build(DENSE, **options))
    model, report = grow(source, {"blocks.dense": MOE}, append={"ext": 1})
    assert model.dtype == source.dtype
    assert report.unchanged
    assert_close(model(IDS).logits, source(IDS).logits, 2e-2 if "dtype" in options else 1e-4)
    routes = model(IDS, output_router_logits=True).router_logits[0].argmax(-1)
    assert len(routes.unique()) == 4


def test_gptsan_gains_ext_layers_and_stays_a_gptsan(tmp_path):
    spec = bl.load_spec(GOLDEN / "gptsan")
    source = random_model(spec.replace({"num_layers": spec.extra_positions_layer}))
    model, report = grow(source, append={"ext": 2})
    inputs = {"input_ids": IDS, "spout": torch.ones(4, spec.spout.size)}
    assert report.unchanged
    assert_close(model(**inputs).logits, source(**inputs).logits, 1e-12)
    assert "ext positions" in [part.name for part in report.of("new")]
    bl.save(model, tmp_path, format="transformers")
    assert json.loads((tmp_path / "config.json").read_text())["num_ext_layers"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"changes": {"hidden_size": 48}}, "hidden_size must stay 24"),
        ({"changes": {"vocab_size": 5}}, "at least 29"),
        ({"append": {"exts": 1}}, "neither a block nor a kind"),
        ({"append": {"ext": 0}}, "whole number"),
        ({"append": "ext"}, "append maps"),
        ({"append": {"moe": 1}}, "num_experts"),
        ({"revision": "v2"}, "needs a hub id"),
        ({"length": 1}, "length must be"),
        ({"layers": [0, 1]}, "each of the 3"),
        ({"layers": [0, 1, 3]}, "from 0 to 2"),
        ({"layers": [1, 0, 2]}, "in order"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(bl.BlockloomError, match=message):
        grow(dense(), **options)


def test_the_command(tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["grow", str(tmp_path / "old"), *map(str, arguments)])
        return stop.value.code, capsys.readouterr()

    source = dense()
    source.generation = GenerationSettings(temperature=0.5, eos_token_id=(3,))
    bl.save(source, tmp_path / "old", tokenizer=bl.load_tokenizer(GOLDEN / "tokenizer"))
    code, printed = run(
        tmp_path / "new", "--set", "num_layers=4", "--layers", "0,new,1,-1", "--append", "ext:2", "--json"
    )
    assert (code, json.loads(printed.out)["new_layers"]) == (0, [1, 4, 5])
    model = bl.load(tmp_path / "new")
    assert torch.equal(model(IDS).logits, source(IDS).logits)
    assert model.generation == source.generation
    assert len(bl.load_tokenizer(tmp_path / "new")) == len(bl.load_tokenizer(tmp_path / "old"))
    assert "new   ext        layers 3\n" in run(tmp_path / "new", "--append", "ext")[1].out
    for arguments in ([tmp_path / "old"], [tmp_path / "x", "--append", "ext:two"], [tmp_path / "x", "--layers", "all"]):
        assert run(*arguments)[0] == 2
    assert bl.load(tmp_path / "old").spec == source.spec
    (tmp_path / "link").symlink_to(tmp_path / "old")
    assert "is the source" in run(tmp_path / "link")[1].err
    assert "not '9-5'" in run(tmp_path / "x", "--layers", "0-2,9-5")[1].err
    (tmp_path / "new" / "training.json").write_text("{}")
    assert "holds a training run" in run(tmp_path / "new")[1].err


def test_what_grows_from_random_weights_never_replaces_trained_ones(tmp_path, capsys):
    trained_model = dense()
    bl.save(trained_model, tmp_path / "trained")
    bl.save(bl.build(DENSE), tmp_path / "random", random_weights=True)
    for target, code in (("trained", 2), ("new", 0), ("new", 0)):
        with pytest.raises(SystemExit) as stop:
            main(["grow", str(tmp_path / "random"), str(tmp_path / target), "--append", "ext"])
        assert stop.value.code == code
    assert "may be trained" in capsys.readouterr().err
    assert torch.equal(bl.load(tmp_path / "trained")(IDS).logits, trained_model(IDS).logits)
