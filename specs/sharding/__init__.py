"""How a model is laid out over several devices, from its sizes alone."""

from .shard import WHOLE, Part, Shard
from .splits import Map, Run, Split, register_split

__all__ = ["WHOLE", "Map", "Part", "Run", "Shard", "Split", "register_split"]
