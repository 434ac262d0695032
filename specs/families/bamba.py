"""Bamba: Mamba-2 with a few layers of partly rotary attention, and an MLP in every layer."""

from ..model import ModelSpec
from .attention import ATTENTION_BIAS, write_attention
from .common import DECODER_SETTINGS, DENSE_SIZE, JAMBA_TENSORS, LAYER, MLP_BIAS, activation
from .family import Data, Family
from .fields import indices, layer_range
from .layers import first, kinds, place
from .recurrent import PREFIXED_MAMBA2_DEFAULTS, PREFIXED_MAMBA2_SETTINGS, mamba2_tensors, read_mamba2, write_mamba2
from .rope import read_rope

_FRACTION = 0.5  # transformers passes over a partial_rotary_factor that stands outside rope_parameters


def _read_rest(config: Data, data: Data) -> None:
    if config.get("z_loss_coefficient"):
        raise ValueError("z_loss_coefficient adds a loss on the logits, which Blockloom does not implement")
    read_mamba2(config, data)
    data["blocks"]["attn"]["rope"] = read_rope(config | {"partial_rotary_factor": _FRACTION}, partial=True)
    attention = indices(config, "attn_layer_indices")
    place(data, mixer=["attn" if index in attention else "ssm" for index in layer_range(config)])


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_mamba2(spec, config)
    write_attention(spec, config)
    config["attn_layer_indices"] = [index for index, kind in enumerate(kinds(spec, "mixer")) if kind == "attention"]
    if (rope := getattr(first(spec, "attention"), "rope", None)) and rope.fraction != _FRACTION:
        scaling = config.pop("rope_scaling") or {"rope_type": "default"}
        config["rope_parameters"] = scaling | {"rope_theta": rope.theta, "partial_rotary_factor": rope.fraction}


BAMBA = Family(
    model_type="bamba",
    title="Bamba",
    language_model="BambaForCausalLM",
    classifier=None,
    template={
        "name": "bamba",
        "blocks": {"ssm": {"kind": "mamba2"}, "attn": {"kind": "attention"}, "dense": {"kind": "mlp"}},
        "schedule": {"ffn": [{"use": "dense"}]},
    },
    settings=(
        *DECODER_SETTINGS,
        *PREFIXED_MAMBA2_SETTINGS,
        activation("dense ssm"),
        ATTENTION_BIAS,
        DENSE_SIZE,
        MLP_BIAS,
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    defaults=PREFIXED_MAMBA2_DEFAULTS
    | {"vocab_size": 128000, "rms_norm_eps": 1e-5, "attn_layer_indices": None, "max_position_embeddings": 262144}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    tensors={**JAMBA_TENSORS, **mamba2_tensors(f"{LAYER}.mamba")},
)
