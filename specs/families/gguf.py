"""Which specs llama.cpp's Jamba, Llama and Qwen3.5 compute: the architectures that we write as GGUF."""

from functools import partial
from typing import Any

from blockloom.common.errors import SpecError

from ..model import ModelSpec
from .family import Family
from .fitting import nearest
from .gguf_converter import converter_advice
from .jamba import JAMBA
from .layers import first, kinds
from .llama import LLAMA
from .qwen3_5 import QWEN3_5, QWEN3_5_MOE

GGUF_FAMILIES = {"jamba": JAMBA, "llama": LLAMA, "qwen35": QWEN3_5, "qwen35moe": QWEN3_5_MOE}  # by llama.cpp's names
_FIXED: dict[str, Any] = {"hidden_act": "silu", "architectures": None}


def _as_jamba(spec: ModelSpec) -> ModelSpec:
    """The nearest spec that llama.cpp's Jamba computes. It allows layers in any order."""
    config = JAMBA.to_config(spec) | _FIXED | {"mamba_expand": 2, "mamba_proj_bias": False, "head_dim": None}
    jamba = JAMBA.to_spec(config, JAMBA.title)
    names = {block.kind: name for name, block in jamba.blocks.items()}
    mixers = ["attn" if layer.mixer and layer.mixer.kind == "attention" else "ssm" for layer in spec.layers]
    ffns = [names.get("moe", "dense") if layer.ffn and layer.ffn.kind == "moe" else "dense" for layer in spec.layers]
    return jamba.replace({"schedule": {"mixer": [{"pattern": mixers}], "ffn": [{"pattern": ffns}]}})


def _as_llama(spec: ModelSpec) -> ModelSpec:
    """The nearest spec that llama.cpp's Llama computes."""
    config = LLAMA.to_config(spec) | _FIXED
    if (config["rope_scaling"] or {}).get("rope_type") == "yarn":  # we write only scaled frequencies; YaRN needs more
        config["rope_scaling"] = None
    return LLAMA.to_spec(config, LLAMA.title)


def attention_interval(spec: ModelSpec) -> int:
    """The number of layers up to the first attention layer, with that one."""
    return [*kinds(spec, "mixer"), "attention"].index("attention") + 1


def _as_qwen3_5(family: Family, spec: ModelSpec) -> ModelSpec:
    """The nearest spec that llama.cpp's Qwen3.5, or its MoE, computes."""
    config = family.to_config(spec) | _FIXED | {"attention_bias": False, "rope_scaling": None}
    config |= {"layer_types": None, "full_attention_interval": max(2, min(attention_interval(spec), spec.num_layers))}
    config["linear_value_head_dim"] = config["linear_key_head_dim"]
    config["rms_norm_eps"] = 1e-6  # llama.cpp also uses it where Gated DeltaNet fixes this value
    return family.to_spec(config, family.title)


def gguf_architecture(spec: ModelSpec) -> str:
    """llama.cpp's name for the architecture that computes `spec`. If none does, the error names the fields."""
    try:
        return _fitting_architecture(spec)
    except SpecError as error:
        if advice := converter_advice(spec):
            raise SpecError(f"{error}\n{advice}") from None
        raise


def _fitting_architecture(spec: ModelSpec) -> str:
    round_trips = {family.title: partial(_as_qwen3_5, family) for family in (QWEN3_5, QWEN3_5_MOE)}
    title = nearest(spec, {JAMBA.title: _as_jamba, LLAMA.title: _as_llama, **round_trips}, "GGUF")
    name = next(name for name, family in GGUF_FAMILIES.items() if family.title == title)
    if title in round_trips and not first(spec, "attention"):
        raise SpecError(f"{spec.name} fits no GGUF architecture: for {title}, schedule.mixer needs an attention layer")
    if name == "jamba" and not (first(spec, "mamba") and first(spec, "attention")):  # llama.cpp would abort
        raise SpecError(
            f"{spec.name} fits no GGUF architecture: for Jamba, schedule.mixer needs both a Mamba and an attention "
            "layer; for Llama, attention with `rope` in every layer, and no experts"
        )
    return name
