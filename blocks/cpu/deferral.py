"""Putting off a kernel's compilation for as long as torch's own ops cost less than the wait.

The kernels that a process has done without are compiled in the background once it ends, for the next one.
"""

import atexit
import functools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from torch import Tensor

from .background import compile_in_background
from .kernel_cache import Signature, is_cached

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _State(threading.local):
    def __init__(self) -> None:
        self.allowed = False
        self.on_trial = False  # the op that is running can start again in its portable form
        self.lacks_kernel = False  # it must do so
        self.portable = False  # it has done so


class _Deferred(Exception):
    pass


_state = _State()
_missing: set[Signature] = set()


@contextmanager
def deferring_kernels(allowed: bool) -> Iterator[None]:
    """Let this thread's ops put off their kernels. Never for code that is being traced or recorded."""
    previous, _state.allowed = _state.allowed, allowed
    try:
        yield
    finally:
        _state.allowed = previous


def deferrable(seconds: float = 1.5, most_values: float = 2**18) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Let an op do without kernels that are not compiled yet, until that has taken as many `seconds` as compiling does.

    The op must change none of its arguments before its last launch. Its portable form is used only for a first argument
    of up to `most_values`, since it may need much memory for more.
    """

    def decorate(op: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(op)
        def run(*arguments: _P.args, **named: _P.kwargs) -> _T:
            if not _state.allowed or _accounts[op].seconds > seconds or _size(arguments[0]) > most_values:
                return op(*arguments, **named)
            return _accounts[op].run(functools.partial(op, *arguments, **named), arguments)

        return run

    return decorate


class _Account:
    """How long one op has run in its portable form, and which of its calls lack a kernel."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.deferred: set[Hashable] = set()  # trying the kernels again at every call would be slow

    def run(self, call: Callable[[], _T], arguments: tuple[object, ...]) -> _T:
        _state.allowed = False  # any ops inside this one follow it
        try:
            if not self.deferred or _shapes(arguments) not in self.deferred:
                try:
                    _state.on_trial = True
                    result = call()
                    leave_if_deferred()
                    return result
                except _Deferred:
                    self.deferred.add(_shapes(arguments))
                finally:
                    _state.on_trial = _state.lacks_kernel = False
            _state.portable, start = True, time.thread_time()
            result = call()
            self.seconds += time.thread_time() - start
            return result
        finally:
            _state.allowed, _state.portable = True, False


_accounts: dict[object, _Account] = defaultdict(_Account)  # by op


def is_deferred() -> bool:
    """Whether the op that is running must do without CPU kernels."""
    return _state.portable


def skips_launch(signature: Signature, is_loaded: bool) -> bool:
    """Whether this kernel, or an earlier one of the same op, would have to compile, and that can wait.

    The op goes on without launching anything, so that we learn of all the kernels that it lacks.
    """
    if _state.on_trial and not is_loaded and not is_cached(*signature):
        if not _missing:
            atexit.register(compile_in_background, _missing)
        _missing.add(signature)
        _state.lacks_kernel = True
    return _state.lacks_kernel


def leave_if_deferred() -> None:
    """To be called between an op's launches and any use of their results."""
    if _state.lacks_kernel:
        raise _Deferred


def _size(x: object) -> float:
    """Of a tensor, or of a sequence of them."""
    if isinstance(x, Sequence):
        return sum(map(_size, x))
    return x.numel() if isinstance(x, Tensor) else math.inf


def _shapes(arguments: tuple[object, ...]) -> Hashable:
    return tuple([(x.shape, x.dtype) for x in arguments if isinstance(x, Tensor)])
