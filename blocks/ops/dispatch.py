"""The rules by which each op chooses between its kernels and its reference, and its precision."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..cpu.deferral import is_deferred
from ..cpu.target import SUPPORTED
from ..gpu.runtime import supports
from ..torch_internals import functorch_is_active

_T = TypeVar("_T")

_STORAGE = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8)


class _Mode(threading.local):
    def __init__(self) -> None:
        self.reference = False
        self.gpu = False


_mode = _Mode()


@contextmanager
def _switched(**settings: bool) -> Iterator[None]:
    previous = dict(vars(_mode))
    vars(_mode).update(settings)
    try:
        yield
    finally:
        vars(_mode).update(previous)


def reference_ops() -> AbstractContextManager[None]:
    """Run every op's plain reference, in this thread."""
    return _switched(reference=True)


def gpu_ops() -> AbstractContextManager[None]:
    """Choose as for CUDA tensors, in this thread: for tests on meta tensors, or in Triton's interpreter."""
    return _switched(gpu=True)


def checkpointed(function: Callable[..., _T], *arguments: object) -> _T:
    """Call `function` now, and again in the backward pass in place of keeping its activations.

    The second call chooses the same versions of the ops, although on a GPU it runs in another thread.
    """
    if torch.compiler.is_compiling():
        return checkpoint(function, *arguments, use_reentrant=False)
    settings = dict(vars(_mode))

    def with_same_ops(*arguments: object) -> _T:
        with _switched(**settings):
            return function(*arguments)

    return checkpoint(with_same_ops, *arguments, use_reentrant=False)


def wants_reference() -> bool:
    return _mode.reference


def fits_cpu_kernels(x: Tensor, *others: Tensor, ignores_autocast: bool = False) -> bool:
    """Whether the CPU kernels for inference may run: they take float32 activations `x`.

    An op `ignores_autocast` if autocast would not change the dtype of its result.
    """
    is_cast = not ignores_autocast and torch.is_autocast_enabled("cpu")
    return _suits_cpu(x, *others) and not is_cast and _is_plain_inference(x, *others)


def trains_on_cpu(*tensors: Tensor, stored: Sequence[Tensor] = ()) -> bool:
    """Whether gradients are being recorded, and the CPU kernels with a backward pass may run.

    The `tensors` must be float32. Those that are `stored`, such as frozen weights, may also have 16 or 8 bits.
    """
    if not (is_plain_training(*tensors, *stored) and _suits_cpu(*tensors, *stored)):
        return False
    return all(tensor.dtype == torch.float32 for tensor in tensors)


def fuses_on_cpu(*tensors: Tensor) -> bool:
    """`trains_on_cpu`, for the small fused kernels. They run only in eager mode, on tensors that have real memory."""
    if torch.compiler.is_compiling() or not trains_on_cpu(*tensors):
        return False
    return all(type(tensor) in (Tensor, torch.nn.Parameter) and tensor.numel() for tensor in tensors)


def decodes_batch_on_cpu(x: Tensor, *others: Tensor) -> bool:
    """Whether x [B, 1, ...] is in a compiled step for several rows, and the CPU kernels may run.

    Inductor's code runs on one thread when such a step is replayed, and our kernels on all of them.
    """
    is_batch = torch.compiler.is_compiling() and x.ndim > 2 and x.shape[1] == 1 and x.shape[0] > 1
    return is_batch and fits_cpu_kernels(x, *others)


def fits_gpu_kernels(x: Tensor, *others: Tensor) -> bool:
    """Whether the Triton kernels for inference may run: they take activations `x` of up to 32 bits."""
    return _suits_gpu(x, *others) and _is_plain_inference(x, *others)


def trains_on_gpu(*tensors: Tensor) -> bool:
    """Whether gradients are being recorded, and the Triton kernels with a backward pass may run."""
    return is_plain_training(*tensors) and _suits_gpu(*tensors)


def _suits_cpu(x: Tensor, *others: Tensor) -> bool:
    if not SUPPORTED or _mode.reference or _mode.gpu or is_deferred() or x.dtype != torch.float32:
        return False
    return all(tensor.is_cpu and tensor.dtype in _STORAGE for tensor in (x, *others))


def _suits_gpu(x: Tensor, *others: Tensor) -> bool:
    if not (_mode.gpu or (x.is_cuda and supports(x.device))) or _mode.reference or not x.is_floating_point():
        return False
    return all(tensor.device == x.device and tensor.dtype in _STORAGE for tensor in (x, *others))


def _is_plain_inference(*tensors: Tensor) -> bool:
    return not (torch.compiler.is_exporting() or _records(*tensors))


def is_plain_training(*tensors: Tensor) -> bool:
    """Whether ordinary autograd records gradients: not an export, nor a transform of `torch.func`."""
    return _records(*tensors) and not (torch.compiler.is_exporting() or functorch_is_active())


def _records(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def needs_fixed_shapes(x: Tensor) -> bool:
    """Whether no shape may depend on a tensor's values: in a traced graph, or while a CUDA graph is captured."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def activation_dtype(weights: torch.dtype, device: torch.device) -> torch.dtype:
    """On a CPU, 16 bits save memory traffic but not arithmetic, so only weights, keys and values use them."""
    return torch.promote_types(weights, torch.float32) if device.type == "cpu" else weights


def autocast_input(x: Tensor) -> Tensor:
    """The input of a product, in autocast's dtype if that is on. Weights of that dtype then need no copy."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def upcast(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x if x.dtype == torch.float64 else x.float()
