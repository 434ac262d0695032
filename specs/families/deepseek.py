"""DeepSeek-V3: latent attention, a few dense layers, and then sigmoid-routed experts with shared ones.

Kimi-Linear has the same attention and experts, so their settings and tensor names are here for both.
"""

import math

from blockloom.common.errors import SpecError

from ..kinds import MLASpec
from ..model import ModelSpec
from .attention import ATTENTION_BIAS, ATTENTION_DROPOUT
from .common import (
    DENSE_SIZE,
    DEPTH,
    LAYER,
    LLAMA_TENSORS,
    ROTARY_TABLES,
    TOKEN_SETTINGS,
    TOP_K,
    WIDTH,
    activation,
    mlp_tensors,
    required,
    stacked_experts,
)
from .family import Data, Family, Setting
from .fields import flag, positive, whole
from .layers import dense_then_experts, first, leading_dense_layers, place
from .rope import read_rope, rope_settings, write_rope, yarn_magnitude
from .tensors import TensorTable, either

_ATTENTION, _MLP = f"{LAYER}.self_attn", f"{LAYER}.mlp"

BLOCKS = {
    "attn": {"kind": "mla", "latent_norm_eps": 1e-6},  # whatever rms_norm_eps is
    "dense": {"kind": "mlp"},
    "experts": {"kind": "moe", "scoring": "sigmoid", "selection_bias": True},
}
SETTINGS = (
    WIDTH,
    DEPTH,
    *TOKEN_SETTINGS,
    Setting("rms_norm_eps", 1e-6, "norm.eps"),
    Setting("num_attention_heads", 128, "blocks.attn.num_heads"),
    Setting("kv_lora_rank", 512, "blocks.attn.kv_rank"),
    Setting("q_lora_rank", None, "blocks.attn.q_rank"),
    Setting("qk_nope_head_dim", 128, "blocks.attn.head_dim"),
    Setting("qk_rope_head_dim", 64, "blocks.attn.rope_dim"),
    Setting("v_head_dim", 128, "blocks.attn.value_dim"),
    ATTENTION_BIAS,
    ATTENTION_DROPOUT,
    DENSE_SIZE,
    Setting("moe_intermediate_size", 2048, "blocks.experts.intermediate_size"),
    required("topk_group", 1, "blocks.experts.top_groups"),
    Setting("routed_scaling_factor", 2.5, "blocks.experts.routed_scale"),
)
MLA_TENSORS: TensorTable = {
    **LLAMA_TENSORS,
    "mla.q_down": f"{_ATTENTION}.q_a_proj",
    "mla.q_norm": f"{_ATTENTION}.q_a_layernorm",
    "mla.q_proj": either(lambda block, spec: block.q_rank is None, f"{_ATTENTION}.q_proj", f"{_ATTENTION}.q_b_proj"),
    "mla.kv_down": f"{_ATTENTION}.kv_a_proj_with_mqa",
    "mla.kv_norm": f"{_ATTENTION}.kv_a_layernorm",
    "mla.kv_up": f"{_ATTENTION}.kv_b_proj.weight",
    "mla.out": f"{_ATTENTION}.o_proj",
}


def router_and_shared_tensors(module: str) -> TensorTable:
    return {
        "moe.router": f"{module}.gate",
        "moe.selection_bias": f"{module}.gate.e_score_correction_bias",
        **mlp_tensors("moe.shared", f"{module}.shared_experts"),
    }


def read_shared_experts(config: Data, data: Data, key: str) -> None:
    """`key` holds their number. Together they are one wider expert."""
    data["blocks"]["experts"]["shared_size"] = whole(config, key) * whole(config, "moe_intermediate_size")


def write_heads_and_experts(spec: ModelSpec, config: Data, shared_key: str, groups_key: str) -> None:
    config["num_key_value_heads"] = config["num_attention_heads"]  # transformers fails with any other number
    config["first_k_dense_replace"] = leading_dense_layers(spec)
    config["num_nextn_predict_layers"] = 0
    if experts := first(spec, "moe"):
        config[shared_key] = max(1, (experts.shared_size or 0) // experts.intermediate_size)
        if experts.num_experts < 2 * config[groups_key]:
            raise SpecError("blocks of kind moe need two experts in each group, since a group ranks by its best two")


def _read_rest(config: Data, data: Data) -> None:
    attention, given = data["blocks"]["attn"], rope_settings(config)
    attention["rope"] = read_rope(config) | {"interleaved": flag(config, "rope_interleave")}
    if (scaling := attention["rope"].get("scaling")) and given.get("mscale_all_dim"):
        size = whole(config, "qk_nope_head_dim") + whole(config, "qk_rope_head_dim")
        magnitude = yarn_magnitude(positive(scaling, "factor"), positive(given, "mscale_all_dim"))
        attention["scale"] = size**-0.5 * magnitude**2
    read_shared_experts(config, data, "n_shared_experts")
    place(data, ffn=dense_then_experts(config, "first_k_dense_replace"))


def _write_scale(attention: MLASpec, fields: Data) -> None:
    """The config can change the scores' scale only through YaRN's `mscale_all_dim`. `fields` is its `rope_scaling`."""
    scaling = attention.rope and attention.rope.scaling
    if not attention.scale or not scaling or scaling.type != "yarn" or scaling.factor <= 1:
        return
    whole_key = math.sqrt(attention.scale * attention.key_size**0.5)  # what multiplies all of each query and key
    slope = yarn_magnitude(scaling.factor) - 1
    mscale, all_dim = (round((each - 1) / slope, 12) for each in (scaling.magnitude * whole_key, whole_key))
    if all_dim > 0 and mscale > 0:
        fields |= {"mscale": mscale, "mscale_all_dim": all_dim}
        fields.pop("attention_factor", None)  # it follows from those two


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_heads_and_experts(spec, config, "n_shared_experts", "n_group")
    if attention := first(spec, "mla"):
        config |= write_rope(attention.rope)
        config["rope_interleave"] = bool(attention.rope and attention.rope.interleaved)
        _write_scale(attention, config["rope_scaling"])


DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    title="DeepSeek-V3",
    language_model="DeepseekV3ForCausalLM",
    classifier="DeepseekV3ForSequenceClassification",
    template={"name": "deepseek-v3", "blocks": BLOCKS, "schedule": {"mixer": [{"use": "attn"}]}},
    settings=(
        *SETTINGS,
        activation("dense experts"),
        Setting("n_routed_experts", 256, "blocks.experts.num_experts"),
        TOP_K,
        Setting("n_group", 8, "blocks.experts.expert_groups"),
        Setting("norm_topk_prob", True, "blocks.experts.renormalize"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    aliases={"num_local_experts": "n_routed_experts"},
    defaults={"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
    | {"q_lora_rank": 1536, "rope_interleave": True, "max_position_embeddings": 4096}
    | {"num_experts_per_tok": 8, "topk_group": 4, "n_shared_experts": 1, "first_k_dense_replace": 3}
    | {"bos_token_id": 0, "eos_token_id": 1},
    fixed={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    tensors={**MLA_TENSORS, **router_and_shared_tensors(_MLP), **mlp_tensors("moe", _MLP + ".experts.{expert}")},
    other_spellings=[stacked_experts(f"{_MLP}.experts")],
    unused_tensors=[*ROTARY_TABLES, "model.layers.{num_layers}.*"],  # one more layer, for drafting tokens
)
