"""Qwen3: Llama with norms on queries and keys. Qwen3-MoE has experts, and Qwen3-Next adds Gated DeltaNet to that."""

from ..model import ModelSpec
from .attention import ATTENTION_BIAS, FULL, read_attention, switched_window, write_attention, write_switched_windows
from .common import (
    BALANCE_LOSS,
    DECODER_SETTINGS,
    DENSE_SIZE,
    LAYER,
    LLAMA_TENSORS,
    QK_NORM_TENSORS,
    TOP_K,
    activation,
    mlp_tensors,
    required,
    stacked_experts,
)
from .family import Data, Family, Setting
from .fields import indices, layer_range, whole
from .layers import first, kinds, layer_types, place
from .qwen2 import WINDOW_DEFAULTS, read_late_windows, write_late_windows
from .recurrent import DELTA_SETTINGS, convolved_tensors
from .rope import read_rope
from .tensors import Part, TensorTable

_MLP, _DELTA = f"{LAYER}.mlp", f"{LAYER}.linear_attn"

_ATTENTION = {"kind": "attention", "qk_norm": True}
_SETTINGS = (*DECODER_SETTINGS, ATTENTION_BIAS, DENSE_SIZE)
_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 32768}
_TENSORS: TensorTable = {**LLAMA_TENSORS, **QK_NORM_TENSORS}

_MOE_SETTINGS = (
    *_SETTINGS,
    Setting("moe_intermediate_size", 768, "blocks.experts.intermediate_size"),
    Setting("num_experts", 128, "blocks.experts.num_experts"),
    Setting("norm_topk_prob", False, "blocks.experts.renormalize"),
    TOP_K,
    BALANCE_LOSS,
)
_MOE_DEFAULTS = _DEFAULTS | {"hidden_size": 2048, "decoder_sparse_step": 1, "mlp_only_layers": None}
_MOE_TENSORS: TensorTable = {**_TENSORS, "moe.router": f"{_MLP}.gate", **mlp_tensors("moe", _MLP + ".experts.{expert}")}


def _read_ffns(config: Data) -> list[str]:
    dense, step = indices(config, "mlp_only_layers"), whole(config, "decoder_sparse_step")
    routed = whole(config, "num_experts", least=0) > 0
    return ["experts" if routed and i not in dense and (i + 1) % step == 0 else "dense" for i in layer_range(config)]


def _write_ffns(spec: ModelSpec, config: Data) -> None:
    dense = [index for index, kind in enumerate(kinds(spec, "ffn")) if kind != "moe"]
    config |= {"decoder_sparse_step": 1, "mlp_only_layers": dense}


def _read_moe(config: Data, data: Data) -> None:
    read_attention(config, data, switched_window(config))
    place(data, ffn=_read_ffns(config))


def _write_moe(spec: ModelSpec, config: Data) -> None:
    write_switched_windows(spec, config)
    del config["layer_types"]
    _write_ffns(spec, config)


def read_delta_mixers(config: Data, data: Data) -> None:
    """Gated DeltaNet, with partly rotary attention in some layers."""
    data["blocks"]["attn"]["rope"] = read_rope(config, partial=True)
    mixers = layer_types(config, {"linear_attention": "delta", FULL: "attn"})
    if mixers is None:
        interval = whole(config, "full_attention_interval")
        mixers = ["delta" if (index + 1) % interval else "attn" for index in layer_range(config)]
    place(data, mixer=mixers)


def write_delta_mixers(spec: ModelSpec, config: Data) -> None:
    write_attention(spec, config)
    rope = getattr(first(spec, "attention"), "rope", None)
    config["partial_rotary_factor"] = rope.fraction if rope else 1.0
    config["layer_types"] = [FULL if kind == "attention" else "linear_attention" for kind in kinds(spec, "mixer")]


def _read_next(config: Data, data: Data) -> None:
    read_delta_mixers(config, data)
    place(data, ffn=_read_ffns(config))


def _write_next(spec: ModelSpec, config: Data) -> None:
    write_delta_mixers(spec, config)
    _write_ffns(spec, config)


QWEN3 = Family(
    model_type="qwen3",
    title="Qwen3",
    language_model="Qwen3ForCausalLM",
    classifier="Qwen3ForSequenceClassification",
    template={
        "name": "qwen3",
        "blocks": {"attn": _ATTENTION, "dense": {"kind": "mlp"}},
        "schedule": {"ffn": [{"use": "dense"}]},
    },
    settings=(*_SETTINGS, activation("dense")),
    read_rest=read_late_windows,
    write_rest=write_late_windows,
    defaults=_DEFAULTS
    | WINDOW_DEFAULTS
    | {"intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128, "max_window_layers": 28},
    tensors=_TENSORS,
)

QWEN3_MOE = Family(
    model_type="qwen3_moe",
    title="Qwen3-MoE",
    language_model="Qwen3MoeForCausalLM",
    classifier="Qwen3MoeForSequenceClassification",
    template={
        "name": "qwen3-moe",
        "blocks": {"attn": _ATTENTION, "dense": {"kind": "mlp"}, "experts": {"kind": "moe"}},
        "schedule": {"mixer": [{"use": "attn"}]},
    },
    settings=(*_MOE_SETTINGS, activation("dense experts")),
    read_rest=_read_moe,
    write_rest=_write_moe,
    aliases={"num_local_experts": "num_experts"},
    defaults=_MOE_DEFAULTS
    | WINDOW_DEFAULTS
    | {"intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4, "num_experts_per_tok": 8},
    tensors=_MOE_TENSORS,
    other_spellings=[stacked_experts(f"{_MLP}.experts")],
)

QWEN3_NEXT = Family(
    model_type="qwen3_next",
    title="Qwen3-Next",
    language_model="Qwen3NextForCausalLM",
    classifier="Qwen3NextForSequenceClassification",
    template={
        "name": "qwen3-next",
        "blocks": {
            "delta": {"kind": "gated_delta"},
            "attn": _ATTENTION | {"qk_norm_zero_centered": True, "output_gate": True},
            "dense": {"kind": "mlp"},
            "experts": {"kind": "moe", "shared_gate": True},
        },
        "schedule": {},
        "norm": {"zero_centered": True},
    },
    settings=(
        *_MOE_SETTINGS,
        activation("dense experts delta"),
        required("shared_expert_intermediate_size", 512, "blocks.experts.shared_size"),
        *DELTA_SETTINGS,
    ),
    read_rest=_read_next,
    write_rest=_write_next,
    defaults=_MOE_DEFAULTS
    | {"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
    | {"intermediate_size": 5632, "moe_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10}
    | {"norm_topk_prob": True, "partial_rotary_factor": 0.25, "full_attention_interval": 4},
    tensors={
        **_MOE_TENSORS,
        **mlp_tensors("moe.shared", f"{_MLP}.shared_expert"),
        "moe.shared_gate": f"{_MLP}.shared_expert_gate",
        **convolved_tensors("gated_delta", _DELTA, "dt_bias", "A_log", "norm"),
        "gated_delta.in_proj": (  # our rows are interleaved by key head, as theirs are
            Part(f"{_DELTA}.in_proj_qkvz", lambda block: block.conv_channels + block.channels),
            Part(f"{_DELTA}.in_proj_ba", lambda block: 2 * block.num_heads),
        ),
    },
    other_spellings=[stacked_experts(f"{_MLP}.experts")],
    unused_tensors=["mtp.*"],  # a second head, for drafting tokens
)
