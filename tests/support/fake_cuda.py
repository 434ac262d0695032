"""A stand-in for the streams and graphs of `torch.cuda`, on CPU tensors, with the habits that make them hard to use.

A capture records ops and leaves all older tensors as they were. Reading a value spoils it. A spoilt capture cannot be
ended, which leaves the stream, the allocator and the random generator as they were during it. Destroying a graph frees
the cuBLAS workspace of its stream.
"""

import gc
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PRODUCTS = {"mm", "addmm", "bmm"}


class Stream:
    def wait_stream(self, other):
        pass


class Workspace:
    def __init__(self, in_pool):
        self.in_pool, self.is_freed = in_pool, False


class Generator:
    is_capturing = False

    def clone_state(self):
        return Generator()

    def graphsafe_set_state(self, state):
        self.is_capturing = state.is_capturing


class FakeCuda(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.current = self.default = Stream()
        self.generator, self.workspaces, self.capturing, self.filling = Generator(), {}, None, None
        self.graphs, self.captures, self.replays = weakref.WeakSet(), 0, 0

    @contextmanager
    def installed(self):
        names = {
            "CUDAGraph": lambda: Graph(self),
            "Stream": Stream,
            "current_device": lambda: 0,
            "current_stream": lambda: self.current,
            "default_generators": (self.generator,),
            "device": lambda device: nullcontext(),
            "graph": self.capture,
            "graph_pool_handle": object,
            "stream": self.stream,
        }
        private = {"_cuda_clearCublasWorkspaces": self.clear_workspaces, "_cuda_endAllocateToPool": self.stop_filling}
        with mock.patch.multiple(torch.cuda, **names), mock.patch.multiple(torch._C, create=True, **private), self:
            yield self

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def clear_workspaces(self, only=None):
        for stream in [stream for stream in self.workspaces if only in (None, stream)]:
            self.workspaces.pop(stream).is_freed = True

    def stop_filling(self, device, pool):
        if self.filling is not pool:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.filling = None

    @contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        assert self.filling is None, "an earlier capture never ended"
        previous, self.current = self.current, stream
        graph.pool, graph.stream = pool, stream
        self.capturing, self.filling, self.generator.is_capturing = graph, pool, True
        self.captures += 1
        try:
            with ExitStack() as patches:
                patches.enter_context(
                    mock.patch.object(torch.compiler, "is_compiling", return_value=True)
                )  # fixed shapes
                for name in ("tolist", "numpy"):
                    patches.enter_context(mock.patch.object(torch.Tensor, name, lambda _, name=name: self.spoil(name)))
                yield
        finally:
            self.capturing = None
            for tensor, before in reversed(graph.undo):
                tensor.copy_(before)
            graph.undo.clear()
            if graph.is_spoilt:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            self.current, self.filling, self.generator.is_capturing = previous, None, False

    def spoil(self, cause):
        self.capturing.is_spoilt = True
        raise RuntimeError(f"CUDA error: {cause} is not permitted when stream is capturing")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        graph, kwargs = self.capturing, kwargs or {}
        if op.overloadpacket.__name__ in _PRODUCTS:
            workspace = self.workspaces.setdefault(self.current, Workspace(in_pool=graph is not None))
            if graph is not None:
                graph.workspace = workspace
        if graph is None:
            return op(*args, **kwargs)
        assert not gc.isenabled(), "the collector could destroy a graph during this capture"
        if torch.Tag.data_dependent_output in op.tags or op.overloadpacket in (
            torch.ops.aten.nonzero,
            torch.ops.aten.bincount,
        ):
            self.spoil(op)
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        written = [given[a.name] for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        graph.undo += [(tensor, tensor.clone()) for tensor in tree_leaves(written)]
        result = op(*args, **kwargs)
        if not op.is_view:
            graph.ops.append((op, args, kwargs, result))
        return result


class Graph:
    def __init__(self, cuda):
        self.cuda, self.ops, self.undo = cuda, [], []
        self.is_spoilt, self.workspace, self.stream = False, None, None
        cuda.graphs.add(self)

    def replay(self):
        assert not self.is_spoilt
        assert not self.workspace or self.workspace.in_pool or not self.workspace.is_freed, "its workspace is gone"
        self.cuda.replays += 1
        for op, args, kwargs, result in self.ops:
            for target, value in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)

    def __del__(self):
        if self.stream is not None:
            self.cuda.clear_workspaces(self.stream)
