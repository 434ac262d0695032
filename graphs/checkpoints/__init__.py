"""Reading and writing checkpoints: our own format, transformers', and GGUF."""

from .reading import read_checkpoint
from .saving import FORMATS, save

__all__ = ["FORMATS", "read_checkpoint", "save"]
