"""One module for each block kind, and the hot ops under them. Importing the modules registers them."""

from .attention import Attention
from .contract import BLOCKS, Block, Context, Record, Routing, State, build_block, register_block
from .experts import MoE, Switch
from .gated_delta import GatedDelta
from .kda import KDA
from .linear import Embedding, Linear
from .mamba import Mamba
from .mamba2 import Mamba2
from .mla import MLA
from .mlp import MLP
from .norm import Norm
from .ops import ACTIVATIONS
from .short_conv import ShortConv

__all__ = [
    "ACTIVATIONS",
    "BLOCKS",
    "KDA",
    "MLA",
    "MLP",
    "Attention",
    "Block",
    "Context",
    "Embedding",
    "GatedDelta",
    "Linear",
    "Mamba",
    "Mamba2",
    "MoE",
    "Norm",
    "Record",
    "Routing",
    "ShortConv",
    "State",
    "Switch",
    "build_block",
    "register_block",
]
