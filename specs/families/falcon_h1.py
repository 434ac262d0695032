"""Falcon-H1: Mamba-2 and attention in parallel in every layer, with constant multipliers on most projections."""

from ..kinds.mamba2 import ProjectionScales
from ..model import ModelSpec
from .attention import ATTENTION_BIAS, write_attention
from .common import DECODER_SETTINGS, DENSE_SIZE, JAMBA_TENSORS, LAYER, MLP_BIAS, activation
from .family import Data, Family, Setting
from .fields import flag, positive, whole
from .layers import first
from .recurrent import (
    PREFIXED_MAMBA2_DEFAULTS,
    PREFIXED_MAMBA2_SETTINGS,
    mamba2_tensors,
    read_step_limit,
    write_step_limit,
)
from .rope import read_rope

_MLP_SCALES = ("activation_scale", "output_scale")


def _multipliers(config: Data, key: str, names: tuple[str, ...]) -> Data:
    """The config's list `key`, under our names for its entries, without those that are 1."""
    values = [1] * len(names) if config.get(key) is None else config[key]
    if not isinstance(values, list | tuple) or len(values) != len(names):
        raise ValueError(f"{key} must be a list of {len(names)} numbers, not {values!r:.60}")
    return {name: positive({key: value}, key) for name, value in zip(names, values, strict=True) if value != 1}


def _read_ssm(config: Data, data: Data) -> None:
    ssm, heads = data["blocks"]["ssm"], whole(config, "mamba_n_heads")
    if config["mamba_d_ssm"] is None:
        channels = whole(config, "mamba_expand") * whole(config, "hidden_size")
    else:
        channels = whole(config, "mamba_d_ssm")
    if channels % heads or config["mamba_d_head"] not in ("auto", channels // heads):
        raise ValueError(f"mamba_n_heads * mamba_d_head must equal mamba_d_ssm, which is {channels}")
    if flag(config, "projectors_bias") != config["mamba_proj_bias"]:
        raise ValueError("projectors_bias differs from mamba_proj_bias, which Blockloom does not implement")
    ssm["head_dim"] = channels // heads
    if not flag(config, "mamba_rms_norm"):
        ssm["output_norm"] = "none"
    elif flag(config, "mamba_norm_before_gate"):
        ssm["output_norm"] = "before_gate"
    ssm["projection_scales"] = _multipliers(config, "ssm_multipliers", tuple(ProjectionScales.model_fields)) or None
    read_step_limit(config, data)


def _read_rest(config: Data, data: Data) -> None:
    _read_ssm(config, data)
    attention = data["blocks"]["attn"]
    attention["rope"] = read_rope(config)
    if (multiplier := positive(config, "key_multiplier")) != 1:
        even_share = whole(config, "hidden_size") / whole(config, "num_attention_heads")
        size = even_share if config["head_dim"] is None else whole(config, "head_dim")
        attention["scale"] = multiplier * size**-0.5
    data["blocks"]["dense"] |= _multipliers(config, "mlp_multipliers", _MLP_SCALES)
    data["head"]["logit_divisor"] = 1 / positive(config, "lm_head_multiplier")


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_attention(spec, config)
    write_step_limit(spec, config)
    config["lm_head_multiplier"] = 1 / spec.head.logit_divisor
    config["projectors_bias"] = config["mamba_proj_bias"]
    if (attention := first(spec, "attention")) and attention.scale:
        config["key_multiplier"] = attention.scale * attention.head_size(spec.hidden_size) ** 0.5
    if dense := first(spec, "mlp"):
        config["mlp_multipliers"] = [getattr(dense, name) for name in _MLP_SCALES]
    if ssm := first(spec, "mamba2"):
        config |= {"mamba_d_ssm": ssm.channels(spec.hidden_size), "mamba_d_head": ssm.head_size(spec.hidden_size)}
        config["mamba_rms_norm"] = ssm.output_norm != "none"
        config["mamba_norm_before_gate"] = ssm.output_norm == "before_gate"
        config["ssm_multipliers"] = list(dict(ssm.projection_scales or ProjectionScales()).values())


FALCON_H1 = Family(
    model_type="falcon_h1",
    title="Falcon-H1",
    language_model="FalconH1ForCausalLM",
    classifier=None,
    template={
        "name": "falcon-h1",
        "blocks": {"ssm": {"kind": "mamba2"}, "attn": {"kind": "attention"}, "dense": {"kind": "mlp"}},
        "schedule": {"mixer": [{"use": ["ssm", "attn"]}], "ffn": [{"use": "dense"}]},
    },
    settings=(
        *DECODER_SETTINGS,
        *PREFIXED_MAMBA2_SETTINGS,
        activation("dense ssm"),
        ATTENTION_BIAS,
        DENSE_SIZE,
        MLP_BIAS,
        Setting("embedding_multiplier", 1.0, "embedding_scale"),
        Setting("attention_in_multiplier", 1.0, "blocks.attn.input_scale"),
        Setting("attention_out_multiplier", 1.0, "blocks.attn.output_scale"),
        Setting("ssm_in_multiplier", 1.0, "blocks.ssm.input_scale"),
        Setting("ssm_out_multiplier", 1.0, "blocks.ssm.output_scale"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    defaults=PREFIXED_MAMBA2_DEFAULTS
    | {"vocab_size": 128000, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192}
    | {"mamba_d_ssm": 1024, "mamba_rms_norm": False, "mamba_norm_before_gate": True, "projectors_bias": False}
    | {"key_multiplier": 1.0, "lm_head_multiplier": 1.0, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    tensors={**JAMBA_TENSORS, **mamba2_tensors(f"{LAYER}.mamba")},
)
