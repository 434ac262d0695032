"""transformers' configs, and the files that stand beside them, as users bring them."""

import json
import math

import pytest

from blockloom.common.errors import SpecError
from blockloom.specs import load_spec
from blockloom.specs.families import config_from_spec

NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "M-", "time_step_limit": [0.0, math.inf]}


@pytest.mark.parametrize("name", ["config.json", "config (1).JSON", "config.json.txt", "config", "config.yaml"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_under_any_name_and_in_a_folder(name, encoding, tmp_path):
    text = json.dumps(NEMOTRON, indent="\t").replace("{", '{"hybrid_override_pattern": "the last counts",')
    for file in (name, "config.json"):
        (tmp_path / file).write_text(text, encoding=encoding, newline="\r\n")
    assert load_spec(tmp_path / name) == load_spec(tmp_path) == load_spec(NEMOTRON)


def test_a_manifest_can_be_given_by_its_path(tmp_path):
    spec = load_spec("jamba-7m")
    (tmp_path / "blockloom.json").write_text(json.dumps({"format_version": 1, "spec": spec.to_dict()}))
    assert load_spec(tmp_path / "blockloom.json") == spec


def test_a_folder_names_a_config_that_has_another_name(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps(NEMOTRON))
    with pytest.raises(SpecError, match=r"must be named config\.json.*mine\.json"):
        load_spec(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "zamba2"}, r"the family 'zamba2' \(model_type\) is not supported; the families are: [^?]*$"),
        ({"model_type": "Qwen3-MoE"}, "did you mean `qwen3_moe`"),
        ({"model_type": "qwen3_vl", "text_config": {"model_type": "qwen3_vl_text"}}, "multimodal.*'qwen3_vl_text'"),
        ({"model_type": "qwen3_5", "text_config": {}, "quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "multimodal.*give the `text_config`"),
        ({"model_type": "qwen3", "quantization_config": {"quant_method": "fp8"}}, r"quantised \(fp8\)"),
        ({"model_type": "mistral", "architectures": ["MistralModel"]}, "without an output head"),
        ({"do_sample": True, "eos_token_id": [1, 2]}, "this is a generation config"),
        ({"tokenizer_class": "LlamaTokenizer"}, "this is a tokenizer's file"),
        ({"d_model": 768, "n_layer": 24, "ssm_cfg": {}}, "mamba_ssm"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    for source in (config, tmp_path / "config.json", tmp_path):
        with pytest.raises(SpecError, match=message):
            load_spec(source)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "jamba", "lfm2"])
def test_no_family_drops_sink_tokens(model_type):
    spec = load_spec({"model_type": model_type})
    blocks = {name for name in spec.uses if spec.blocks[name].kind == "attention"}
    changes = {f"blocks.{name}.{field}": size for name in blocks for field, size in (("window", 8), ("sink_tokens", 2))}
    with pytest.raises(SpecError, match="sink_tokens is 2"):
        config_from_spec(spec.replace(changes))
