"""Llama and the many models that share its config: rotary attention and a gated MLP in every layer."""

from typing import Any

from ..errors import SpecError
from ..kinds import AttentionSpec, RopeSpec
from ..model import ModelSpec
from .common import DECODER_SETTINGS, DECODER_TENSORS, LAYER, activation
from .family import Data, Family, Setting
from .tensors import gate_and_up

_CONTEXT = 8192  # a spec sets no limit on rotary positions, but other tools want one
_SCALING_FIELDS = {
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        "original_max_position_embeddings": "original_length",
    },
}


def read_rope(config: Data) -> Data:
    """The spec's `rope`, from either spelling of the config's, with transformers' order of precedence."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"{key} must be one flat mapping, not {given!r:.80}")
    if given.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError("partial_rotary_factor is not 1, which Blockloom does not implement")
    rope: Data = {"theta": given.get("rope_theta", config.get("rope_theta", 10000.0))}
    kind = str(given.get("rope_type", given.get("type", "default")))
    if kind == "default":
        return rope
    if kind not in _SCALING_FIELDS:
        raise ValueError(f"{key}: rope_type {kind!r} is not implemented; use default, {' or '.join(_SCALING_FIELDS)}")
    length = "original_max_position_embeddings"
    given = given | {length: config.get(length, given.get(length, config["max_position_embeddings"]))}
    if missing := [theirs for theirs in _SCALING_FIELDS[kind] if theirs not in given]:
        raise ValueError(f"{key}: rope_type {kind!r} needs {', '.join(missing)}")
    return rope | {"scaling": {"type": kind} | {ours: given[theirs] for theirs, ours in _SCALING_FIELDS[kind].items()}}


def write_rope(rope: RopeSpec) -> Data:
    """The older spelling, which every version of transformers reads."""
    fields: dict[str, Any] | None = None
    context = _CONTEXT
    if scaling := rope.scaling:
        names = _SCALING_FIELDS[scaling.type]
        fields = {"rope_type": scaling.type} | {theirs: getattr(scaling, ours) for theirs, ours in names.items()}
        context = max(context, round(scaling.original_length * scaling.factor))
    return {"rope_theta": rope.theta, "rope_scaling": fields, "max_position_embeddings": context}


def _read_rest(config: Data, data: Data) -> None:
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise ValueError("layer_types holds more than full_attention, which Blockloom does not implement")
    data["blocks"]["attn"]["rope"] = read_rope(config)


def _write_rest(spec: ModelSpec, config: Data) -> None:
    attention = next((p.block for p in spec.placements if isinstance(p.block, AttentionSpec)), None)
    if attention is None:
        config["num_attention_heads"] = 1
    elif spec.hidden_size % attention.num_heads:
        raise SpecError(f"num_heads ({attention.num_heads}) must divide hidden_size, even with a head_dim")
    config |= write_rope((attention and attention.rope) or RopeSpec())


LLAMA = Family(
    model_type="llama",
    title="Llama",
    language_model="LlamaForCausalLM",
    classifier="LlamaForSequenceClassification",
    template={
        "name": "llama",
        "blocks": {"attn": {"kind": "attention"}, "dense": {"kind": "mlp"}},
        "schedule": {"mixer": [{"use": "attn"}], "ffn": [{"use": "dense"}]},
    },
    settings=(
        *DECODER_SETTINGS,
        activation("blocks.dense.activation"),
        Setting("vocab_size", 32000, "vocab_size"),
        Setting("num_key_value_heads", None, "blocks.attn.num_kv_heads"),
        Setting("attention_bias", False, "blocks.attn.bias"),
        Setting("intermediate_size", 11008, "blocks.dense.intermediate_size"),
        Setting("mlp_bias", False, "blocks.dense.bias"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    defaults={"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 2048},
    tensors={
        **DECODER_TENSORS,
        "head.norm": "model.norm",
        "ffn.norm": f"{LAYER}.post_attention_layernorm",
        "mlp.up": gate_and_up(f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.up_proj"),
        "mlp.down": f"{LAYER}.mlp.down_proj",
    },
    derived_tensors=["*.rotary_emb.inv_freq"],
)
