"""Huge pages for large CPU tensors, on Linux: one page fault, and one entry of the TLB, then covers 2 MiB."""

import ctypes
import math
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_SMALLEST, _SLAB = 2**15, 2**26  # bytes
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def empty_weight(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory for weights, all of which each decode step reads. Small matrices share their huge pages."""
    if not _suits_huge_pages(shape, dtype, device):
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return _mapped(shape, dtype)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.zeros`, in huge pages. Linux supplies each page, zeroed, only when it is first used."""
    is_traced = torch.compiler.is_compiling() or type(torch.empty(0)) is not Tensor  # a fake tensor has no memory
    if is_traced or not _suits_huge_pages(shape, dtype, device):
        return torch.zeros(shape, dtype=dtype, device=device)
    return _mapped(shape, dtype)


def _suits_huge_pages(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    return _HAS_HUGE_PAGES and device.type == "cpu" and math.prod(shape) * dtype.itemsize >= _SMALLEST


def _mapped(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory that nothing has used before, and so holds zeros."""
    size = math.prod(shape) * dtype.itemsize
    memory = _slabs.take(size) if size <= _SLAB // 4 else _Slabs(size).take(size)
    return torch.frombuffer(memory, dtype=dtype).view(tuple(shape)).detach()


class _Slabs(threading.local):
    """Hands out consecutive pieces of a mapping, and starts another when that is full. A piece is never used again."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.start, self.end = capacity, 0, 0

    def take(self, size: int) -> memoryview:
        if self.start + size > self.end:
            self.slab = mmap.mmap(-1, self.capacity + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            self.start = -with_huge_pages(torch.frombuffer(self.slab, dtype=torch.uint8)).data_ptr() % _HUGE_PAGE
            self.end = self.start + self.capacity
        piece, pages = memoryview(self.slab)[self.start : self.start + size], -(-size // mmap.PAGESIZE)
        release = partial(self.slab.madvise, mmap.MADV_DONTNEED, self.start, pages * mmap.PAGESIZE)
        weakref.finalize(piece, release).atexit = False
        self.start += pages * mmap.PAGESIZE
        return piece


_slabs = _Slabs(_SLAB)


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages under a new dense tensor that is about to be filled, and return it."""
    if _HAS_HUGE_PAGES and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        if size := (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE:
            _madvise()(tensor.data_ptr() + skipped, size, mmap.MADV_HUGEPAGE)  # a refusal only costs time
    return tensor


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
