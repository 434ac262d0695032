"""Compiling programs ahead of time with AOTInductor."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from blockloom.blocks.gpu.runtime import missing_requirement
from blockloom.blocks.torch_internals import inductor_compile_ahead
from blockloom.common.errors import BackendError

from ..failures import reporting
from ..inductor_cache import with_cache
from .tracing import Decompositions, aten


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not x.is_cpu or x.numel() != x.shape[-1]:
        return NotImplemented
    y = (x.unsqueeze(-2) * weight).sum(-1)
    return y if bias is None else y + bias


def _matmul(x: Tensor, other: Tensor) -> Any:
    if not x.is_cpu or min(x.ndim, other.ndim) < 2 or x.shape[-2] != 1 or other.stride(-2) != 1:
        return NotImplemented
    return (x * other.mT).sum(-1).unsqueeze(-2)


REDUCTIONS: Decompositions = {aten.linear.default: _linear, aten.matmul.default: _matmul}
"""On a CPU, one token's matmuls as sums. Inductor then upcasts and gathers weights as it reads them (no copy)."""


def check_cuda_toolkit() -> None:
    """Refuse a machine that cannot compile ahead for a GPU. Unlike the engine, that needs CUDA's headers."""
    from torch.utils.cpp_extension import CUDA_HOME

    if missing := missing_requirement():
        raise BackendError(f"{missing}. An export without aot works as it is")
    if CUDA_HOME is None:
        raise BackendError("aot for a GPU needs the CUDA toolkit: name its folder in CUDA_HOME, or export without aot")


def compile_ahead(name: str, program: ExportedProgram, folder: Path) -> Any:
    """The files of the compiled program, which are written under `folder`."""
    options = {"aot_inductor.package": True, "aot_inductor.output_path": str(folder / name)}
    options["emulate_precision_casts"] = True  # or a router's rounding to 16 bits would be optimised away
    with torch.no_grad(), reporting(f"{name} did not compile", "export it without aot"):
        return with_cache(lambda: inductor_compile_ahead(program, options))
