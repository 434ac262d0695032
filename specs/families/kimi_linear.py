"""Kimi-Linear: Kimi Delta Attention, with DeepSeek-V3's experts and, in some layers, its attention without rotation."""

from ..model import ModelSpec
from .attention import FULL
from .common import LAYER, activation, mlp_tensors, stacked_experts
from .deepseek import (
    BLOCKS,
    MLA_TENSORS,
    SETTINGS,
    read_shared_experts,
    router_and_shared_tensors,
    write_heads_and_experts,
)
from .family import Data, Family, Setting
from .fields import indices, layer_range, whole
from .layers import dense_then_experts, kinds, layer_types, place
from .recurrent import convolved_tensors, qkv_convolutions
from .tensors import Part, TensorTable

_KDA, _MLP, _EXPERTS = f"{LAYER}.self_attn", f"{LAYER}.mlp", f"{LAYER}.block_sparse_moe"
_SECTION = "linear_attn_config"
# Each size of KDA: its name in that section, which wins, then its name outside it, then ours.
_SIZES = (
    ("num_heads", "linear_num_heads", "num_heads"),
    ("head_dim", "linear_head_dim", "head_dim"),
    ("short_conv_kernel_size", "linear_conv_kernel_dim", "conv_size"),
)


def _read_mixers(config: Data, section: Data) -> list[str]:
    if (mixers := layer_types(config, {"linear_attention": "kda", FULL: "attn"})) is not None:
        return mixers
    layers = layer_range(config)
    if not {"full_attn_layers", "kda_layers"} <= section.keys():
        return ["attn" if index and index % 4 == 0 else "kda" for index in layers]
    attention, kda = indices(section, "full_attn_layers"), indices(section, "kda_layers")
    if attention | kda != {index + 1 for index in layers}:
        raise ValueError(f"{_SECTION}: full_attn_layers and kda_layers must hold the layers from 1 to {len(layers)}")
    return ["kda" if index + 1 in kda else "attn" for index in layers]


def _read_rest(config: Data, data: Data) -> None:
    section = config.get(_SECTION) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{_SECTION} must be a mapping, not {section!r:.60}")
    data["blocks"]["kda"] |= {ours: whole(section, inner) for inner, _, ours in _SIZES if inner in section}
    read_shared_experts(config, data, "num_shared_experts")
    ffns = layer_types(config, {"dense": "dense", "sparse": "experts"}, key="mlp_layer_types")
    place(data, mixer=_read_mixers(config, section), ffn=ffns or dense_then_experts(config, "first_k_dense_replace"))


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_heads_and_experts(spec, config, "num_shared_experts", "num_expert_group")
    config["mlp_layer_types"] = ["sparse" if kind == "moe" else "dense" for kind in kinds(spec, "ffn")]
    mixers = list(enumerate(kinds(spec, "mixer"), start=1))
    config[_SECTION] = {inner: config[outer] for inner, outer, _ in _SIZES} | {
        "full_attn_layers": [number for number, kind in mixers if kind == "mla"],
        "kda_layers": [number for number, kind in mixers if kind != "mla"],
    }


def _kda_tensors(forget_gate: str) -> TensorTable:
    """`forget_gate` is the module that holds the tensors of the decay."""
    return {
        "kda.in_proj": (
            *(Part(f"{_KDA}.{name}_proj", lambda block: block.channels) for name in "qkv"),
            Part(f"{_KDA}.b_proj", lambda block: block.num_heads),
            Part(f"{forget_gate}.f_a_proj", lambda block: block.rank),
            Part(f"{_KDA}.g_a_proj", lambda block: block.rank),
        ),
        "kda.dt_proj": f"{forget_gate}.f_b_proj",
        "kda.dt_bias": f"{forget_gate}.dt_bias",
        "kda.A_log": Part(f"{forget_gate}.A_log", layout="head -> 1 1 head 1"),
        "kda.gate_proj": f"{_KDA}.g_b_proj",
        "kda.norm": f"{_KDA}.o_norm",
        "kda.out_proj": f"{_KDA}.o_proj",
    }


KIMI_LINEAR = Family(
    model_type="kimi_linear",
    title="Kimi-Linear",
    language_model="KimiLinearForCausalLM",
    classifier=None,
    can_tie_head=False,
    template={"name": "kimi-linear", "blocks": {"kda": {"kind": "kda"}} | BLOCKS, "schedule": {}},
    settings=(
        *SETTINGS,
        activation("dense experts kda"),
        Setting("linear_num_heads", 32, "blocks.kda.num_heads"),
        Setting("linear_head_dim", 128, "blocks.kda.head_dim"),
        Setting("linear_conv_kernel_dim", 4, "blocks.kda.conv_size"),
        Setting("num_experts", 256, "blocks.experts.num_experts"),
        Setting("num_experts_per_token", 8, "blocks.experts.top_k"),
        Setting("num_expert_group", 1, "blocks.experts.expert_groups"),
        Setting("moe_renormalize", True, "blocks.experts.renormalize"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    aliases={"num_local_experts": "num_experts", "num_experts_per_tok": "num_experts_per_token"}
    | {"n_group": "num_expert_group", "norm_topk_prob": "moe_renormalize", "n_shared_experts": "num_shared_experts"}
    | {"model_max_length": "max_position_embeddings"},
    defaults={"vocab_size": 163840, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 27}
    | {"num_attention_heads": 32, "rms_norm_eps": 1e-5, "max_position_embeddings": 1048576}
    | {"moe_intermediate_size": 1024, "routed_scaling_factor": 2.446, "num_shared_experts": 1}
    | {"first_k_dense_replace": 1, "pad_token_id": 163839, "bos_token_id": 163584, "eos_token_id": 163586},
    fixed={"mla_use_nope": True, "moe_router_activation_func": "sigmoid", "moe_layer_freq": 1},
    tensors={
        **MLA_TENSORS,
        **_kda_tensors(_KDA),
        "kda.conv_weight": qkv_convolutions(_KDA),
        **router_and_shared_tensors(_EXPERTS),
        **mlp_tensors("moe", _EXPERTS + ".experts.{expert}", gate="w1", up="w3", down="w2"),
    },
    other_spellings=[
        mlp_tensors("mlp", _EXPERTS),  # as transformers saves it
        {  # as transformers holds it in memory
            **convolved_tensors("kda", _KDA),
            **_kda_tensors(f"{_KDA}.forget_gate"),
            **router_and_shared_tensors(_MLP),
            **stacked_experts(f"{_MLP}.experts"),
        },
    ],
)
