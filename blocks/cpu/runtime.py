"""Loading kernels, from disk or by compiling them, and launching them on torch's threads.

A kernel is a Numba function `kernel(part, parts, *arguments)` that does one share of the work. Tensors reach it as
typed pointers, and it is compiled once for each combination of their dtypes.
"""

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import llvmlite.binding as llvm
import torch
from torch import Tensor

from ..torch_internals import parallel_for
from .deferral import skips_launch
from .kernel_cache import ArgumentType, Signature, object_code
from .target import CLAIM_WORDS, ENTRY, target_machine

Argument = Tensor | int
Observer = Callable[[int, int, Sequence[Argument]], None]
"""Called for each launch with the address of the entry point, the parts, and the arguments."""


class Claims(int):
    """A first argument that gives a kernel the zeroed counters of `helping.py`. They belong to that one launch."""


CLAIMS = Claims()


class _Loaded(NamedTuple):
    address: int
    entry: Callable[..., None]
    engine: llvm.ExecutionEngine  # owns the memory that holds the code


_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_loaded: dict[Signature, _Loaded] = {}
_loading = threading.RLock()
_watch = threading.local()

_OMP_PAUSE_SOFT = 1


def launch(kernel: str, parts: int, *arguments: Argument) -> None:
    """Run the kernel `module:function` in `parts` shares. Modules are relative to this package."""
    bind(kernel, parts, *arguments)()


def bind(kernel: str, parts: int, *arguments: Argument) -> Callable[[], None]:
    """A launch, ready to be made any number of times."""
    types = tuple([a.dtype if isinstance(a, Tensor) else torch.int64 if a is CLAIMS else int for a in arguments])
    loaded = _loaded.get((kernel, types))
    if skips_launch((kernel, types), loaded is not None):
        return lambda: None
    address, entry, _ = loaded or _load(kernel, types)
    block = pack(parts, arguments)

    def run() -> None:
        if observer := getattr(_watch, "observer", None):
            observer(address, parts, arguments)
        if parts == 1:
            entry(0, 1, block)
        else:
            parallel_for()(0, parts, 1, address, block)

    return run


def pack(parts: int, arguments: Sequence[Argument]) -> "ctypes.Array[ctypes.c_int64]":
    """The block of words that an entry point reads."""
    words = [argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in arguments]
    has_claims = bool(arguments) and arguments[0] is CLAIMS
    block = (ctypes.c_int64 * (len(words) + 1 + has_claims * (parts + 1) * CLAIM_WORDS))(parts, *words)
    if has_claims:  # they follow the arguments, past a gap
        block[1] = ctypes.addressof(block) + 8 * (len(words) + CLAIM_WORDS)
    return block


def float_bits(value: float) -> int:
    """Kernels take only integers and pointers, so a float32 travels as its bits."""
    return int.from_bytes(struct.pack("<f", value), "little")


def parts_for(work: int, grain: int) -> int:
    """Into how many shares to split `work`, so that each is at least `grain` and has a thread of its own."""
    return max(1, min(torch.get_num_threads(), work // grain))


@contextlib.contextmanager
def observe(observer: Observer) -> Iterator[None]:
    """Tell `observer` of this thread's launches."""
    _watch.observer = observer
    try:
        yield
    finally:
        _watch.observer = None


def _load(kernel: str, types: tuple[ArgumentType, ...]) -> _Loaded:
    with _loading:
        if (kernel, types) not in _loaded:
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(object_code(kernel, types)))
            engine.finalize_object()
            address = engine.get_function_address(ENTRY)
            _loaded[kernel, types] = _Loaded(address, _Entry(address), engine)
        return _loaded[kernel, types]


def _before_fork() -> None:
    """A child has only the thread that forked, so it must not inherit anything that waits for the others.

    Taking the lock lets a compilation finish, which frees Numba's and LLVM's locks too. Pausing GNU OpenMP ends the
    forking thread's workers, and each process starts new ones when it next needs them.
    """
    _loading.acquire()
    with contextlib.suppress(OSError):  # torch uses another OpenMP, which looks after forks itself
        ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_loading.release, after_in_child=_loading.release)
