"""Specs, schedule rules, presets and the cost model. Nothing here imports torch."""

from .block import BLOCK_SPECS, BlockSpec, StateSpec, register_spec
from .cost import Cost, estimate
from .documents import load_file
from .generation import GenerationSettings
from .loading import load_spec, presets
from .model import LayerSpec, ModelSpec

__all__ = [
    "BLOCK_SPECS",
    "BlockSpec",
    "Cost",
    "GenerationSettings",
    "LayerSpec",
    "ModelSpec",
    "StateSpec",
    "estimate",
    "load_file",
    "load_spec",
    "presets",
    "register_spec",
]
