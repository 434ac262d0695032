"""Configs to specs and back."""

import json
import subprocess
import sys
from contextlib import suppress

import pytest
from family_configs import CONFIGS
from hypothesis import given
from hypothesis import strategies as st

import blockloom as bl
from blockloom.specs.families import FAMILIES, config_from_spec
from blockloom.specs.families.generation import config_from_settings, settings_from_config
from blockloom.testing.strategies import model_specs

JAMBA, LLAMA, GPTSAN = ({"model_type": name} for name in ("jamba", "llama", "gptsan-japanese"))


def kinds(spec):
    return [tuple(block and block.kind for block in (layer.mixer, layer.ffn)) for layer in spec.layers]


@pytest.mark.parametrize(
    ("config", "parameters"), [(JAMBA, 51_570_323_328), (LLAMA, 6_738_415_616), (GPTSAN, 2_778_964_992)]
)
def test_defaults_are_the_published_models(config, parameters):
    assert bl.estimate(bl.load_spec(config)).parameters == parameters


def test_reading_a_config_imports_no_torch():
    code = "import sys, blockloom; blockloom.load_spec({'model_type': 'jamba'}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "bert"}, "the family 'bert' .* is not supported"),
        ({"model_type": ["llama"]}, "is not supported"),
        (JAMBA | {"quantization_config": {"load_in_8bit": True}}, "quantization_config"),
        (JAMBA | {"sliding_window": 4096}, "sliding_window"),
        (JAMBA | {"hidden_act": "mish"}, "hidden_act: 'mish'"),
        (JAMBA | {"mamba_d_state": 0}, "mamba_d_state"),
        (JAMBA | {"num_hidden_layers": "many"}, "num_hidden_layers"),
        (JAMBA | {"rms_norm_eps": float("inf")}, "rms_norm_eps"),
        (JAMBA | {"architectures": ["JambaForSequenceClassification"], "id2label": {"1": "a"}}, "id2label"),
        (LLAMA | {"architectures": ["LlamaForTokenClassification"]}, "architectures"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling: rope_type 'dynamic'"),
        (LLAMA | {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters: rope_type 'yarn'"),
        (LLAMA | {"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA | {"layer_types": ["sliding_attention"]}, "layer_types"),
        (LLAMA | {"is_causal": False}, "is_causal"),
        (GPTSAN | {"num_ext_layers": "2"}, "num_ext_layers"),
        (GPTSAN | {"num_layers": 11}, "num_layers"),
        (GPTSAN | {"router_dtype": "int8"}, "router_dtype"),
        (CONFIGS["mixtral"] | {"layer_types": ["full_attention", "sliding_attention"] * 2}, "layer_types"),
        (CONFIGS["mixtral"] | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (CONFIGS["qwen3"] | {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        (CONFIGS["qwen3_moe"] | {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        (CONFIGS["qwen3_next"] | {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        (CONFIGS["qwen3_next"] | {"rope_scaling": {"rope_type": "longrope"}}, "rope_type 'longrope'"),
        (CONFIGS["gpt2"] | {"add_cross_attention": True}, "add_cross_attention"),
        (CONFIGS["gpt2"] | {"architectures": ["GPT2DoubleHeadsModel"]}, "architectures"),
        (CONFIGS["mamba"] | {"intermediate_size": 50}, "intermediate_size"),
        (CONFIGS["mamba2"] | {"head_dim": 5}, "head_dim"),
        (CONFIGS["mamba2"] | {"time_step_limit": [0.1]}, "time_step_limit"),
        (CONFIGS["bamba"] | {"z_loss_coefficient": 0.1}, "z_loss_coefficient"),
        (CONFIGS["granitemoehybrid"] | {"position_embedding_type": "alibi"}, "position_embedding_type"),
        (CONFIGS["granitemoehybrid"] | {"shared_intermediate_size": 0}, "shared_intermediate_size"),
        (CONFIGS["nemotron_h"] | {"hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        (CONFIGS["nemotron_h"] | {"sliding_window": 8}, "sliding_window"),
        (CONFIGS["smollm3"] | {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        (CONFIGS["gemma3_text"] | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (CONFIGS["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}}, r"quantised \(mxfp4\)"),
        (CONFIGS["gpt_oss"] | {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        (CONFIGS["falcon_h1"] | {"projectors_bias": True}, "projectors_bias"),
        (CONFIGS["falcon_h1"] | {"ssm_multipliers": [1.0]}, "ssm_multipliers"),
        (CONFIGS["deepseek_v3"] | {"scoring_func": "softmax"}, "scoring_func"),
        (CONFIGS["kimi_linear"] | {"linear_attn_config": {"kda_layers": [0], "full_attn_layers": [1]}}, "kda_layers"),
        (CONFIGS["lfm2"] | {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(config, named):
    with pytest.raises(bl.SpecError, match=named):
        bl.load_spec(config)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_field_of_the_wrong_type_is_never_a_crash(model_type):
    family, config = FAMILIES[model_type], CONFIGS.get(model_type, GPTSAN)
    for key in family.complete(config) | family.to_config(bl.load_spec(config)) | family.aliases:
        for value in (None, -1, 0, 1.5, True, "x", [], [[1]], {"a": {}}, float("inf")):
            with suppress(bl.SpecError):
                bl.load_spec(config | {key: value})


@given(spec=model_specs())
def test_any_spec_exports_or_is_refused(spec):
    with suppress(bl.SpecError):
        assert bl.estimate(bl.load_spec(config_from_spec(spec))).parameters == bl.estimate(spec).parameters


def test_old_and_new_spellings_agree():
    old = LLAMA | {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}}
    new = LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}
    assert bl.load_spec(old) == bl.load_spec(new) != bl.load_spec(LLAMA)
    assert bl.load_spec(JAMBA | {"num_local_experts": 4}) == bl.load_spec(JAMBA | {"num_experts": 4})


@pytest.mark.parametrize("infinity", [float("inf"), {"__float__": "Infinity"}])
def test_fields_without_effect_load(infinity, tmp_path):
    extras = {"time_step_limit": [0.0, infinity], "sliding_window": None, "auto_map": {"AutoModel": "modeling.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(JAMBA | extras | {"eos_token_id": [2, 519]}))
    assert bl.load_spec(tmp_path) == bl.load_spec(tmp_path / "config.json") == bl.load_spec(JAMBA)


@pytest.mark.parametrize("infinity", [float("inf"), {"__float__": "Infinity"}])
def test_an_endless_time_step_limit_is_none(infinity):
    config = CONFIGS["mamba2"]
    assert bl.load_spec(config | {"time_step_limit": [0.0, infinity]}) == bl.load_spec(config)
    json.dumps(config_from_spec(bl.load_spec(config)), allow_nan=False)


def test_nemotron_hs_earlier_field_names():
    config = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*"}
    old = {"attention_head_dim": 32, "mamba_n_groups": 2, "mamba_d_conv": 3, "mamba_conv_bias": False}
    new = {"head_dim": 32, "n_groups": 2, "conv_kernel": 3, "use_conv_bias": False}
    assert bl.load_spec(config | old) == bl.load_spec(config | new) != bl.load_spec(config)


@pytest.mark.parametrize(
    ("name", "changes", "model_type"),
    [
        ("mistral", {"blocks.attn.window": None}, "llama"),
        ("lfm2", {"schedule.mixer": [{"use": "attn"}]}, "qwen3"),
        ("bamba", {"blocks.attn.rope": None}, "granitemoehybrid"),
        ("mamba2", {"blocks.ssm.head_dim": 5}, "nemotron_h"),
        ("llama", {"residual_scale": 0.5}, "granitemoehybrid"),
        ("llama", {"blocks.attn.scale": 8**-0.5, "blocks.attn.out_bias": False}, "llama"),
    ],
)
def test_the_plainest_family_that_fits_is_written(name, changes, model_type):
    assert config_from_spec(bl.load_spec(CONFIGS[name]).replace(changes))["model_type"] == model_type


def test_one_expert_is_dense():
    assert {ffn for _, ffn in kinds(bl.load_spec(JAMBA | {"num_experts": 1}))} == {"mlp"}


@pytest.mark.parametrize("preset", bl.presets())
def test_presets_export(preset):
    spec = bl.load_spec(preset)
    twin = bl.load_spec(config_from_spec(spec))
    assert (kinds(twin), bl.estimate(twin).parameters) == (kinds(spec), bl.estimate(spec).parameters)


@given(layers=st.integers(1, 12), period=st.integers(1, 14), offset=st.integers(0, 13))
def test_a_schedule_exports_however_it_is_written(layers, period, offset):
    taken = [index for index in range(layers) if index % period == offset % period]
    spec = bl.load_spec("jamba-mini").replace(
        {
            "num_layers": layers,
            "blocks.again": {"kind": "mamba", "inner_norms": True, "dt_rank": 256},
            "schedule.mixer": [{"pattern": ["ssm", "again"]}, {"use": "attn", "layers": taken}],
            "schedule.ffn": [{"pattern": ["experts" if index in taken else "dense" for index in range(layers)]}],
        }
    )
    assert kinds(bl.load_spec(config_from_spec(spec))) == kinds(spec)


@pytest.mark.parametrize(
    ("config", "changes", "named"),
    [
        (JAMBA, {"blocks.experts.renormalize": True}, "blocks.experts.renormalize is true, where Jamba needs false"),
        (JAMBA, {"blocks.experts.intermediate_size": 8}, "blocks.experts.intermediate_size"),
        (JAMBA, {"blocks.ssm.activation": "relu"}, "blocks.ssm.activation"),
        (JAMBA, {"blocks.attn.rope": True}, "blocks.attn.rope"),
        (JAMBA, {"norm.placement": "post"}, "norm.placement"),
        (JAMBA, {"schedule.mixer.1": {"use": "attn", "layers": [1, 2, 9]}}, "schedule.mixer puts mamba in layer 0"),
        (JAMBA, {"schedule.ffn.0.use": None}, "schedule.ffn puts nothing"),
        (LLAMA, {"blocks.dense.gated": False}, "blocks.dense.gated is false, where Llama"),
        (LLAMA, {"learned_positions": 16}, "learned_positions"),
        (GPTSAN, {"blocks.experts.overflow": "zero"}, "blocks.experts.overflow"),
        (GPTSAN, {"spout.depth": 2}, "spout.depth"),
        (GPTSAN, {"blocks.attn.num_kv_heads": 2}, "blocks.attn.num_kv_heads"),
        (CONFIGS["mistral"], {"blocks.dense.gated": False}, "blocks.dense.gated is false, where Mistral"),
        (CONFIGS["mixtral"], {"blocks.experts.scoring": "sigmoid"}, "blocks.experts.scoring .* where Mixtral"),
        (CONFIGS["qwen3"], {"blocks.attn.output_gate": True}, "blocks.attn.output_gate is true, where Qwen3 "),
        (CONFIGS["qwen3_next"], {"blocks.experts.shared_gate": False}, "shared_gate is false, where Qwen3-Next"),
        (CONFIGS["gpt2"], {"learned_positions": None}, "learned_positions is null, where GPT-2"),
        (CONFIGS["mamba"], {"blocks.ssm.inner_norms": True}, "blocks.ssm.inner_norms is true, where Mamba "),
        (CONFIGS["mamba2"], {"blocks.ssm.grouped_norm": False}, "blocks.ssm.grouped_norm is false, where Mamba-2"),
        (CONFIGS["bamba"], {"blocks.ssm.head_dim": 5}, "blocks.ssm.head_dim is 5, where Bamba"),
        (CONFIGS["granitemoehybrid"], {"blocks.experts.shared_size": None}, "shared_size is null, where Granite"),
        (CONFIGS["nemotron_h"], {"blocks.attn.rope": True}, "blocks.attn.rope .* where Nemotron-H"),
        (CONFIGS["lfm2"], {"blocks.dense.activation": "relu"}, "blocks.dense.activation .* where LFM2"),
    ],
)
def test_a_misfit_names_its_field(config, changes, named):
    with pytest.raises(bl.SpecError, match=named):
        config_from_spec(bl.load_spec(config).replace(changes))


def test_training_settings_do_not_stop_an_export():
    config_from_spec(bl.load_spec(JAMBA).replace({"blocks.experts.z_loss_weight": 0.1, "blocks.dense.dropout": 0.1}))


def test_generation_settings():
    greedy = settings_from_config({"temperature": 0.7, "min_p": 0.1, "eos_token_id": [2, 9], "pad_token_id": -1}, "x")
    assert (greedy.temperature, greedy.eos_token_id, greedy.pad_token_id) == (0, (2, 9), None)
    sampled = settings_from_config({"do_sample": True, "top_p": 0.9}, "x")
    assert (sampled.temperature, sampled.top_k, sampled.top_p) == (1, 50, 0.9)
    for settings in (greedy, sampled, sampled.model_copy(update={"top_k": 0})):
        assert settings_from_config(config_from_settings(settings), "x") == settings
    given = {"temperature": 0.7, "repetition_penalty": 1.1, "num_beams": 4, "max_new_tokens": 9}
    assert config_from_settings(settings_from_config(given, "x")).items() >= given.items()
