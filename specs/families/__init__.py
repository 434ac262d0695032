"""transformers' model families as data: a config translation and a table of tensor names, each used both ways."""

from collections.abc import Mapping
from typing import Any

from ..errors import SpecError
from ..model import ModelSpec
from .family import Family
from .fitting import nearest
from .gptsan import GPTSAN
from .jamba import JAMBA
from .llama import LLAMA

FAMILIES = {family.model_type: family for family in (JAMBA, LLAMA, GPTSAN)}

__all__ = ["FAMILIES", "Family", "config_from_spec", "family_of", "spec_from_config"]


def family_of(config: Mapping[str, Any], origin: str) -> Family:
    """The family that a config's `model_type` names."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise SpecError(f"{origin}: unknown model_type {model_type!r}; the known ones are: {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def spec_from_config(config: Mapping[str, Any], origin: str) -> ModelSpec:
    """The spec that a transformers config describes. `origin` names the config in errors."""
    return family_of(config, origin).to_spec(config, origin)


def config_from_spec(spec: ModelSpec) -> dict[str, Any]:
    """The config of the family that computes what `spec` does. If none does, the error names the fields in the way."""
    twins = {family.title: family.twin for family in FAMILIES.values()}
    title = nearest(spec, twins, "transformers")
    return next(family for family in FAMILIES.values() if family.title == title).to_config(spec)
