"""Recording a step's kernel launches, and replaying them in one call: on a CPU, what a CUDA graph is on a GPU.

The step must read and write fixed tensors, and take the same course whatever they hold. Our kernels and Inductor's
are replayed by address, without Python. Any other torch op is replayed through Python, between runs of those.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from blockloom.blocks.cpu import ops as cpu
from blockloom.blocks.cpu import runtime

WORDS = 32  # in each call on a tape: the function's address, then its arguments

_active = threading.local()


class _Tape:
    """A run of native calls, grouped into tickets. Threads draw tickets in order, and wait for those before its step."""

    def __init__(self) -> None:
        self.calls: list[list[int]] = []
        self.tickets: list[list[int]] = []  # first call, end call, and the tickets that must be done first
        self.threads, self.serial = 1, False

    def add(self, calls: Sequence[Sequence[int]]) -> None:
        """Append a step whose calls may run at the same time."""
        gate = len(self.tickets)
        for call in calls:
            self.calls.append([*call, *[0] * (WORDS - len(call))])
            if len(calls) == 1 and self.serial:
                self.tickets[-1][1] += 1  # no other thread need know when one serial call follows another
            else:
                self.tickets.append([len(self.calls) - 1, len(self.calls), gate])
        self.threads, self.serial = max(self.threads, len(calls)), len(calls) == 1

    def seal(self) -> Callable[[], None]:
        calls, tickets = (torch.tensor(table, dtype=torch.int64, device="cpu") for table in (self.calls, self.tickets))
        counters = calls.new_zeros(32)
        return runtime.bind(f"{__package__}.replay_kernel:play", self.threads, calls, tickets, len(tickets), counters)


class Recording(TorchDispatchMode):
    """Runs `step` once. Calling the recording does the same work again, on the same memory."""

    def __init__(self, step: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps: list[Any] = []
        self._memory: list[Any] = []  # whatever the calls point into
        _active.recording = self
        try:
            with self, runtime.observe(self._add_launch):
                step()
        finally:
            _active.recording = None
        self._steps = [step.seal() if isinstance(step, _Tape) else step for step in self._steps]

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def __len__(self) -> int:
        """The calls from Python that one replay makes."""
        return len(self._steps)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        run = partial(op, *arguments, **named or {})
        result = run()
        if op.namespace != cpu.NAMESPACE and not op.is_view and "empty" not in op.__name__:
            self._steps.append(partial(_repeat, run, tree_leaves(result)))
        return result

    def _add_launch(self, address: int, parts: int, arguments: Sequence[runtime.Argument]) -> None:
        block = runtime.pack(parts, arguments)
        self._add_native(
            [[address, part, part + 1, ctypes.addressof(block)] for part in range(parts)], block, arguments
        )

    def _add_inductor(self, kernel: Any, arguments: Sequence[Any]) -> None:
        library = ctypes.CDLL(kernel.__self__.__file__)
        if (
            len(arguments) < WORDS
            and hasattr(library, "kernel")
            and all(isinstance(a, Tensor | int) for a in arguments)
        ):
            address = ctypes.cast(library.kernel, ctypes.c_void_p).value or 0
            self._add_native([[address, *runtime.pack(0, arguments)[1:]]], library, arguments)
        else:
            self._steps.append(partial(kernel, *arguments))

    def _add_native(self, calls: list[list[int]], *memory: Any) -> None:
        if not self._steps or not isinstance(self._steps[-1], _Tape):
            self._steps.append(_Tape())
        self._steps[-1].add(calls)
        self._memory.append(memory)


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
