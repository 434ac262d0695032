"""Presets, default configs and the example designs, against what transformers builds on the meta device."""

from pathlib import Path

import pytest
import torch
import transformers

import blockloom as bl
from blockloom.specs.families import FAMILIES, config_from_spec

ROOT = Path(__file__).parents[2]
DESIGNED = sorted(FAMILIES.keys() - {"jamba", "llama", "gptsan-japanese"})
MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}
KIMI_MLA = [4, 8, 12, 16, 20, 24, 27]

# Each published model's config, in its own spelling, short of what equals transformers' defaults.
PUBLISHED = {
    "mistral-7b": {"model_type": "mistral", "rms_norm_eps": 1e-5, "rope_theta": 10000.0},
    "mixtral-8x7b": {"model_type": "mixtral", "sliding_window": None},
    "qwen3-4b": {"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    | {"num_key_value_heads": 8, "rope_theta": 5000000, "rope_scaling": None, "tie_word_embeddings": True},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "rope_theta": 1e6}
    | {"norm_topk_prob": True},
    "qwen3-next-80b-a3b": {"model_type": "qwen3_next", "intermediate_size": 5120, "rope_theta": 10000000}
    | {"full_attention_interval": 4, "partial_rotary_factor": 0.25, "use_sliding_window": False},
    "gpt2": {"model_type": "gpt2", "n_ctx": 1024},
    "mamba-130m": {"model_type": "mamba", "num_hidden_layers": 24},
    "mamba-codestral-7b": {"model_type": "mamba2"},
    "bamba-9b": {"model_type": "bamba", "vocab_size": 128256, "mamba_d_state": 128, "attn_layer_indices": [9, 18, 27]},
    "granite-4-h-tiny": {"model_type": "granitemoehybrid", "vocab_size": 100352, "hidden_size": 1536}
    | {"num_hidden_layers": 40, "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4}
    | {"num_attention_heads": 12, "num_key_value_heads": 4, "position_embedding_type": "nope", "rms_norm_eps": 1e-5}
    | {"intermediate_size": 512, "num_local_experts": 64, "num_experts_per_tok": 6, "tie_word_embeddings": True}
    | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "logits_scaling": 6}
    | {"attention_multiplier": 0.0078125, "embedding_multiplier": 12, "residual_multiplier": 0.22},
    "nemotron-h-8b": {"model_type": "nemotron_h", "attention_head_dim": 128, "num_hidden_layers": 52}
    | {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"},
    "nemotron-3-nano": {"model_type": "nemotron_h", "hidden_size": 2688, "mamba_num_heads": 64, "rope_theta": 10000}
    | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", "num_key_value_heads": 2}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5, "sliding_window": None}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    "lfm2-350m": {"model_type": "lfm2", "hidden_size": 1024, "num_hidden_layers": 16, "num_attention_heads": 16}
    | {"block_ff_dim": 6656, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "lfm2-8b-a1b": {"model_type": "lfm2_moe", "num_hidden_layers": 24}
    | {"layer_types": ["full_attention" if i in (2, 6, 10, 14, 18, 21) else "conv" for i in range(24)]},
    "qwen3.5-27b": {"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408}
    | {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48, "rope_theta": 1e7},
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text", "rope_theta": 1e7},
    "qwen2.5-0.5b": {"model_type": "qwen2", "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    | {"num_attention_heads": 14, "num_key_value_heads": 2, "rope_theta": 1e6, "tie_word_embeddings": True},
    "ministral-8b": {"model_type": "ministral", "vocab_size": 131072, "intermediate_size": 12288, "head_dim": 128}
    | {"num_hidden_layers": 36, "rms_norm_eps": 1e-5, "rope_theta": 1e8, "sliding_window": 32768}
    | {"layer_types": (["full_attention"] + ["sliding_attention"] * 3) * 9},
    "smollm3-3b": {"model_type": "smollm3", "rope_theta": 5e6},
    "gemma-3-1b": {"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "olmo-hybrid-7b": {"model_type": "olmo_hybrid", "rope_parameters": {"rope_theta": None}},
    "falcon-h1-0.5b": {"model_type": "falcon_h1", "vocab_size": 32784, "hidden_size": 1024, "intermediate_size": 2048}
    | {"num_hidden_layers": 36, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "rope_theta": 1e11}
    | {"mamba_d_ssm": 1536, "mamba_n_heads": 24, "mamba_d_state": 128, "mamba_norm_before_gate": False}
    | {"embedding_multiplier": 5.656854249492381, "lm_head_multiplier": 0.0390625}
    | {"key_multiplier": 0.39062499999999994, "attention_out_multiplier": 0.9375}
    | {"mlp_multipliers": [0.8838834764831844, 0.5859375]}
    | {"ssm_in_multiplier": 1.25, "ssm_out_multiplier": 0.23570226039551587}
    | {"ssm_multipliers": [0.3535533905932738, 0.25, 0.3535533905932738, 0.5, 0.3535533905932738]},
    "deepseek-v3": {"model_type": "deepseek_v3", "max_position_embeddings": 163840}
    | {"rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096} | MSCALES},
    "kimi-linear-48b-a3b": {"model_type": "kimi_linear"}
    | {"linear_attn_config": {"full_attn_layers": KIMI_MLA, "kda_layers": sorted({*range(1, 28)} - {*KIMI_MLA})}},
}


def their_parameters(config):
    config = config | {"pad_token_id": None}  # as in a save; a family's default may lie beyond a small vocabulary
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    return sum(parameter.numel() for parameter in model.parameters())


def arithmetic(spec):
    training = {"initializer_range", "router_aux_loss_coef", "attn_pdrop"}
    return {key: value for key, value in config_from_spec(spec).items() if key not in training}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_is_the_published_model(name):
    spec, config = bl.load_spec(name), PUBLISHED[name]
    assert arithmetic(spec) == arithmetic(bl.load_spec(config))
    assert config_from_spec(spec)["model_type"] == config["model_type"]
    assert bl.estimate(spec).parameters == their_parameters(config)


def test_every_family_has_a_preset_in_the_manual():
    assert sorted({config["model_type"] for config in PUBLISHED.values()}) == DESIGNED
    manual = (ROOT / "docs/families.md").read_text(encoding="utf-8")
    for name in PUBLISHED:
        assert f"| `{name}` | {bl.estimate(bl.load_spec(name)).parameters:,} |" in manual


def test_mixtral_costs_what_the_jamba_paper_says():
    cost = bl.estimate(bl.load_spec("mixtral-8x7b"), context=262_144)
    assert (cost.parameters, cost.active_parameters, cost.kv_cache_bytes) == (46_702_792_704, 12_879_925_248, 32 << 30)


@pytest.mark.parametrize("model_type", DESIGNED)
def test_our_defaults_are_transformers(model_type):
    ours, theirs = map(bl.load_spec, ({"model_type": model_type}, transformers.AutoConfig.for_model(model_type)))
    assert config_from_spec(ours) == config_from_spec(theirs)


@pytest.mark.parametrize("model_type", DESIGNED)
def test_an_example_design_exports_to_its_family(model_type):
    spec = bl.load_spec(ROOT / f"examples/families/{model_type}.yaml")
    config = config_from_spec(spec)
    assert config["model_type"] == model_type
    assert their_parameters(config) == bl.estimate(spec).parameters == pytest.approx(300e6, rel=0.03)
