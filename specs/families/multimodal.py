"""Configs that transformers reads as another `model_type`: above all, the text model inside a multimodal one."""

from collections.abc import Mapping
from typing import Any

from .family import Data, Family
from .generation import TOKEN_IDS

# Fields of the whole checkpoint. They win over those of its text model.
_OUTER_FIELDS = (
    *("architectures", "tie_word_embeddings", *TOKEN_IDS),
    *("quantization_config", "compression_config", "dtype", "torch_dtype"),
)


def as_family(config: Mapping[str, Any], family: Family, classes: Mapping[str | None, str | None]) -> Data:
    """The config with the family's `model_type`, and with `classes` renaming its `architectures`."""
    renamed = {**config, "model_type": family.model_type}
    if isinstance(names := config.get("architectures"), list):
        renamed["architectures"] = [classes.get(str(name), name) for name in names]
    return renamed


def text_model(config: Mapping[str, Any], family: Family) -> Data:
    """The config of the text model alone, which is of this family."""
    inner = config.get("text_config")
    text = dict(inner) if isinstance(inner, Mapping) else dict(config)  # some tools save the text model's fields flat
    text |= {key: config[key] for key in _OUTER_FIELDS if config.get(key) is not None}
    stem = family.language_model.removesuffix("ForCausalLM")
    classes: dict[str | None, str | None] = {f"{stem}ForConditionalGeneration": family.language_model}
    if family.classifier:
        classes[f"{stem}ForSequenceClassification"] = family.classifier
    return as_family(text, family, classes)
