"""Gemma 3's text model: norms on both sides of each block, and in most layers a window with its own rotary base."""

from ..model import ModelSpec
from .attention import ATTENTION_BIAS, FULL, SLIDING, read_windows, require_heads_divide_width, write_windows
from .common import DECODER_SETTINGS, DENSE_SIZE, LAYER, LLAMA_TENSORS, QK_NORM_TENSORS, activation
from .family import Data, Family, Setting
from .fields import positive, whole
from .layers import first
from .rope import read_rope, write_rope

_WINDOW = 4096


def _rope_configs(config: Data) -> tuple[Data, Data]:
    """The config as it would be if it had only the global layers' rotary settings, and only the local layers'."""
    nested, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if not isinstance(scaling, dict):
        raise ValueError(f"rope_scaling must be a mapping, not {scaling!r:.80}")
    if not isinstance(nested, dict) or not all(isinstance(each, dict | None) for each in nested.values()):
        raise ValueError(f"rope_parameters must hold a mapping for each of {FULL} and {SLIDING}, not {nested!r:.80}")
    full, sliding = (nested.get(key) or {"rope_type": "default"} for key in (FULL, SLIDING))
    plain = config | {"rope_scaling": None}
    return (
        plain | {"rope_parameters": full | scaling},
        plain | {"rope_parameters": sliding, "rope_theta": config["rope_local_base_freq"]},
    )


def _read_rest(config: Data, data: Data) -> None:
    data["embedding_scale"] = whole(config, "hidden_size") ** 0.5
    data["blocks"]["attn"]["scale"] = positive(config, "query_pre_attn_scalar") ** -0.5
    full, sliding = _rope_configs(config)

    def has_window(index: int) -> bool:
        return (index + 1) % whole(config, "sliding_window_pattern") != 0

    read_windows(full, data, config["sliding_window"], has_window, local_rope=read_rope(sliding))


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_windows(spec, config)
    require_heads_divide_width(spec, config)
    config["sliding_window"] = config["sliding_window"] or _WINDOW  # transformers needs one, even if no layer has it
    ropes = {bool(getattr(each.mixer, "window", None)): getattr(each.mixer, "rope", None) for each in spec.layers}
    config |= write_rope(ropes.get(False))
    config["rope_local_base_freq"] = write_rope(ropes.get(True))["rope_theta"]
    if attention := first(spec, "attention"):
        scalar = attention.scale**-2 if attention.scale else attention.head_size(spec.hidden_size)
        config["query_pre_attn_scalar"] = max(1, round(scalar))


GEMMA3 = Family(
    model_type="gemma3_text",
    multimodal_type="gemma3",
    title="Gemma 3",
    language_model="Gemma3ForCausalLM",
    classifier="Gemma3TextForSequenceClassification",
    template={
        "name": "gemma3",
        "blocks": {
            "attn": {"kind": "attention", "qk_norm": True, "qk_norm_zero_centered": True},
            "dense": {"kind": "mlp"},
        },
        "schedule": {"ffn": [{"use": "dense"}]},
        "norm": {"placement": "sandwich", "zero_centered": True},
    },
    settings=(
        *DECODER_SETTINGS,
        ATTENTION_BIAS,
        DENSE_SIZE,
        activation("dense", "hidden_activation", "gelu_pytorch_tanh"),
        Setting("final_logit_softcapping", None, "head.logit_softcap"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    defaults={"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    | {"sliding_window": _WINDOW, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    | {"max_position_embeddings": 131072, "tie_word_embeddings": True}
    | {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2},
    fixed={"use_bidirectional_attention": False},
    tensors={
        **LLAMA_TENSORS,
        **QK_NORM_TENSORS,
        "mixer.post_norm": f"{LAYER}.post_attention_layernorm",
        "ffn.norm": f"{LAYER}.pre_feedforward_layernorm",
        "ffn.post_norm": f"{LAYER}.post_feedforward_layernorm",
    },
    unused_tensors=["*vision_tower.*", "*multi_modal_projector.*"],
)
