"""LFM2: gated short convolutions with some attention layers, and an MLP in every layer. LFM2-MoE has experts."""

from ..model import ModelSpec
from .attention import FULL, HEAD_SETTINGS, write_attention
from .common import (
    DENSE_SIZE,
    DEPTH,
    LAYER,
    LLAMA_TENSORS,
    TOKEN_SETTINGS,
    TOP_K,
    WIDTH,
    attention_tensors,
    mlp_tensors,
    stacked_experts,
)
from .family import Data, Family, Setting
from .fields import flag, indices, layer_range, positive, whole
from .layers import dense_then_experts, kinds, layer_types, leading_dense_layers, place
from .recurrent import convolved_tensors
from .rope import read_rope

_FFN = f"{LAYER}.feed_forward"
_DEFAULTS = {"vocab_size": 65536, "tie_word_embeddings": True, "rope_theta": 1e6, "max_position_embeddings": 128000}
_DEFAULTS |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _mlp_size(config: Data) -> int:
    """The config may give the size of an ungated MLP, which a gated one of equal cost has two thirds of."""
    size = whole(config, "intermediate_size")
    if not flag(config, "block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if config["block_ffn_dim_multiplier"] is None:
        return size
    size = int(positive(config, "block_ffn_dim_multiplier") * size)
    return size + -size % whole(config, "block_multiple_of")


def _read_mixers(config: Data, data: Data) -> None:
    data["blocks"]["attn"]["rope"] = read_rope(config)
    mixers = layer_types(config, {"conv": "conv", FULL: "attn"})
    if mixers is None:
        attention = layer_range(config) if config.get("full_attn_idxs") is None else indices(config, "full_attn_idxs")
        mixers = ["attn" if index in attention else "conv" for index in layer_range(config)]
    place(data, mixer=mixers)


def _write_mixers(spec: ModelSpec, config: Data) -> None:
    write_attention(spec, config)
    config["conv_dim"] = config["block_dim"] = spec.hidden_size  # vLLM and llama.cpp read these
    config["layer_types"] = [FULL if kind == "attention" else "conv" for kind in kinds(spec, "mixer")]


def _read_dense(config: Data, data: Data) -> None:
    _read_mixers(config, data)
    data["blocks"]["dense"]["intermediate_size"] = _mlp_size(config)


def _write_dense(spec: ModelSpec, config: Data) -> None:
    _write_mixers(spec, config)
    config["block_auto_adjust_ff_dim"] = False


def _read_moe(config: Data, data: Data) -> None:
    _read_mixers(config, data)
    place(data, ffn=dense_then_experts(config, "num_dense_layers"))


def _write_moe(spec: ModelSpec, config: Data) -> None:
    _write_mixers(spec, config)
    config["num_dense_layers"] = leading_dense_layers(spec)


LFM2 = Family(
    model_type="lfm2",
    title="LFM2",
    language_model="Lfm2ForCausalLM",
    classifier=None,
    template={
        "name": "lfm2",
        "blocks": {
            "conv": {"kind": "short_conv"},
            "attn": {"kind": "attention", "qk_norm": True},
            "dense": {"kind": "mlp"},
        },
        "schedule": {"ffn": [{"use": "dense"}]},
    },
    settings=(
        WIDTH,
        DEPTH,
        *TOKEN_SETTINGS,
        *HEAD_SETTINGS,
        DENSE_SIZE,
        Setting("norm_eps", 1e-5, "norm.eps"),
        Setting("conv_L_cache", 3, "blocks.conv.conv_size"),
        Setting("conv_bias", False, "blocks.conv.bias"),
    ),
    read_rest=_read_dense,
    write_rest=_write_dense,
    aliases={"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"},
    defaults=_DEFAULTS
    | {"hidden_size": 2560, "intermediate_size": 12288}
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    tensors={
        **LLAMA_TENSORS,
        "mixer.norm": f"{LAYER}.operator_norm",
        **convolved_tensors("short_conv", f"{LAYER}.conv", convolution="conv"),
        **attention_tensors(f"{LAYER}.self_attn", out="out_proj"),
        "attention.q_norm": f"{LAYER}.self_attn.q_layernorm",
        "attention.k_norm": f"{LAYER}.self_attn.k_layernorm",
        "ffn.norm": f"{LAYER}.ffn_norm",
        **mlp_tensors("mlp", _FFN, gate="w1", up="w3", down="w2"),
        "head.norm": "model.embedding_norm",
    },
)

LFM2_MOE = Family(
    model_type="lfm2_moe",
    title="LFM2-MoE",
    language_model="Lfm2MoeForCausalLM",
    classifier=None,
    template={
        "name": "lfm2-moe",
        "blocks": LFM2.template["blocks"] | {"experts": {"kind": "moe", "scoring": "sigmoid"}},
        "schedule": {},
    },
    settings=(
        *LFM2.settings,
        Setting("moe_intermediate_size", 1792, "blocks.experts.intermediate_size"),
        Setting("num_experts", 32, "blocks.experts.num_experts"),
        TOP_K,
        Setting("use_expert_bias", True, "blocks.experts.selection_bias"),
        Setting("norm_topk_prob", True, "blocks.experts.renormalize"),
        Setting("routed_scaling_factor", 1.0, "blocks.experts.routed_scale"),
    ),
    read_rest=_read_moe,
    write_rest=_write_moe,
    aliases={"tie_embedding": "tie_word_embeddings"},
    defaults=_DEFAULTS
    | {"hidden_size": 2048, "intermediate_size": 7168, "num_dense_layers": 2, "num_experts_per_tok": 4},
    tensors={
        **LFM2.tensors,
        **mlp_tensors("moe", _FFN + ".experts.{expert}", gate="w1", up="w3", down="w2"),
        "moe.router": f"{_FFN}.gate",
        "moe.selection_bias": f"{_FFN}.expert_bias",
    },
    other_spellings=[stacked_experts(f"{_FFN}.experts")],
)
