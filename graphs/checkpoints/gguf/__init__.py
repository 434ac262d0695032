"""GGUF, llama.cpp's format, for Jamba- and Llama-shaped models. The `gguf` package is imported only to write."""

from .writing import write_gguf

__all__ = ["write_gguf"]
