"""The context length that a checkpoint declares. No result depends on it, but other tools take it as their limit."""

from typing import Any

from blockloom.specs import ModelSpec

from ..model import Model

KEY = "max_position_embeddings"  # in a config, and in our manifest


def keep_context_length(model: Model, length: Any, declared_for: ModelSpec) -> None:
    """Let `length` travel with the model, unless its positions are learned, or no longer those it was declared for."""
    holds = not model.spec.learned_positions and _ropes(model.spec) == _ropes(declared_for)
    if holds and type(length) is int and 0 < length < 2**32:
        model.context_length = length


def declared(model: Model) -> dict[str, int]:
    """The entry for a config or manifest, if there is one."""
    return {KEY: model.context_length} if model.context_length else {}


def _ropes(spec: ModelSpec) -> set[Any]:
    return {getattr(placed.block, "rope", None) for placed in spec.placements} - {None}
