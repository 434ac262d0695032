"""Config fields that a translation computes with, checked first. Each function raises a ValueError that names one."""

from collections.abc import Mapping
from typing import Any

from ..base import MAX_LAYERS, MAX_SIZE


def whole(config: Mapping[str, Any], key: str, least: int = 1, most: int = MAX_SIZE) -> int:
    value = config[key]
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{key} must be a whole number from {least} to {most}, not {value!r:.60}")
    return value


def positive(config: Mapping[str, Any], key: str) -> float:
    value = config[key]
    if type(value) not in (int, float) or not 0 < value <= MAX_SIZE:
        raise ValueError(f"{key} must be a number above 0, not {value!r:.60}")
    return float(value)


def flag(config: Mapping[str, Any], key: str) -> bool:
    value = config[key]
    if type(value) is not bool:
        raise ValueError(f"{key} must be true or false, not {value!r:.60}")
    return value


def indices(config: Mapping[str, Any], key: str) -> set[int]:
    """A list of layers; none if it is null."""
    value = [] if config[key] is None else config[key]
    if not isinstance(value, list | tuple) or any(type(index) is not int for index in value):
        raise ValueError(f"{key} must be a list of layer indices, not {value!r:.60}")
    return set(value)


def layer_range(config: Mapping[str, Any], key: str = "num_hidden_layers") -> range:
    return range(whole(config, key, most=MAX_LAYERS))
