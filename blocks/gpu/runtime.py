"""Finding and launching a kernel."""

import importlib
import importlib.util
import os
import shutil
from functools import cache
from typing import Any

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None and torch.version.hip is None
_HAS_COMPILER = bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))  # for Triton's launchers


def supports(device: torch.device) -> bool:
    """Whether the kernels run on this CUDA device. Their bfloat16 products need compute capability 8."""
    return HAS_TRITON and _HAS_COMPILER and torch.cuda.get_device_capability(device)[0] >= 8


@cache
def kernel(name: str) -> Any:
    """The Triton function `module:function` of this package."""
    module, function = name.split(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Queue a kernel on the current stream. The first launch with given constants compiles it."""
    kernel(name)[grid](*arguments, **constants)
