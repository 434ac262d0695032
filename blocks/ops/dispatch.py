"""What the ops consult when they choose a version and a precision."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from ..cpu.target import SUPPORTED
from ..gpu.runtime import supports

_STORAGE = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


class _Mode(threading.local):
    def __init__(self) -> None:
        self.reference = False
        self.gpu = False


_mode = _Mode()


@contextmanager
def _switched_on(name: str) -> Iterator[None]:
    previous = getattr(_mode, name)
    setattr(_mode, name, True)
    try:
        yield
    finally:
        setattr(_mode, name, previous)


def reference_ops() -> AbstractContextManager[None]:
    """Run every op's plain reference, in this thread."""
    return _switched_on("reference")


def gpu_ops() -> AbstractContextManager[None]:
    """Choose as for CUDA tensors, in this thread: for tests on meta tensors, or in Triton's interpreter."""
    return _switched_on("gpu")


def wants_reference() -> bool:
    return _mode.reference


def fits_cpu_kernels(x: Tensor, *others: Tensor) -> bool:
    """Whether the CPU kernels may run: they take float32 activations `x`, and record no gradients."""
    if not SUPPORTED or _mode.reference or _mode.gpu or x.dtype != torch.float32:
        return False
    if not all(tensor.is_cpu and tensor.dtype in _STORAGE for tensor in (x, *others)):
        return False
    return _is_plain_inference("cpu", x, *others)


def fits_gpu_kernels(x: Tensor, *others: Tensor) -> bool:
    """Whether the Triton kernels may run: they take activations `x` of up to 32 bits, and record no gradients."""
    if not (_mode.gpu or (x.is_cuda and supports(x.device))) or _mode.reference or not x.is_floating_point():
        return False
    if not all(tensor.device == x.device and tensor.dtype in _STORAGE for tensor in (x, *others)):
        return False
    return _is_plain_inference("cuda", x, *others)


def _is_plain_inference(device: str, *tensors: Tensor) -> bool:
    if torch.is_autocast_enabled(device) or torch.compiler.is_exporting():
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def needs_fixed_shapes(x: Tensor) -> bool:
    """Whether no shape may depend on a tensor's values: in a traced graph, or while a CUDA graph is captured."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def activation_dtype(weights: torch.dtype, device: torch.device) -> torch.dtype:
    """On a CPU, 16 bits save memory traffic but not arithmetic, so only weights, keys and values use them."""
    return torch.promote_types(weights, torch.float32) if device.type == "cpu" else weights


def widen(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x if x.dtype == torch.float64 else x.float()
