"""GraniteMoeHybrid: Mamba-2 or attention, then a shared MLP with or without experts beside it, and four multipliers."""

from ..model import ModelSpec
from .attention import ATTENTION_BIAS, FULL, write_attention
from .common import (
    BALANCE_LOSS,
    DECODER_SETTINGS,
    LAYER,
    LLAMA_TENSORS,
    TOP_K,
    activation,
    mlp_tensors,
    required,
    stacked_experts,
)
from .family import Data, Family, Setting
from .fields import layer_range, whole
from .layers import first, kinds, layer_types, place
from .recurrent import PREFIXED_MAMBA2_DEFAULTS, PREFIXED_MAMBA2_SETTINGS, mamba2_tensors, read_mamba2, write_mamba2
from .rope import read_rope

_SHARED, _EXPERTS = f"{LAYER}.shared_mlp", f"{LAYER}.block_sparse_moe"
_FUSED = (None, "input_linear", "output_linear")  # the gate has no tensor of its own


def _read_rest(config: Data, data: Data) -> None:
    read_mamba2(config, data)
    positions = config.get("position_embedding_type")
    if positions not in ("rope", "nope", None):
        raise ValueError(f"position_embedding_type is {positions!r:.60}, but must be rope or nope")
    if positions == "rope":
        data["blocks"]["attn"]["rope"] = read_rope(config)
    depth = len(layer_range(config))
    mixers = layer_types(config, {"linear_attention": "ssm", FULL: "attn"}) or ["ssm"] * depth
    place(data, mixer=mixers, ffn=["experts" if whole(config, "num_local_experts", least=0) else "dense"] * depth)


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_mamba2(spec, config)
    write_attention(spec, config)
    attention = first(spec, "attention")
    config["position_embedding_type"] = "rope" if attention and attention.rope else "nope"
    if attention:
        config["attention_multiplier"] = attention.scale or attention.head_size(spec.hidden_size) ** -0.5
    # The older names, which every version of transformers reads.
    config["layer_types"] = ["attention" if kind == "attention" else "mamba" for kind in kinds(spec, "mixer")]
    if not first(spec, "moe"):
        config |= {"num_local_experts": 0, "num_experts_per_tok": 0}
        config["intermediate_size"] = config["shared_intermediate_size"]


GRANITE_MOE_HYBRID = Family(
    model_type="granitemoehybrid",
    title="GraniteMoeHybrid",
    language_model="GraniteMoeHybridForCausalLM",
    classifier=None,
    template={
        "name": "granitemoehybrid",
        "blocks": {
            "ssm": {"kind": "mamba2"},
            "attn": {"kind": "attention"},
            "dense": {"kind": "mlp"},
            "experts": {"kind": "moe", "renormalize": True},
        },
        "schedule": {},
    },
    settings=(
        *DECODER_SETTINGS,
        *PREFIXED_MAMBA2_SETTINGS,
        activation("dense experts ssm"),
        ATTENTION_BIAS,
        Setting("intermediate_size", 11008, "blocks.experts.intermediate_size"),
        required("shared_intermediate_size", 1024, "blocks.experts.shared_size blocks.dense.intermediate_size"),
        Setting("num_local_experts", 8, "blocks.experts.num_experts"),
        TOP_K,
        BALANCE_LOSS,
        Setting("embedding_multiplier", 1.0, "embedding_scale"),
        Setting("attention_multiplier", 1.0, "blocks.attn.scale"),
        Setting("residual_multiplier", 1.0, "residual_scale"),
        Setting("logits_scaling", 1.0, "head.logit_divisor"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    aliases={"layers_block_type": "layer_types"},
    defaults=PREFIXED_MAMBA2_DEFAULTS
    | {"num_key_value_heads": None, "max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2},
    tensors={
        **LLAMA_TENSORS,
        **mamba2_tensors(f"{LAYER}.mamba"),
        **mlp_tensors("mlp", _SHARED, *_FUSED),
        **mlp_tensors("moe.shared", _SHARED, *_FUSED),
        **mlp_tensors("moe", _EXPERTS, *_FUSED),
        "moe.router": f"{_EXPERTS}.router.layer",
    },
    other_spellings=[{"moe.router": f"{_EXPERTS}.router", **stacked_experts(f"{_EXPERTS}.experts")}],
)
