"""Recording a step's kernel launches, and replaying them in one call: on a CPU, what a CUDA graph is on a GPU.

Our kernels and Inductor's are replayed by address, without Python. Any other torch op is replayed through Python,
between runs of those.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from blockloom.blocks.cpu import ops as cpu
from blockloom.blocks.cpu import runtime
from blockloom.blocks.cpu.target import WORDS

from .tape import Call, Memory, Tape

_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_active = threading.local()


class Recording(TorchDispatchMode):
    """Runs `step` once. Calling the recording does the same work again, and leaves it in the same `result`."""

    needs_check = True  # code that bypasses both the dispatcher and our launches goes unseen

    def __init__(self, step: Callable[[], Any]) -> None:
        super().__init__()
        self.is_static = True
        self._calls: list[Any] = []
        self._memory = Memory()
        _active.recording = self
        try:
            with self, runtime.observe(self._add_native):
                self.result = step()
        finally:
            _active.recording = None
        self._storages = self._memory.settle()
        self.steps: list[Callable[[], Any]] = []  # what a replay calls from Python
        for native, group in groupby(self._calls, lambda call: isinstance(call, Call)):
            calls = list(group)
            self.steps += [Tape(calls)] if native else calls

    def __call__(self) -> None:
        for step in self.steps:
            step()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        run = partial(op, *arguments, **named or {})
        result = run()
        if op.namespace != cpu.NAMESPACE and not op.is_view and "empty" not in op.__name__:
            self._calls.append(partial(_repeat, run, tree_leaves(result)))
            indexes = op is torch.ops.aten.index.Tensor and all(
                i is None or i.dtype == torch.int64 for i in arguments[1]
            )
            self.is_static &= indexes or _DATA_DEPENDENT.isdisjoint(op.tags)
        return result

    def _add_native(self, address: int, parts: int | None, arguments: Sequence[runtime.Argument]) -> None:
        self._calls.append(Call(address, parts, self._memory.describe(arguments)))

    def _add_inductor(self, kernel: Any, arguments: Sequence[Any]) -> None:
        function = getattr(ctypes.CDLL(kernel.__self__.__file__), "kernel", None)
        if function and len(arguments) < WORDS and all(isinstance(item, Tensor | int) for item in arguments):
            self._add_native(ctypes.cast(function, ctypes.c_void_p).value or 0, None, arguments)
        else:
            self._calls.append(partial(kernel, *arguments))


def _repeat(run: Callable[[], Any], recorded: list[Any]) -> None:
    """Run an op again, and leave its results where the calls after it will look."""
    for old, new in zip(recorded, tree_leaves(run()), strict=True):
        if isinstance(old, Tensor) and old is not new:
            old.copy_(new)


@contextlib.contextmanager
def expose_kernels() -> Iterator[None]:
    """Let recordings see the C++ kernels of the code that Inductor loads meanwhile. They bypass torch's dispatcher."""
    from torch._inductor.codecache import PyCodeCache

    known = len(PyCodeCache.modules)
    yield
    for module in PyCodeCache.modules[known:]:
        for name, value in list(vars(module).items()):
            if name.startswith("cpp_") and hasattr(value, "__self__"):
                setattr(module, name, partial(_call_inductor, value))


def _call_inductor(kernel: Any, *arguments: Any) -> None:
    kernel(*arguments)
    if (recording := getattr(_active, "recording", None)) is not None:
        recording._add_inductor(kernel, arguments)
