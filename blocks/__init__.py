"""One module for each block kind, and the hot ops under them. Importing the modules registers them."""

from .attention import Attention
from .contract import BLOCKS, Block, Context, Record, Routing, State, build_block, register_block
from .experts import MoE, Switch
from .linear import Embedding, Linear
from .mamba import Mamba
from .mlp import ACTIVATIONS, MLP
from .norm import Norm

__all__ = [
    "ACTIVATIONS",
    "BLOCKS",
    "MLP",
    "Attention",
    "Block",
    "Context",
    "Embedding",
    "Linear",
    "Mamba",
    "MoE",
    "Norm",
    "Record",
    "Routing",
    "State",
    "Switch",
    "build_block",
    "register_block",
]
