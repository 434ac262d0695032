"""Mistral is Llama with a window. Ministral has it in only some layers, and Mixtral has experts in place of MLPs."""

from collections.abc import Mapping
from dataclasses import replace

from .attention import FULL, read_attention, read_windows, write_attention, write_windows
from .common import (
    BALANCE_LOSS,
    DECODER_SETTINGS,
    DENSE_SIZE,
    LAYER,
    LLAMA_TENSORS,
    ROTARY_TABLES,
    TOP_K,
    activation,
    mlp_tensors,
    stacked_experts,
)
from .family import Data, Family, Setting

_WINDOW = Setting("sliding_window", 4096, "blocks.attn.window")
_DEFAULTS = {"max_position_embeddings": 131072, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = f"{LAYER}.block_sparse_moe"


def _read_rest(config: Data, data: Data) -> None:
    read_attention(config, data, config["sliding_window"])


def has_mixed_windows(config: Mapping[str, object]) -> bool:
    """Whether `layer_types` leaves some layers without the window. transformers reads such a Mistral as Ministral."""
    types = config.get("layer_types")
    return isinstance(types, list) and FULL in types and config.get("sliding_window", _WINDOW.default) is not None


MISTRAL = Family(
    model_type="mistral",
    title="Mistral",
    language_model="MistralForCausalLM",
    classifier="MistralForSequenceClassification",
    template={
        "name": "mistral",
        "blocks": {"attn": {"kind": "attention"}, "dense": {"kind": "mlp"}},
        "schedule": {"mixer": [{"use": "attn"}], "ffn": [{"use": "dense"}]},
    },
    settings=(*DECODER_SETTINGS, _WINDOW, activation("dense"), DENSE_SIZE),
    read_rest=_read_rest,
    write_rest=write_attention,
    defaults=_DEFAULTS,
    tensors=LLAMA_TENSORS,
    unused_tensors=ROTARY_TABLES,
)

MINISTRAL = replace(
    MISTRAL,
    model_type="ministral",
    title="Ministral",
    language_model="MinistralForCausalLM",
    classifier="MinistralForSequenceClassification",
    template=MISTRAL.template | {"name": "ministral"},
    settings=(*DECODER_SETTINGS, activation("dense"), DENSE_SIZE),
    read_rest=lambda config, data: read_windows(config, data, config["sliding_window"], lambda index: True),
    write_rest=write_windows,
    defaults=_DEFAULTS | {"sliding_window": _WINDOW.default},
)

MIXTRAL = Family(
    model_type="mixtral",
    title="Mixtral",
    language_model="MixtralForCausalLM",
    classifier="MixtralForSequenceClassification",
    template={
        "name": "mixtral",
        "blocks": {"attn": {"kind": "attention"}, "experts": {"kind": "moe", "renormalize": True}},
        "schedule": {"mixer": [{"use": "attn"}], "ffn": [{"use": "experts"}]},
    },
    settings=(
        *DECODER_SETTINGS,
        _WINDOW,
        activation("experts"),
        Setting("intermediate_size", 14336, "blocks.experts.intermediate_size"),
        Setting("num_local_experts", 8, "blocks.experts.num_experts"),
        TOP_K,
        BALANCE_LOSS,
        Setting("router_jitter_noise", 0.0, "blocks.experts.router_jitter"),
    ),
    read_rest=_read_rest,
    write_rest=write_attention,
    aliases={"num_experts": "num_local_experts"},
    defaults=_DEFAULTS | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    tensors={
        **LLAMA_TENSORS,
        "moe.router": f"{_EXPERTS}.gate",
        **mlp_tensors("moe", _EXPERTS + ".experts.{expert}", gate="w1", up="w3", down="w2"),
    },
    other_spellings=[{"moe.router": f"{LAYER}.mlp.gate", **stacked_experts(f"{LAYER}.mlp.experts")}],
    unused_tensors=ROTARY_TABLES,
)
