"""Norms by block, scales, the soft cap, blocks in parallel and shared weights, against their equations."""

import copy
from collections import Counter

import pytest
import torch
from safetensors import safe_open
from tiny import VOCABULARY, noise, random_model, run_block, tokens

import blockloom as bl
from blockloom.graphs.layers import Residual
from blockloom.graphs.layout import locate
from blockloom.specs.review import review
from blockloom.specs.sharding import WHOLE
from blockloom.specs.sharding.plan import weight_bytes
from blockloom.testing import assert_close
from blockloom.testing.strategies import WIDTH

BLOCKS = {
    "ssm": {"kind": "mamba2", "num_heads": 4, "state_size": 5},
    "attn": {"kind": "attention", "num_heads": 4, "num_kv_heads": 2, "head_dim": 10, "rope": True},
    "dense": {"kind": "mlp", "intermediate_size": 20},
}


def design(mixer, ffn="dense", num_layers=4, **changes):
    """A dot in the path of a change is written as two underscores."""
    schedule = {"mixer": [{"pattern": mixer}], "ffn": [{"use": ffn}]}
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_layers": num_layers}
    spec = bl.load_spec(sizes | {"blocks": BLOCKS, "schedule": schedule})
    return spec.replace({path.replace("__", "."): value for path, value in changes.items()})


def first_slot(model, x):
    rows, length, _ = x.shape
    counts = torch.full((rows,), length)
    context = locate(torch.zeros_like(counts), counts, length, length)
    return model.layers[0].mixer(x, model.new_cache(rows, length).states[0], context)


@pytest.mark.parametrize("placement", ["pre", "post_branch", "sandwich", "post"])
@pytest.mark.parametrize("names", [["attn"], ["attn", "ssm"], ["attn", "dense"]])
def test_a_slot_follows_its_equation(placement, names):
    scales = {"blocks__attn__input_scale": 0.7, "blocks__attn__output_scale": 1.9, "blocks__ssm__output_scale": 0.3}
    spec = design([names], None, 1, blocks__attn__norm_placement=placement, residual_scale=0.6, **scales)
    model, x = random_model(spec), noise(2, 5, WIDTH)
    slot = model.layers[0].mixer

    def f(x):
        return sum(b.spec.output_scale * run_block(b, b.spec.input_scale * x) for b in slot.branches)

    expected = {
        "pre": lambda: x + 0.6 * f(slot.norm(x)),
        "post_branch": lambda: x + 0.6 * slot.norm(f(x)),
        "sandwich": lambda: x + 0.6 * slot.post_norm(f(slot.norm(x))),
        "post": lambda: slot.norm(x + 0.6 * f(x)),
    }[placement]()
    assert [block.spec.kind for block in slot.branches] == [BLOCKS[name]["kind"] for name in names]
    assert_close(first_slot(model, x), expected, 1e-12)


