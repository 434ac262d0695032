"""The text models of Qwen3.5: Qwen3-Next's mixers under other tensor names, with an MLP or experts in every layer."""

from dataclasses import replace

from .attention import ATTENTION_BIAS
from .common import BALANCE_LOSS, DECODER_SETTINGS, DENSE_SIZE, LAYER, TOP_K, activation, required
from .family import Family, Setting
from .qwen3 import QWEN3_NEXT, read_delta_mixers, write_delta_mixers
from .recurrent import DELTA_SETTINGS, delta_rows
from .tensors import Part

_IN_PROJ = f"{LAYER}.linear_attn.in_proj"
_BLOCKS = QWEN3_NEXT.template["blocks"]
_MIXERS = {name: _BLOCKS[name] for name in ("delta", "attn")}
_SETTINGS = (*DECODER_SETTINGS, ATTENTION_BIAS, *DELTA_SETTINGS)
_DEFAULTS = {"vocab_size": 248320, "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768}
_ATTENTION_DEFAULTS = {"partial_rotary_factor": 0.25, "full_attention_interval": 4}

QWEN3_5 = Family(
    model_type="qwen3_5_text",
    multimodal_type="qwen3_5",
    title="Qwen3.5",
    language_model="Qwen3_5ForCausalLM",
    classifier="Qwen3_5TextForSequenceClassification",
    template={
        "name": "qwen3.5",
        "blocks": _MIXERS | {"dense": {"kind": "mlp"}},
        "schedule": {"ffn": [{"use": "dense"}]},
        "norm": {"zero_centered": True},
    },
    settings=(*_SETTINGS, activation("dense delta"), DENSE_SIZE),
    read_rest=read_delta_mixers,
    write_rest=write_delta_mixers,
    defaults=_DEFAULTS | _ATTENTION_DEFAULTS | {"intermediate_size": 12288, "num_key_value_heads": 4},
    fixed={"attn_output_gate": True},
    tensors={
        **QWEN3_NEXT.tensors,
        "gated_delta.in_proj": (
            Part(f"{_IN_PROJ}_qkv", rows=delta_rows("q", "k", "v")),
            Part(f"{_IN_PROJ}_z", rows=delta_rows("gate")),
            Part(f"{_IN_PROJ}_b", rows=delta_rows("beta")),
            Part(f"{_IN_PROJ}_a", rows=delta_rows("step")),
        ),
    },
    unused_tensors=["mtp.*", "model.visual.*"],  # a second head, for drafting tokens, and the vision encoder
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    multimodal_type="qwen3_5_moe",
    title="Qwen3.5-MoE",
    name_prefix="qwen3.5",  # every spec that fits also fits Qwen3-Next
    language_model="Qwen3_5MoeForCausalLM",
    classifier=None,
    template={
        "name": "qwen3.5-moe",
        "blocks": _MIXERS | {"experts": _BLOCKS["experts"] | {"renormalize": True}},
        "schedule": {"ffn": [{"use": "experts"}]},
        "norm": {"zero_centered": True},
    },
    settings=(
        *_SETTINGS,
        activation("experts delta"),
        Setting("moe_intermediate_size", 512, "blocks.experts.intermediate_size"),
        required("shared_expert_intermediate_size", 512, "blocks.experts.shared_size"),
        Setting("num_experts", 256, "blocks.experts.num_experts"),
        TOP_K,
        BALANCE_LOSS,
    ),
    defaults=_DEFAULTS
    | _ATTENTION_DEFAULTS
    | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts_per_tok": 8},
    other_spellings=QWEN3_NEXT.other_spellings,
)
