"""The specs of the built-in block kinds. Importing them registers them."""

from .attention import AttentionSpec, RopeScaling, RopeSpec
from .feed_forward import ExtSpec, MLPSpec, MoESpec, RoutedSpec, SwitchSpec
from .gated_delta import GatedDeltaSpec
from .kda import KDASpec
from .mamba import MambaSpec
from .mamba2 import Mamba2Spec
from .mla import MLASpec
from .short_conv import ShortConvSpec

__all__ = [
    "AttentionSpec",
    "ExtSpec",
    "GatedDeltaSpec",
    "KDASpec",
    "MLASpec",
    "MLPSpec",
    "Mamba2Spec",
    "MambaSpec",
    "MoESpec",
    "RopeScaling",
    "RopeSpec",
    "RoutedSpec",
    "ShortConvSpec",
    "SwitchSpec",
]
