"""gpt-oss: attention with sink logits and, in every other layer, a window; experts with biases and a clamped SwiGLU."""

from ..model import ModelSpec
from .attention import ATTENTION_BIAS, read_windows, write_windows
from .common import BALANCE_LOSS, DECODER_SETTINGS, LAYER, LLAMA_TENSORS, TOP_K
from .family import Data, Family, Setting
from .tensors import Part

_WINDOW = 128
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_EXPERTS = f"{LAYER}.mlp.experts"
_EXPERT = {"kind": "moe", "activation": "quick_gelu", "up_offset": 1.0, "bias": True}


def _read_rest(config: Data, data: Data) -> None:
    if config.get("rope_parameters") is None:
        config = config | {"rope_parameters": _YARN}  # any `rope_scaling` still wins
    read_windows(config, data, config["sliding_window"], lambda index: index % 2 == 0)


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_windows(spec, config)
    config["sliding_window"] = config["sliding_window"] or _WINDOW  # transformers needs one, even if no layer has it
    config["rope_scaling"] = config["rope_scaling"] or {"rope_type": "default"}  # null would mean YaRN


def _interleaved(name: str, layout: str) -> Part:
    """The file alternates a unit of the gate with the unit that it multiplies."""
    return Part(f"{_EXPERTS}.{name}", layout=layout, axes=lambda block: {"half": 2})


GPT_OSS = Family(
    model_type="gpt_oss",
    title="gpt-oss",
    language_model="GptOssForCausalLM",
    classifier="GptOssForSequenceClassification",
    template={
        "name": "gpt-oss",
        "blocks": {
            "attn": {"kind": "attention", "sink_logits": True},
            "experts": _EXPERT | {"router_bias": True, "renormalize": True},
        },
        "schedule": {"ffn": [{"use": "experts"}]},
    },
    settings=(
        *DECODER_SETTINGS,
        ATTENTION_BIAS,
        Setting("intermediate_size", 2880, "blocks.experts.intermediate_size"),
        Setting("num_local_experts", 128, "blocks.experts.num_experts"),
        Setting("swiglu_limit", 7.0, "blocks.experts.limit", write=lambda limit: limit or 7.0),
        TOP_K,
        BALANCE_LOSS,
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    aliases={"num_experts": "num_local_experts"},
    defaults={"vocab_size": 201088, "hidden_size": 2880, "num_hidden_layers": 36, "rms_norm_eps": 1e-5}
    | {"num_attention_heads": 64, "head_dim": 64, "attention_bias": True, "sliding_window": _WINDOW}
    | {"num_experts_per_tok": 4, "rope_theta": 150000.0, "max_position_embeddings": 131072},
    fixed={"swiglu_alpha": 1.702},
    tensors={
        **LLAMA_TENSORS,
        "attention.sink_logits": f"{LAYER}.self_attn.sinks",
        "moe.router": f"{LAYER}.mlp.router",
        "moe.up.weight": _interleaved("gate_up_proj", "(half unit) input -> input (unit half)"),
        "moe.up.bias": _interleaved("gate_up_proj_bias", "(half unit) -> (unit half)"),
        "moe.down.weight": Part(f"{_EXPERTS}.down_proj", layout="output unit -> unit output"),
        "moe.down.bias": f"{_EXPERTS}.down_proj_bias",
    },
)