def test_the_soft_cap_reaches_the_loss_and_the_engine():
    plain = random_model(design(["attn"], num_layers=1, head__logit_divisor=0.5))
    model, ids = random_model(plain.spec.replace({"head.logit_softcap": 1.5})), tokens(2, 6)
    expected = 1.5 * (plain(ids).logits / 1.5).tanh()
    output = model(ids, labels=ids)
    assert_close(output.logits, expected, 1e-12)
    assert_close(output.loss, torch.nn.functional.cross_entropy(expected[:, :-1].mT, ids[:, 1:]), 1e-12)
    assert_close(bl.Engine(model, 2, 8, "eager").logits(ids, decode_last=2), expected, 1e-9)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"layers": [-1, 0, -9]}, [0, 5]),
        ({"start": -2}, [4, 5]),
        ({"start": 1, "stop": -2}, [1, 2, 3]),
        ({"start": -9, "stop": -4}, [0, 1]),
        ({"start": -5, "period": 2}, [2, 4]),
        ({"start": -1, "stop": 2}, []),
    ],
)
def test_negative_layers_count_from_the_end(rule, expected):
    spec = design(["ssm"], num_layers=6, schedule__mixer=[{"use": "ssm"}, {"use": "attn"} | rule])
    assert [index for index, layer in enumerate(spec.layers) if layer.mixer_name == "attn"] == expected
    assert list(spec.schedule.mixer[1].counted_from_start(6).taken(9))[: len(expected)] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schedule.mixer.0.pattern": [["attn", "sm"]]}, "no block is named 'sm'"),
        ({"schedule.mixer.0.pattern": [["attn", "attn"]]}, "names each once"),
        ({"schedule.mixer.0.pattern": [[]]}, "1 to 8 blocks in parallel"),
        ({"schedule.mixer.0.pattern": [["attn", 3]]}, "pattern.0.1: Input should be a valid string"),
        ({"schedule.ffn.0.use": ["dense", "attn"]}, "belongs under schedule.mixer"),
        ({"blocks.ssm.norm_placement": "post"}, "share the norms of the first"),
        ({"blocks.ssm.weight_sets": 0}, "weight_sets"),
        ({"schedule.mixer.0.start": -1, "schedule.mixer.0.stop": -3}, "is before start"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(bl.SpecError, match=message):
        design([["attn", "ssm"]]).replace(changes)


def test_validate_notes_sets_that_nothing_shares():
    (note,) = review(design([["attn", "ssm"]], blocks__attn__weight_sets=4)).notes
    assert note.path == ("blocks", "attn", "weight_sets")


def shared_design():
    """Attention shares two sets of weights: alone, first in a slot, and second in one."""
    mixers = ["attn", ["ssm", "attn"], ["attn", "ssm"], "attn"]
    return design(mixers, blocks__attn__weight_sets=2, blocks__dense__weight_sets=1, norm__placement="sandwich")


def test_shared_weights_equal_copies_of_them():
    model, ids = random_model(shared_design()), tokens(2, 7)
    untied = bl.build(model.spec.replace({"blocks.attn.weight_sets": None, "blocks.dense.weight_sets": None}))
    every_name = dict(model.named_parameters(remove_duplicate=False))
    untied.double().load_state_dict(every_name)
    for each in (model, untied):
        each(ids, labels=ids).loss.backward()
    assert_close(model(ids).logits, untied(ids).logits, 1e-12)
    for weight in model.parameters():
        copies = [untied.get_parameter(name).grad for name, other in every_name.items() if other is weight]
        assert_close(weight.grad, sum(copies), 1e-9)

    cost, untied_cost = bl.estimate(model.spec, dtype="float64"), bl.estimate(untied.spec, dtype="float64")
    assert cost.parameters == sum(weight.numel() for weight in model.parameters()) < untied_cost.parameters
    assert (cost.flops_per_token, cost.kv_cache_bytes) == (untied_cost.flops_per_token, untied_cost.kv_cache_bytes)
    assert weight_bytes(model.spec, WHOLE, "float64") == model.unit_bytes()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_save_keeps_weights_tied(tmp_path, quantize):
    model, ids = bl.build(shared_design(), quantize=quantize), tokens(1, 5)
    bl.save(model, tmp_path / "saved")
    with safe_open(tmp_path / "saved" / "model.safetensors", "pt") as file:
        assert set(file.keys()) == {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    for other in (bl.load(tmp_path / "saved"), copy.deepcopy(model), model.with_state_dict(model.state_dict())):
        assert other.layers[0].mixer.block is other.layers[2].mixer.branches[0]
        assert other.layers[0].ffn.norm is other.layers[3].ffn.norm
        assert torch.equal(other(ids).logits, model(ids).logits)


def test_a_layer_that_was_untied_is_not_lost_in_a_save(tmp_path):
    model = bl.build(shared_design())
    model.layers[1].ffn.block = copy.deepcopy(model.layers[1].ffn.block)
    with pytest.raises(bl.InputError, match=r"layers\.1\.ffn\.block\.up\.weight is not in the spec"):
        bl.save(model, tmp_path / "saved")


WINDOWS = [{}, {"window": 3, "sink_tokens": 1}, {"window": 2, "global_kv_heads": 1}]


def sharing_design(mixers=("attn", "reader", "attn", ["ssm", "reader"]), **fields):
    attn = BLOCKS["attn"] | {"qk_norm": True} | fields
    spec = design(["attn"], num_layers=len(mixers), blocks__attn=attn, blocks__reader=attn | {"kv_from": "attn"})
    return spec.replace({"schedule.mixer.0.pattern": list(mixers)})


def with_copied_keys(model):
    """The model without sharing. Hooks give each former reader the keys and values that its source projected."""
    plain, latest = bl.build(model.spec.replace({"blocks.reader.kv_from": None}), dtype=torch.float64), {}
    rows, tensors = len(model.branches[2].qkv.weight), plain.state_dict()
    for name, tensor in model.state_dict().items():
        tensors[name][: len(tensor)] = tensor
    for branch, block in zip(plain.spec.branches, plain.branches, strict=True):
        if branch.name == "attn":
            source = block
            block.qkv.register_forward_hook(lambda _, __, y: latest.update(kv=y[..., rows:]))
        elif branch.name == "reader":
            block.k_norm = source.k_norm
            block.qkv.register_forward_hook(lambda _, __, y: torch.cat([y[..., :rows], latest["kv"]], dim=-1))
    return plain


@pytest.mark.parametrize("fields", WINDOWS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_reader_attends_to_its_sources_keys_and_trains_them(fields, checkpointing):
    model, ids = random_model(sharing_design(**fields)), tokens(2, 7)
    plain, model.gradient_checkpointing = with_copied_keys(model), checkpointing
    actual, expected = (each(ids, labels=ids, output_attentions=not checkpointing) for each in (model, plain))
    assert_close(actual.logits, expected.logits, 1e-12)
    for ours, theirs in zip(actual.attentions or (), expected.attentions or (), strict=True):
        assert_close(ours, theirs, 1e-12)
    actual.loss.backward()
    expected.loss.backward()
    for name, weight in model.named_parameters():
        assert_close(weight.grad, plain.get_parameter(name).grad[: len(weight)], 1e-9)


@pytest.mark.parametrize("fields", WINDOWS)
def test_the_cache_holds_shared_keys_once(fields):
    model, ids = random_model(sharing_design(**fields)), tokens(2, 9)
    cache, expected = model.new_cache(2, 9), model(ids).logits
    parts = [model(chunk, cache=cache).logits for chunk in ids.split([4, 1, 3, 1], dim=1)]
    assert_close(torch.cat(parts, dim=1), expected, 1e-9)
    assert_close(bl.Engine(model, 2, 9, "eager", prefill_chunk=4).logits(ids, decode_last=2), expected, 1e-9)
    cost, plain = (bl.estimate(spec, 9, 2, "float64") for spec in (model.spec, with_copied_keys(model).spec))
    assert cache.nbytes == cost.kv_cache_bytes + cost.state_bytes
    assert 2 * cost.kv_cache_bytes == plain.kv_cache_bytes


@pytest.mark.parametrize("fields", WINDOWS)
def test_prefill_runs_the_last_readers_on_one_token(fields, monkeypatch):
    model = random_model(sharing_design(["attn", ["ssm", "reader"], "reader", "reader"], **fields))
    prompts, widths, forward = [tokens(1, 11)[0].tolist(), [3, 1, 4, 1, 5]], Counter(), Residual.forward

    def counted(residual, x, *arguments):
        widths[x.shape[1] > 1] += 1
        return forward(residual, x, *arguments)

    monkeypatch.setattr(Residual, "forward", counted)
    results = bl.Engine(model, 2, 16, "eager", prefill_chunk=64).complete(prompts, max_new_tokens=1, logprobs=0)
    assert widths[True] == widths[False]  # half of the layers
    for prompt, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
        assert result.logprobs == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.reader.kv_from": "atn"}, "no block is named 'atn'; did you mean `attn`"),
        ({"blocks.reader.kv_from": "ssm"}, "must name attention"),
        ({"blocks.reader.kv_from": "reader"}, "keys and values of its own"),
        ({"blocks.attn.window": 4, "blocks.attn.num_kv_heads": 1}, "the same num_kv_heads and window"),
        ({"schedule.mixer.0.pattern": ["reader", "attn"]}, "no layer before layer 0 holds 'attn'"),
        ({"schedule.mixer.0.pattern": ["attn", ["attn", "reader"]]}, "layer 1 holds 'attn' too"),
    ],
)
def test_a_reader_needs_a_fitting_source(changes, message):
    with pytest.raises(bl.SpecError, match=message):
        sharing_design().replace(changes)
