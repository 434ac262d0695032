"""The config fields of transformers' sequence classifiers."""

from collections.abc import Mapping
from typing import Any

from ..options import HeadSpec


def read_classifier(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the spec's head."""
    labels, names = config.get("id2label"), None
    if labels:
        by_id = {str(index): name for index, name in labels.items()} if isinstance(labels, Mapping) else {}
        if not by_id or by_id.keys() != set(map(str, range(len(by_id)))):
            raise ValueError("id2label must map 0, 1, ... to the labels' names")
        names = [str(by_id[str(index)]) for index in range(len(by_id))]
    return {
        "tied": False,
        "num_labels": config.get("num_labels", len(names) if names else 2),
        "label_names": None if not names or names == _unnamed(len(names)) else names,
        "problem_type": config.get("problem_type"),
        "pad_token_id": None if config.get("pad_token_id") == -1 else config.get("pad_token_id"),
    }


def write_classifier(head: HeadSpec) -> dict[str, Any]:
    names = head.label_names or _unnamed(head.num_labels or 0)
    return {
        "id2label": {str(index): name for index, name in enumerate(names)},
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": head.problem_type,
        "pad_token_id": head.pad_token_id,
    }


def _unnamed(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]
