"""Recording a step's kernel launches, and replaying them in one call: on a CPU, what a CUDA graph is on a GPU.

Our kernels and Inductor's are replayed by address, without Python. Any other torch op is replayed through Python,
between runs of those.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import cast

import torch
from torch import Tensor

from blockloom.blocks import torch_internals
from blockloom.blocks.cpu import ops as cpu
from blockloom.blocks.cpu import runtime
from blockloom.blocks.cpu.target import WORDS
from blockloom.blocks.torch_internals import Op, OpObserver, tree_leaves

from .tape import Call, Memory, Tape

_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_active = threading.local()


class Recording(OpObserver):
    """Runs `step` once. Calling the recording does the same work again, and leaves it in the same `result`."""

    needs_check = True  # code that bypasses both the dispatcher and our launches goes unseen

    def __init__(self, step: Callable[[], Tensor]) -> None:
        super().__init__()
        self.is_static = True
        self._calls: list[Call | Callable[[], object]] = []
        self._memory = Memory()
        _active.recording = self
        try:
            with self, runtime.observe(self._add_native):
                self.result = step()
        finally:
            _active.recording = None
        self._storages = self._memory.allocate_temporaries()
        self.steps: list[Callable[[], object]] = []  # what a replay calls from Python
        for native, group in groupby(self._calls, lambda call: isinstance(call, Call)):
            if native:
                self.steps.append(Tape(cast(Iterator[Call], group)))
            else:
                self.steps += cast(Iterator[Callable[[], object]], group)

    def __call__(self) -> None:
        for step in self.steps:
            step()

    def observe(self, op: Op, arguments: Sequence[object], named: Mapping[str, object]) -> object:
        run = partial(op, *arguments, **named)
        result = run()
        if op.namespace != cpu.NAMESPACE and not op.is_view and "empty" not in op.__name__:
            self._calls.append(partial(_repeat, run, tree_leaves(result)))
            if _depends_on_values(op, arguments):
                self.is_static = False
        return result

    def _add_native(self, address: int, parts: int | None, arguments: Sequence[runtime.Argument]) -> None:
        self._calls.append(Call(address, parts, self._memory.describe(arguments)))

    def _add_inductor(self, kernel: Callable[..., None], arguments: Sequence[object]) -> None:
        address = torch_internals.inductor_kernel_address(kernel)
        if address and len(arguments) < WORDS and all(isinstance(item, Tensor | int) for item in arguments):
            self._add_native(address, None, cast(Sequence[runtime.Argument], arguments))
            return
        if not torch_internals.is_tested_release():
            warnings.warn(
                f"Blockloom has not been tested with torch {torch.__version__}, so it calls Inductor's kernels through "
                f"Python, which is safe but slower. It is tested with {' and '.join(torch_internals.TESTED_RELEASES)}",
                stacklevel=1,
            )
        self._calls.append(partial(kernel, *arguments))


def _depends_on_values(op: Op, arguments: Sequence[object]) -> bool:
    """Whether the op gives Python a tensor's value, or its result's shape follows one."""
    if op is torch.ops.aten.index.Tensor:  # tagged so for the sake of boolean masks
        return any(index is not None and index.dtype != torch.int64 for index in cast(list[Tensor], arguments[1]))
    return not _DATA_DEPENDENT.isdisjoint(op.tags)


def _repeat(run: Callable[[], object], recorded: list[object]) -> None:
    """Run an op again, and leave its results where the calls after it will look."""
    for old, new in zip(recorded, tree_leaves(run()), strict=True):
        if isinstance(old, Tensor) and old is not new:
            old.copy_(new)


@contextlib.contextmanager
def expose_kernels() -> Iterator[None]:
    """Let recordings see the C++ kernels of the code that Inductor loads meanwhile. They bypass torch's dispatcher."""
    known = set(torch_internals.inductor_modules())
    yield
    for module in torch_internals.inductor_modules():
        if module not in known:
            for name, kernel in torch_internals.inductor_kernels(module).items():
                setattr(module, name, exposed(kernel))


def exposed(kernel: Callable[..., None]) -> Callable[..., None]:
    """One of Inductor's kernels, in a form that recordings see."""
    return partial(_call_inductor, kernel)


def unexposed(value: object) -> object:
    """The kernel that `exposed` was given. Any other value stays as it is."""
    return value.args[0] if isinstance(value, partial) and value.func is _call_inductor else value


def _call_inductor(kernel: Callable[..., None], *arguments: object) -> None:
    kernel(*arguments)
    if (recording := getattr(_active, "recording", None)) is not None:
        recording._add_inductor(kernel, arguments)
