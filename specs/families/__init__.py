"""transformers' model families as data: a config translation and a table of tensor names, each used both ways."""

from collections.abc import Mapping
from typing import Any

from ..model import ModelSpec
from ..problems import conflict, report, shown, suggest
from .bamba import BAMBA
from .family import Family
from .fitting import nearest
from .gpt2 import GPT2
from .gptsan import GPTSAN
from .granite import GRANITE_MOE_HYBRID
from .jamba import JAMBA
from .lfm2 import LFM2
from .llama import LLAMA
from .mamba import MAMBA, MAMBA2
from .mistral import MISTRAL, MIXTRAL
from .nemotron_h import NEMOTRON_H
from .qwen3 import QWEN3, QWEN3_MOE, QWEN3_NEXT

# A spec is written as the first that fits, so a family comes before those that have it as a special case.
_ATTENTION = (LLAMA, GPTSAN, MISTRAL, MIXTRAL, QWEN3, QWEN3_MOE, GPT2)
_RECURRENT = (MAMBA, MAMBA2, BAMBA, GRANITE_MOE_HYBRID, NEMOTRON_H, LFM2, QWEN3_NEXT)
FAMILIES = {family.model_type: family for family in (JAMBA, *_ATTENTION, *_RECURRENT)}

__all__ = ["FAMILIES", "Family", "config_from_spec", "family_of", "spec_from_config"]


def family_of(config: Mapping[str, Any], origin: str) -> Family:
    """The family that a config's `model_type` names."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        message = f"unknown model_type {shown(model_type)}; the known ones are: {', '.join(FAMILIES)}"
        raise report([conflict("model_type", message, suggest(model_type, FAMILIES))], origin)
    return FAMILIES[model_type]


def spec_from_config(config: Mapping[str, Any], origin: str) -> ModelSpec:
    """The spec that a transformers config describes. `origin` names the config in errors."""
    return family_of(config, origin).to_spec(config, origin)


def config_from_spec(spec: ModelSpec) -> dict[str, Any]:
    """The config of the family that computes what `spec` does. If none does, the error names the fields in the way."""
    twins = {family.title: family.twin for family in FAMILIES.values()}
    title = nearest(spec, twins, "transformers")
    return next(family for family in FAMILIES.values() if family.title == title).to_config(spec)
