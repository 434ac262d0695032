"""Which specs reach GGUF through llama.cpp's own converter, from a save in transformers' format."""

import json
from collections.abc import Iterator

from blockloom.common.errors import SpecError

from ..model import ModelSpec
from . import FAMILIES, config_from_spec
from .attention import FULL
from .family import Data

# The `model_type` of each of our families that we know the converter to take as a language model.
# It takes Jamba too, but we already write every Jamba that llama.cpp runs.
_CONVERTED = (
    *("llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "gpt2"),
    *("mamba", "mamba2", "bamba", "granitemoehybrid", "nemotron_h", "lfm2", "qwen3_next"),
    *("qwen2", "lfm2_moe"),
)
# Config fields that we count on llama.cpp to run only at the value of the published models. It ignores several of
# them, so with another value the converted model could compute something else and give no error.
_USUAL: Data = {
    "hidden_act": "silu",
    "mamba_hidden_act": "silu",
    "mlp_hidden_act": "relu2",
    "activation_function": "gelu_pytorch_tanh",
    "sliding_window": None,
    "attention_bias": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "expand": 2,
    "mamba_expand": 2,
    "use_bias": False,
    "mamba_proj_bias": False,
    "conv_bias": False,
    "use_conv_bias": True,
    "mamba_conv_bias": True,
    "time_step_limit": None,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}


def converter_advice(spec: ModelSpec) -> str | None:
    """How to reach GGUF through the converter, or why not to try. None if it takes no family that `spec` fits."""
    try:
        config = config_from_spec(spec)
    except SpecError:
        return None
    if config["model_type"] not in _CONVERTED or spec.head.num_labels:
        return None
    takes = f"llama.cpp's own converter takes {FAMILIES[config['model_type']].title} models"
    if unusual := next(_unusual_settings(spec, config), None):
        return f"{takes}, but may refuse or ignore {unusual}."
    return f'{takes}: save with format="transformers", and run its convert_hf_to_gguf.py on that folder.'


def _unusual_settings(spec: ModelSpec, config: Data) -> Iterator[str]:
    usual = _USUAL | {"n_inner": 4 * spec.hidden_size}
    for key, value in usual.items():
        if config.get(key, value) != value:
            yield f"{key} = {json.dumps(config[key])}"
    if config["model_type"] == "qwen3_next":
        attention = [index for index, kind in enumerate(config["layer_types"]) if kind == FULL]
        if attention != list(range(3, spec.num_layers, 4)):
            yield "a schedule other than attention in every fourth layer"
