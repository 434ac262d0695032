"""The specs of the built-in block kinds. Importing them registers them."""

from .attention import AttentionSpec, RopeScaling, RopeSpec
from .feed_forward import ExtSpec, MLPSpec, MoESpec, RoutedSpec, SwitchSpec
from .mamba import MambaSpec

__all__ = [
    "AttentionSpec",
    "ExtSpec",
    "MLPSpec",
    "MambaSpec",
    "MoESpec",
    "RopeScaling",
    "RopeSpec",
    "RoutedSpec",
    "SwitchSpec",
]
