"""What the ops consult when they choose a version and a precision."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..cpu.target import SUPPORTED

_STORAGE = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


class _Mode(threading.local):
    def __init__(self) -> None:
        self.reference = False


_mode = _Mode()


@contextmanager
def reference_ops() -> Iterator[None]:
    """Run every op's plain reference, in this thread."""
    previous, _mode.reference = _mode.reference, True
    try:
        yield
    finally:
        _mode.reference = previous


def wants_reference() -> bool:
    return _mode.reference


def fits_cpu_kernels(x: Tensor, *others: Tensor) -> bool:
    """Whether the CPU kernels may run: they take float32 activations `x`, and record no gradients."""
    if not SUPPORTED or _mode.reference or x.dtype != torch.float32:
        return False
    if not all(tensor.is_cpu and tensor.dtype in _STORAGE for tensor in (x, *others)):
        return False
    if torch.is_autocast_enabled("cpu") or torch.compiler.is_exporting():
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *others)))


def activation_dtype(weights: torch.dtype, device: torch.device) -> torch.dtype:
    """On a CPU, 16 bits save memory traffic but not arithmetic, so only weights, keys and values use them."""
    return torch.promote_types(weights, torch.float32) if device.type == "cpu" else weights


def widen(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x if x.dtype == torch.float64 else x.float()
