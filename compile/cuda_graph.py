"""Capturing a step as a CUDA graph."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from blockloom.blocks import torch_internals

from .failures import causes, failure_message

_capture_lock = threading.Lock()  # torch allows one capture at a time in a process


class CudaGraph:
    """Runs `step` once to warm up, and captures it. Calling the graph does the work again, into the same `result`.

    If the capture fails, `is_static` is false, and the graph must not be called.
    """

    needs_check = False
    stream: torch.cuda.Stream
    pool: torch_internals.GraphPool

    def __init__(self, step: Callable[[], Tensor], device: torch.device, others: "weakref.WeakSet[CudaGraph]") -> None:
        """It shares the memory pool of `others`, and joins them. Only one of them runs at a time."""
        self.device, self.graph, self.is_static = device, torch.cuda.CUDAGraph(), False
        neighbour = next(iter(others), None)  # a pool ends with its last graph, so one is held until this has joined
        with _capture_lock, torch.cuda.device(device):
            self.stream = neighbour.stream if neighbour else torch.cuda.Stream()
            self.pool = neighbour.pool if neighbour else torch.cuda.graph_pool_handle()
            with _running_on(self.stream):
                self.result = step()
                try:
                    self._capture(step)
                except RuntimeError as error:
                    *_, first = causes(error)  # ending a spoilt capture fails too, with a vaguer message
                    warnings.warn(f"a CUDA graph could not be captured ({failure_message(first)})", stacklevel=2)
                    others.clear()  # later graphs start a new pool and stream
                    return
        self.is_static = True
        others.add(self)

    def _capture(self, step: Callable[[], Tensor]) -> None:
        capture = torch.cuda.graph(self.graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local")
        try:
            with _collector_paused(), _private_cublas_workspace(), capture:
                self.result = step()
        except BaseException:
            _leave_failed_capture(self.pool)
            raise

    def __call__(self) -> None:
        with torch.cuda.device(self.device):
            self.graph.replay()


@contextmanager
def _running_on(stream: torch.cuda.Stream) -> Iterator[None]:
    """Work on another stream, in order with the current one. A failed capture would not switch back by itself."""
    current = torch.cuda.current_stream()
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Python's collector might destroy an old graph in the middle of a capture, which spoils the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _private_cublas_workspace() -> Iterator[None]:
    """Make cuBLAS take its workspace from the graph's own pool, and forget it afterwards.

    Otherwise the graphs of a stream share a workspace outside the pool, and destroying any of them frees it.
    """
    torch_internals.clear_cublas_workspaces()
    try:
        yield
    finally:
        torch_internals.clear_cublas_workspaces()


def _leave_failed_capture(pool: torch_internals.GraphPool) -> None:
    """When a capture cannot be ended, torch's allocator and random generator go on as if it were under way."""
    index = torch.cuda.current_device()
    with suppress(RuntimeError):  # it was ended after all
        torch_internals.stop_allocating_to_pool(index, pool)
    generator = torch.cuda.default_generators[index]
    generator.graphsafe_set_state(generator.clone_state())
