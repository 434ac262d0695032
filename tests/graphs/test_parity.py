"""Jamba and Llama against transformers, with every tensor random and all dimensions different."""

import pytest
import torch
import transformers
from helpers import assert_close, randomize
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import blockloom as bl

SHARED = {
    "vocab_size": 67,
    "hidden_size": 48,
    "intermediate_size": 28,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-2,
}
JAMBA = SHARED | {
    "model_type": "jamba",
    "num_experts": 5,
    "attn_layer_period": 3,
    "attn_layer_offset": 1,
    "mamba_d_state": 7,
    "mamba_d_conv": 3,
    "mamba_dt_rank": 9,
    "router_aux_loss_coef": 0.3,
}
LLAMA = SHARED | {"model_type": "llama"}
LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.5, "high_freq_factor": 3.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "jamba": JAMBA,
    "jamba-dense": JAMBA | {"num_experts": 1, "tie_word_embeddings": True, "mamba_dt_rank": "auto", "head_dim": 10},
    "jamba-options": JAMBA
    | {"hidden_act": "gelu", "mamba_conv_bias": False, "mamba_proj_bias": True, "mamba_expand": 3}
    | {"num_experts_per_tok": 3, "expert_layer_period": 3, "expert_layer_offset": 0},
    "llama": LLAMA,
    "llama-options": LLAMA
    | {"attention_bias": True, "mlp_bias": True, "head_dim": 10, "tie_word_embeddings": True, "hidden_act": "gelu_new"},
    "llama-linear": LLAMA | {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama-llama3": LLAMA | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 200.0, **LLAMA3}},
}
IDS = torch.randint(1, 67, (3, 11), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def reference(config, folder, kind=AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(**config), attn_implementation="eager").eval()
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1:
            tensor.normal_(std=0.5 if "embed" in name or "A_log" in name else tensor.shape[-1] ** -0.5)
        else:
            tensor.normal_(mean=float(name.endswith("norm.weight")), std=0.3)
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
    assert_close(reload(model, tmp_path / "ours")(IDS, use_cache=False).logits, expected)


def test_fused_expert_names_load(tmp_path):
    theirs = reference(JAMBA, tmp_path / "sharded")
    assert any(name.endswith("experts.gate_up_proj") for name in theirs.state_dict())
    theirs.config.save_pretrained(tmp_path)
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    assert_close(bl.load(tmp_path)(IDS).logits, theirs(IDS).logits)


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


def test_smollm2_gives_transformers_greedy_tokens():
    try:
        model = bl.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    except bl.CheckpointError as error:
        if "the hub did not serve it" not in str(error):
            raise
        pytest.skip(str(error))
    ids = bl.load_tokenizer(model.tokenizer_folder)("The three primary colours are", return_tensors="pt").input_ids
    theirs = AutoModelForCausalLM.from_pretrained(model.tokenizer_folder, dtype=torch.float32)
    expected = theirs.generate(ids, max_new_tokens=12, do_sample=False)
    engine = bl.Engine(model, max_batch_size=1, max_length=32, backend="eager")
    assert torch.equal(engine.generate(ids, max_new_tokens=12), expected)
