"""Capturing a step as a CUDA graph."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraph:
    """Runs `step` once to warm up, and captures it. Calling the graph does the work again, into the same `result`."""

    is_static = True  # or the capture would have failed
    needs_check = False
    stream: torch.cuda.Stream
    graph: torch.cuda.CUDAGraph

    def __init__(self, step: Callable[[], Tensor], device: torch.device, others: "weakref.WeakSet[CudaGraph]") -> None:
        """It shares the memory pool of `others`, and joins them. Only one of them runs at a time."""
        self.device, self.graph = device, torch.cuda.CUDAGraph()
        neighbour = next(iter(others), None)  # a pool ends with its last graph, so one is held until this has joined
        with torch.cuda.device(device):
            stream = self.stream = neighbour.stream if neighbour else torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries set up their workspaces for each stream
                step()
            pool = neighbour.graph.pool() if neighbour else None
            with torch.cuda.graph(self.graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self.result = step()
            torch.cuda.current_stream().wait_stream(stream)
        others.add(self)

    def __call__(self) -> None:
        with torch.cuda.device(self.device):
            self.graph.replay()
