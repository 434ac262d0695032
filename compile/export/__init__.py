"""Functional programs, state in and state out: written to a file, or handed to TensorRT."""

from .archive import export

__all__ = ["export"]
