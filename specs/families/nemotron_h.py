"""Nemotron-H: each layer is a single block, of Mamba-2, attention without positions, a plain MLP, or experts."""

from ..model import ModelSpec
from .attention import ATTENTION_DROPOUT, FULL, HEAD_SETTINGS
from .common import (
    DENSE_SIZE,
    NORM_EPSILON,
    TOKEN_SETTINGS,
    TOP_K,
    WIDTH,
    activation,
    attention_tensors,
    mlp_tensors,
    required,
    stacked_experts,
)
from .family import Data, Family, Setting
from .layers import block_names, first, place
from .recurrent import PLAIN_SSM_SETTINGS, mamba2_tensors, read_step_limit, write_step_limit
from .tensors import TensorTable

_BY_TYPE = {"linear_attention": "ssm", FULL: "attn", "mlp": "dense", "moe": "experts"}
_BY_LETTER = {"M": "ssm", "*": "attn", "-": "dense", "E": "experts"}
_LETTERS = {"mamba2": "M", "attention": "*", "mlp": "-", "moe": "E"}


def _read_layers(config: Data) -> list[str]:
    pattern, types = config.get("hybrid_override_pattern"), config.get("layers_block_type")
    if types is not None:
        return block_names("layers_block_type", types, _BY_TYPE)
    if pattern is None:
        return ["ssm", "experts", "attn", "dense"]
    if not isinstance(pattern, str):
        raise ValueError(f"hybrid_override_pattern must be a string, not {pattern!r:.60}")
    return block_names("hybrid_override_pattern", list(pattern), _BY_LETTER)


def _read_rest(config: Data, data: Data) -> None:
    read_step_limit(config, data)
    if config["head_dim"] is None:
        data["blocks"]["attn"]["head_dim"] = config["attention_head_dim"]
    names = _read_layers(config)
    data["num_layers"] = len(names)  # whatever num_hidden_layers says, as in transformers
    mixers = [name if name in ("ssm", "attn") else None for name in names]
    place(data, mixer=mixers, ffn=[None if mixer else name for mixer, name in zip(mixers, names, strict=True)])


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_step_limit(spec, config)
    blocks = (layer.mixer or layer.ffn for layer in spec.layers)
    config["hybrid_override_pattern"] = "".join(_LETTERS.get(getattr(block, "kind", ""), "-") for block in blocks)
    config["num_hidden_layers"] = spec.num_layers
    config["head_dim"] = config["head_dim"] or 128
    config["max_position_embeddings"] = 8192
    if first(spec, "moe") and config["n_routed_experts"] < 2 * config["n_group"]:  # groups rank by their best two
        config |= {"n_routed_experts": max(2, config["n_routed_experts"]), "n_group": 1, "topk_group": 1}


def _tensors(prefix: str) -> TensorTable:
    layer = prefix + ".layers.{layer}"
    block = f"{layer}.mixer"
    return {
        "embedding": f"{prefix}.embeddings",
        "mixer.norm": f"{layer}.norm",
        "ffn.norm": f"{layer}.norm",
        **mamba2_tensors(block),
        **attention_tensors(block),
        **mlp_tensors("mlp", block, gate=None),
        **mlp_tensors("moe", block + ".experts.{expert}", gate=None),
        **mlp_tensors("moe.shared", f"{block}.shared_experts", gate=None),
        "moe.router": f"{block}.gate",
        "moe.selection_bias": f"{block}.gate.e_score_correction_bias",
        "moe.to_latent": f"{block}.fc1_latent_proj",
        "moe.from_latent": f"{block}.fc2_latent_proj",
        "head.norm": f"{prefix}.norm_f",
        "head.out": "lm_head",
    }


NEMOTRON_H = Family(
    model_type="nemotron_h",
    title="Nemotron-H",
    language_model="NemotronHForCausalLM",
    classifier=None,
    can_tie_head=False,
    template={
        "name": "nemotron-h",
        "blocks": {
            "ssm": {"kind": "mamba2"},
            "attn": {"kind": "attention"},
            "dense": {"kind": "mlp", "gated": False},
            "experts": {"kind": "moe", "gated": False, "scoring": "sigmoid", "selection_bias": True},
        },
        "schedule": {},
    },
    settings=(
        WIDTH,
        *TOKEN_SETTINGS,
        NORM_EPSILON,
        *HEAD_SETTINGS,
        ATTENTION_DROPOUT,
        *PLAIN_SSM_SETTINGS,
        activation("ssm", "mamba_hidden_act"),
        Setting("mamba_num_heads", 128, "blocks.ssm.num_heads"),
        Setting("mamba_head_dim", 64, "blocks.ssm.head_dim"),
        Setting("ssm_state_size", 128, "blocks.ssm.state_size"),
        Setting("n_groups", 8, "blocks.ssm.num_groups"),
        activation("dense experts", "mlp_hidden_act", "relu2"),
        DENSE_SIZE,
        Setting("mlp_bias", False, "blocks.dense.bias blocks.experts.shared_bias"),
        Setting("moe_intermediate_size", 7688, "blocks.experts.intermediate_size"),
        required("moe_shared_expert_intermediate_size", 7688, "blocks.experts.shared_size"),
        Setting("moe_latent_size", None, "blocks.experts.latent_size"),
        Setting("n_routed_experts", 8, "blocks.experts.num_experts"),
        TOP_K,
        Setting("n_group", 1, "blocks.experts.expert_groups"),
        required("topk_group", 1, "blocks.experts.top_groups"),
        Setting("norm_topk_prob", True, "blocks.experts.renormalize"),
        Setting("routed_scaling_factor", 1.0, "blocks.experts.routed_scale"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    aliases={"layer_types": "layers_block_type", "num_local_experts": "n_routed_experts", "mamba_n_groups": "n_groups"}
    | {"mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias", "mamba_dt_limit": "time_step_limit"},
    defaults={"vocab_size": 131072, "intermediate_size": 21504, "attention_head_dim": 128}
    | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    tensors=_tensors("backbone"),
    other_spellings=[
        {"embedding": "backbone.embedding"},
        _tensors("model"),
        {**_tensors("model"), **stacked_experts("model.layers.{layer}.mixer.experts", up="up_proj")},
    ],
    unused_tensors=["mtp.*"],  # a second head, for drafting tokens
)
