"""Mistral, which is Llama with a window, and Mixtral, which has experts in place of its MLPs."""

from .attention import read_attention, write_attention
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
