"""GGUF, llama.cpp's format, for Jamba-, Llama- and Qwen3.5-shaped models. Only a write imports `gguf`."""

from .encodings import Weights
from .writing import require_gguf_tokenizer, write_gguf

__all__ = ["Weights", "require_gguf_tokenizer", "write_gguf"]
