"""transformers' model families as data: a config translation and a table of tensor names, each used both ways."""

from collections.abc import Mapping
from typing import Any

from ..model import ModelSpec
from ..problems import Problem, clip, conflict, report, shown
from .bamba import BAMBA
from .deepseek import DEEPSEEK_V3
from .falcon_h1 import FALCON_H1
from .family import Family
from .fitting import nearest
from .gemma3 import GEMMA3
from .gpt2 import GPT2
from .gpt_oss import GPT_OSS
from .gptsan import GPTSAN
from .granite import GRANITE_MOE_HYBRID
from .jamba import JAMBA
from .kimi_linear import KIMI_LINEAR
from .lfm2 import LFM2, LFM2_MOE
from .llama import LLAMA
from .mamba import MAMBA, MAMBA2
from .mistral import MINISTRAL, MISTRAL, MIXTRAL, has_mixed_windows
from .multimodal import as_family, text_model
from .nemotron_h import NEMOTRON_H
from .olmo_hybrid import OLMO_HYBRID
from .qwen2 import QWEN2
from .qwen3 import QWEN3, QWEN3_MOE, QWEN3_NEXT
from .qwen3_5 import QWEN3_5, QWEN3_5_MOE
from .smollm3 import SMOLLM3

# A spec is written as the first that fits, so a family comes before those that have it as a special case.
_ATTENTION = (LLAMA, GPTSAN, MISTRAL, MIXTRAL, QWEN3, QWEN3_MOE, GPT2)
_RECURRENT = (MAMBA, MAMBA2, BAMBA, GRANITE_MOE_HYBRID, NEMOTRON_H, LFM2)
_DELTA_RULE = (QWEN3_5, QWEN3_NEXT, QWEN3_5_MOE)
_OTHERS = (QWEN2, MINISTRAL, SMOLLM3, LFM2_MOE, GEMMA3, GPT_OSS, OLMO_HYBRID, FALCON_H1, DEEPSEEK_V3, KIMI_LINEAR)
FAMILIES = {family.model_type: family for family in (JAMBA, *_ATTENTION, *_RECURRENT, *_DELTA_RULE, *_OTHERS)}
OWN_MODEL_TYPE = "blockloom"  # of the wrapper's config and the remote-code format, which are no family

__all__ = ["FAMILIES", "OWN_MODEL_TYPE", "Family", "config_from_spec", "family_of", "spec_from_config", "text_config"]


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of the language model that transformers reads `config` as. Most configs are returned as they are."""
    for family in FAMILIES.values():
        if family.multimodal_type and config.get("model_type") == family.multimodal_type:
            return text_model(config, family)
    if config.get("model_type") == MISTRAL.model_type and has_mixed_windows(config):
        classes = {MISTRAL.language_model: MINISTRAL.language_model, MISTRAL.classifier: MINISTRAL.classifier}
        return as_family(config, MINISTRAL, classes)
    return config


def family_of(config: Mapping[str, Any], origin: str) -> Family:
    """The family that a config's `model_type` names."""
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    raise report([_unsupported(config)], origin)


def _unsupported(config: Mapping[str, Any]) -> Problem:
    model_type, supported = config.get("model_type"), ", ".join(FAMILIES)
    if model_type is None:
        return conflict("model_type", "a transformers config needs a `model_type`", f"add one of: {supported}")
    if model_type == OWN_MODEL_TYPE:
        return conflict("model_type", "this config is part of a Blockloom checkpoint", "give the checkpoint's folder")
    message, fix = f"the family {shown(model_type)} (model_type) is not supported", f"the families are: {supported}"
    if isinstance(text_config := config.get("text_config"), Mapping):
        inner = text_config.get("model_type")
        message += f": it is a multimodal model around a text model of the family {shown(inner)}"
        if isinstance(inner, str) and inner in FAMILIES:
            fix = "for the shape of that text model alone, give the `text_config` section as a config"
    # Only another spelling of the same name is suggested: `zamba2` is no misspelling of `mamba2`.
    for name in FAMILIES:
        if _letters(name) == _letters(clip(model_type)):
            fix = f"did you mean `{name}`?"
    return conflict("model_type", message, fix)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def spec_from_config(config: Mapping[str, Any], origin: str) -> ModelSpec:
    """The spec that a transformers config describes. `origin` names the config in errors."""
    config = text_config(config)
    return family_of(config, origin).to_spec(config, origin)


def config_from_spec(spec: ModelSpec) -> dict[str, Any]:
    """The config of the family that computes what `spec` does. If none does, the error names the fields in the way."""
    named = [each for each in FAMILIES.values() if each.name_prefix and spec.name.lower().startswith(each.name_prefix)]
    round_trips = {family.title: family.round_trip for family in (*named, *FAMILIES.values())}
    title = nearest(spec, round_trips, "transformers")
    return next(family for family in FAMILIES.values() if family.title == title).to_config(spec)
