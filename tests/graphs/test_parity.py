"""Each family against transformers, with every tensor random and all dimensions different."""

from copy import deepcopy

import pytest
import torch
import transformers
from family_configs import CONFIGS, JAMBA, LLAMA, NEMOTRON
from hub import load_or_skip
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import blockloom as bl
from blockloom.specs.families import FAMILIES, spec_from_config
from blockloom.testing import assert_close, randomize

IDS = torch.randint(1, 67, (3, 11), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def reference(config, folder, kind=AutoModelForCausalLM):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**deepcopy(config))  # it changes the mappings that it is given
    model = kind.from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(std=0.5 if "embed" in name or "A_log" in name else tensor.shape[-1] ** -0.5)
        else:
            tensor.normal_(mean=float(name.endswith(".weight") and "norm" in name), std=0.3)
    model.save_pretrained(folder, max_shard_size="200KB")
    return model


def reload(model, folder, kind=AutoModelForCausalLM):
    """Our model as transformers reads it."""
    bl.save(model, folder, format="transformers")
    theirs, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return theirs


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_in_both_directions(name, tmp_path):
    expected = reference(CONFIGS[name], tmp_path / "theirs")(IDS, use_cache=False).logits
    model = bl.load(tmp_path / "theirs")
    assert_close(model(IDS).logits, expected)
    reloaded = reload(model, tmp_path / "ours")
    assert reloaded.config.model_type == CONFIGS[name]["model_type"]
    assert_close(reloaded(IDS, use_cache=False).logits, expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_tied_head_reaches_transformers_and_comes_back_tied(name, tmp_path):
    model = bl.build(spec_from_config(CONFIGS[name], name).replace({"head.tied": True}))
    assert torch.equal(reload(model, tmp_path).get_output_embeddings().weight, model.embedding.weight)
    assert bl.load(tmp_path).spec.head.tied


def test_every_current_family_is_compared():
    assert {config["model_type"] for config in CONFIGS.values()} == FAMILIES.keys() - {"gptsan-japanese"}


def store(tensors, config, folder):
    config.save_pretrained(folder)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return bl.load(folder)


@pytest.mark.parametrize(
    "name", ["jamba", "mixtral", "qwen3_moe", "qwen3_next", "granitemoehybrid", "nemotron_h", "lfm2_moe"]
)
def test_fused_expert_names_load(name, tmp_path):
    theirs = reference(CONFIGS[name], tmp_path / "sharded")
    assert any(name.endswith("experts.down_proj") for name in theirs.state_dict())
    assert_close(store(theirs.state_dict(), theirs.config, tmp_path)(IDS).logits, theirs(IDS, use_cache=False).logits)


@pytest.mark.parametrize(
    ("name", "renamed", "unused"),
    [
        ("gpt2", ("transformer.", ""), ["h.0.attn.bias", "h.2.attn.masked_bias"]),
        ("mamba", ("embeddings.", "embedding."), []),
        ("qwen3_next", ("", ""), ["mtp.fc.weight"]),
    ],
)
def test_published_tensor_names_load(name, renamed, unused, tmp_path):
    theirs = reference(CONFIGS[name], tmp_path / "sharded")
    tensors = {name.replace(*renamed): tensor for name, tensor in theirs.state_dict().items()}
    model = store(tensors | dict.fromkeys(unused, torch.ones(3, dtype=torch.bool)), theirs.config, tmp_path)
    assert_close(model(IDS).logits, theirs(IDS, use_cache=False).logits)


QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48}
SIGLIP = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "text", "vision"),
    [
        ("qwen3_5", "qwen3_5_text-options", QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe_text", QWEN_VISION),
        ("gemma3", "gemma3_text", SIGLIP),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(model_type, text, vision, tmp_path):
    config = {"model_type": model_type, "text_config": CONFIGS[text], "vision_config": vision, "eos_token_id": [3, 4]}
    config["tie_word_embeddings"] = CONFIGS[text].get("tie_word_embeddings", model_type == "gemma3")
    theirs = reference(config, tmp_path / "saved", transformers.AutoModelForImageTextToText)
    expected, model = theirs(input_ids=IDS, use_cache=False).logits, bl.load(tmp_path / "saved")
    assert model.generation.eos_token_id == (3, 4)
    assert_close(model(IDS).logits, expected)
    assert_close(store(theirs.state_dict(), theirs.config, tmp_path)(IDS).logits, expected)  # its names in memory
    reloaded = reload(model, tmp_path / "ours")
    assert reloaded.config.model_type == CONFIGS[text]["model_type"]
    assert_close(reloaded(IDS, use_cache=False).logits, expected)
    with pytest.raises(bl.CheckpointError):  # that would lose the vision encoder
        bl.save(model, tmp_path / "saved", format="transformers")


@pytest.mark.parametrize("name", ["olmo_hybrid", "deepseek_v3", "kimi_linear"])
def test_the_names_that_transformers_has_in_memory_load(name, tmp_path):
    theirs = reference(CONFIGS[name], tmp_path / "sharded")
    drafting = {"model.layers.4.eh_proj.weight": torch.ones(3)} if name == "deepseek_v3" else {}
    model = store(theirs.state_dict() | drafting, theirs.config, tmp_path)
    assert_close(model(IDS).logits, theirs(IDS, use_cache=False).logits)


@pytest.mark.parametrize(
    "name",
    [
        "smollm3-options",
        "gemma3_text",
        "gpt_oss-options",
        "olmo_hybrid",
        "falcon_h1-options",
        "deepseek_v3",
        "kimi_linear",
    ],
)
def test_a_config_written_from_the_spec_alone_means_the_same_to_transformers(name, tmp_path):
    model = randomize(bl.build(bl.load_spec(bl.load_spec(CONFIGS[name]).to_dict())))
    theirs = reload(model, tmp_path)
    assert theirs.config.model_type == CONFIGS[name]["model_type"]
    assert_close(theirs(IDS, use_cache=False).logits, model(IDS).logits)


def test_mxfp4_is_refused_by_its_tensors_too(tmp_path):
    config = transformers.AutoConfig.for_model(**deepcopy(CONFIGS["gpt_oss"]))
    with pytest.raises(bl.CheckpointError, match=r"quantised, as the tensor .*down_proj_blocks shows"):
        store({"model.layers.0.mlp.experts.down_proj_blocks": torch.ones(999, dtype=torch.uint8)}, config, tmp_path)


def test_a_mistral_with_mixed_windows_is_a_ministral(tmp_path):
    theirs = reference(CONFIGS["ministral"], tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("inistral", "istral"))
    assert_close(bl.load(tmp_path)(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize("name", ["gpt2", "qwen3_next", "qwen3_5_text", "granitemoehybrid", "nemotron_h-options"])
def test_quantising_while_loading_equals_quantising_our_own_format(name, tmp_path):
    reference(CONFIGS[name], tmp_path / "theirs")
    bl.save(bl.load(tmp_path / "theirs"), tmp_path / "ours")
    theirs, ours = (bl.load(tmp_path / folder, quantize="int8").state_dict() for folder in ("theirs", "ours"))
    assert any(tensor.dtype == torch.int8 for tensor in theirs.values())
    assert all(torch.equal(tensor, theirs[name]) for name, tensor in ours.items())


def test_a_16_bit_export_keeps_the_selection_bias_exact(tmp_path):
    name = "layers.3.mixer.gate.e_score_correction_bias"
    expected = reference(NEMOTRON, tmp_path / "theirs").state_dict()[f"model.{name}"]
    bl.save(bl.load(tmp_path / "theirs", dtype="bfloat16"), tmp_path, format="transformers")
    assert torch.equal(load_file(tmp_path / "model.safetensors")[f"backbone.{name}"], expected)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "qwen3_next", "granitemoehybrid", "qwen3_5_moe_text"])
def test_balance_losses(name, tmp_path):
    theirs = reference(CONFIGS[name], tmp_path)(IDS, labels=IDS, output_router_logits=True, use_cache=False)
    ours = bl.load(tmp_path)(IDS, labels=IDS)
    assert_close(ours.aux_loss, theirs.aux_loss)
    assert_close(ours.loss, theirs.loss)


@pytest.mark.parametrize("mixers", [["ssm", "attn", "ssm"], ["ssm"], ["attn"]])
def test_a_design_made_here_runs_in_transformers(mixers, tmp_path):
    changes = {"num_layers": 3, "vocab_size": 67, "hidden_size": 32, "schedule.mixer": [{"pattern": mixers}]}
    changes |= {"blocks.dense.intermediate_size": 24, "blocks.experts.intermediate_size": 24}
    model = randomize(bl.build(bl.load_spec("jamba-7m").replace(changes)))
    assert_close(reload(model, tmp_path)(IDS, use_cache=False).logits, model(IDS).logits)


def test_jambas_other_outputs_and_losses(tmp_path):
    asked = {"output_hidden_states": True, "output_attentions": True, "output_router_logits": True}
    labels = IDS.masked_fill(IDS % 5 == 0, -100)
    theirs = reference(JAMBA, tmp_path)(IDS, labels=labels, **asked)
    ours = bl.load(tmp_path)(IDS, labels=labels, **asked)
    assert_close(ours.loss, theirs.loss)
    assert_close(ours.aux_loss, theirs.aux_loss)
    for name in ("hidden_states", "attentions", "router_logits"):
        for actual, expected in zip(ours[name], theirs[name], strict=True):
            assert_close(actual.flatten(0, 1) if name == "router_logits" else actual, expected)


@pytest.mark.parametrize("family", [JAMBA, LLAMA], ids=["jamba", "llama"])
@pytest.mark.parametrize(
    ("head", "labels"),
    [
        ({"num_labels": 1}, [0.5, -1.0, 2.0]),
        ({"id2label": {0: "no", 1: "maybe", 2: "yes"}}, [2, 0, 1]),
        ({"num_labels": 2}, [[0.0, 1.0], [1.0, 1.0], [0.0, 0.0]]),
        ({"num_labels": 2, "problem_type": "regression"}, [[0.0, 1.0], [1.0, 3.0], [0.0, 0.0]]),
    ],
    ids=["regression", "single", "multi", "declared"],
)
def test_classifiers(family, head, labels, tmp_path):
    kind, labels, ids = AutoModelForSequenceClassification, torch.tensor(labels), IDS.clone()
    ids[1, 7:] = 0
    expected = reference(family | head | {"pad_token_id": 0}, tmp_path / "theirs", kind)(ids, labels=labels)
    model = bl.load(tmp_path / "theirs")
    assert model.spec.head.label_names == (("no", "maybe", "yes") if "id2label" in head else None)
    for actual in (model(ids, labels=labels), reload(model, tmp_path / "ours", kind)(ids, labels=labels)):
        assert_close(actual.logits, expected.logits)
        assert_close(actual.loss, expected.loss)


@pytest.mark.parametrize("name", ["mistral", "mixtral", "qwen3", "qwen3_moe", "qwen3_next", "gpt2", "qwen3_5_text"])
def test_the_other_families_classify_too(name, tmp_path):
    kind, labels = AutoModelForSequenceClassification, torch.tensor([2, 0, 1])
    theirs = reference(CONFIGS[name] | {"num_labels": 3, "pad_token_id": 0}, tmp_path / "theirs", kind)
    model, expected = bl.load(tmp_path / "theirs"), theirs(IDS, labels=labels)
    for actual in (model(IDS, labels=labels), reload(model, tmp_path / "ours", kind)(IDS, labels=labels)):
        assert_close(actual.logits, expected.logits)
        assert_close(actual.loss, expected.loss)


@pytest.mark.parametrize("source", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@pytest.mark.slow
def test_a_published_model_gives_transformers_greedy_tokens(source):
    model = load_or_skip(source)
    ids = bl.load_tokenizer(model.tokenizer_folder)("The three primary colours are", return_tensors="pt").input_ids
    theirs = AutoModelForCausalLM.from_pretrained(model.tokenizer_folder, dtype=torch.float32)
    expected = theirs.generate(ids, max_new_tokens=12, do_sample=False)
    engine = bl.Engine(model, max_batch_size=1, max_length=32, backend="eager")
    assert torch.equal(engine.generate(ids, max_new_tokens=12), expected)


@pytest.mark.parametrize("format", ["blockloom", "transformers"])
def test_nemotrons_router_stays_in_float32(format, tmp_path):
    model = randomize(bl.build(NEMOTRON))
    routers = {name: tensor.clone() for name, tensor in model.state_dict().items() if ".router." in name}
    bl.save(model, tmp_path, format=format)
    narrow = bl.load(tmp_path, dtype="bfloat16")
    bl.save(narrow, tmp_path, format=format)
    assert routers
    for each in (narrow, bl.load(tmp_path), model.bfloat16()):
        assert each.dtype == torch.bfloat16
        torch.testing.assert_close({name: each.state_dict()[name] for name in routers}, routers, rtol=0, atol=0)
    assert narrow(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
    assert bl.estimate(narrow.spec).weight_bytes == sum(weight.nbytes for weight in narrow.parameters())
