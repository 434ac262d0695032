"""Finding and launching a kernel."""

import importlib
import importlib.util
import os
import shutil
import sysconfig
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..opaque import OpFamily, as_rows

NAMESPACE = "blockloom_gpu"
op = OpFamily(NAMESPACE, "CUDA", "CPU")  # CPU tensors are for Triton's interpreter

HAS_TRITON = importlib.util.find_spec("triton") is not None and torch.version.hip is None
_HAS_COMPILER = bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))  # for Triton's launchers
_HEADERS = sysconfig.get_path("include", "posix_prefix")
_HAS_HEADERS = Path(_HEADERS, "Python.h").exists()


def missing_requirement() -> str | None:
    """What Triton lacks on this machine, if anything. Inductor needs the same for a GPU."""
    if not HAS_TRITON:
        return "Triton for CUDA is not installed; it comes with torch's CUDA builds for Linux"
    if not _HAS_COMPILER:
        return "Triton needs a C compiler: install gcc or clang, or name one in the CC variable"
    if not _HAS_HEADERS:
        return f"Triton needs Python.h, which is not in {_HEADERS}: install Python's headers (on Debian, python3-dev)"
    return None


def supports(device: torch.device) -> bool:
    """Whether the kernels run on this CUDA device. Their bfloat16 products need compute capability 8."""
    missing = missing_requirement()
    if missing and not torch.compiler.is_compiling():
        warnings.warn(f"plain PyTorch operations run in place of the GPU kernels. {missing}", stacklevel=1)
    return not missing and torch.cuda.get_device_capability(device)[0] >= 8


@cache
def kernel(name: str) -> Any:
    """The Triton function `module:function` of this package."""
    module, function = name.split(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)


def strided(x: Tensor, inner: int = 1) -> tuple[Tensor, int]:
    """`x` as rows that hold its last `inner` axes, and the distance between them."""
    rows = as_rows(x, inner)
    return rows, rows.stride(0)


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Queue a kernel on the current stream. The first launch with given constants compiles it."""
    kernel(name)[grid](*arguments, **constants)
