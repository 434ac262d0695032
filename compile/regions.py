"""Compiling a model a region at a time, so that layers with the same block share one graph.

Every region is one full graph. Rows, tokens and cache length are symbolic in it, except that one row and one token
each get graphs of their own. So a region has at most four graphs, whatever requests come. A graph is traced
once, and then runs from its stored form, in this process and in later ones.
"""

import threading
import time
import types
import warnings
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from blockloom.blocks import torch_internals
from blockloom.blocks.cpu.deferral import deferring_kernels
from blockloom.blocks.gpu.runtime import missing_requirement
from blockloom.blocks.torch_internals import InductorCall, Trace
from blockloom.blocks.torch_internals import has_compiler as has_compiler
from blockloom.common.errors import BackendError, InputError
from blockloom.common.progress import Progress
from blockloom.graphs.model import Model

from .failures import failure_message
from .fusion import GPU_DECODE_OPTIONS, fuse_residuals
from .guards import Locals
from .inductor_cache import with_cache
from .payback import Payback
from .recording import expose_kernels
from .stored_graphs import GraphStore, Result, StoredGraph, storable_trace
from .tensorrt import check_tensorrt

BACKENDS = ("auto", "inductor", "eager", "tensorrt")
NO_COMPILER = "no C++ compiler was found; for the fast path install g++ or clang++, or name one in the CXX variable"

Profiler = Callable[[str, Callable[[], None]], None]
"""Is given a region's label and a function that runs the region, which it must call."""
Varying = Iterable[tuple[Tensor, Iterable[int]]]
"""The arguments of a call whose sizes vary, each with the axes that do."""

_OPTIONS = {"size_asserts": False, "alignment_asserts": False}  # Dynamo's guards have checked the same already
_ONE_TOKEN = {"cpp.threads": 1}  # a replay cannot share Inductor's code out
_MANY_TOKENS = {"cpp.dynamic_threads": True}  # or the first prompt's length would decide whether to use threads


def check_backend(backend: str, device: torch.device) -> None:
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend == "tensorrt":
        check_tensorrt(device)
    if backend == "inductor" and not has_compiler():
        raise BackendError(f'{NO_COMPILER}. backend="eager" needs none')
    if backend == "inductor" and device.type == "cuda" and (missing := missing_requirement()):
        raise BackendError(f'{missing}. backend="eager" works as it is')


def structure(*modules: nn.Module | None) -> Hashable:
    """What a graph depends on in these modules, besides the spec that they were built from."""
    parts = [part for module in modules if module is not None for part in module.modules()]
    tensors = chain.from_iterable(chain(part.parameters(False), part.buffers(False)) for part in parts)
    return tuple(map(type, parts)), tuple((t.shape, t.stride(), t.dtype, t.device) for t in tensors)


def at_full_speed(backend: str) -> str:
    """The backend for a job that times or checks compiled code, and so cannot wait for it to pay."""
    return "inductor" if backend == "auto" else backend


class Compiler:
    """What one engine's regions share."""

    def __init__(self, backend: str, progress: Progress) -> None:
        self.backend, self.progress = backend, progress
        self.seconds = 0.0  # spent compiling graphs, or loading them
        self.profiler: Profiler | None = None
        self.payback: Payback | None = None  # decides when to compile; None compiles everything at once
        self.defers_kernels = False  # whether uncompiled code may do without kernels that are not compiled yet
        self.has_given_up = False  # compiling has failed, and the backend allows going on without it
        self.uncompiled_calls = 0
        self.ran_compiled = False  # whether the latest call did

    def adapt_to(self, model: Model) -> str:
        """Returns the backend that the model needs. On a GPU, and among ranks that must agree, `auto` does not wait."""
        is_on_one_cpu = model.shard.ranks == 1 and all(place.type == "cpu" for place in model.device_map.values())
        backend = self.backend if is_on_one_cpu else at_full_speed(self.backend)
        self.payback = (self.payback or Payback()) if backend == "auto" else None
        self.defers_kernels = backend == "auto"
        return backend

    @property
    def uses_inductor(self) -> bool:
        return self.backend in ("auto", "inductor")


class Region:
    """A function of a module, run as it is or through the graphs that all regions with the same `key` share."""

    def __init__(self, compiler: Compiler, label: str, function: Callable[..., Result], key: Hashable) -> None:
        self.compiler, self.label, self.function, self.key = compiler, label, function, key
        self._graphs: dict[_Case, _Graph] = {}
        self._traced: set[_Case] = set()  # the cases that have run through Dynamo
        self._fits: dict[tuple[StoredGraph, object], bool] = {}  # whether a stored graph's guards hold for a module

    def __call__(self, rows: int, tokens: int, varying: Varying, *arguments: object) -> Result:
        """The first of the `arguments` is the module."""
        if self.compiler.profiler is None:
            return self._run(rows, tokens, varying, arguments)
        results = []
        self.compiler.profiler(self.label, lambda: results.append(self._run(rows, tokens, varying, arguments)))
        return results[0]

    def _run(self, rows: int, tokens: int, varying: Varying, arguments: tuple[object, ...]) -> Result:
        compiler = self.compiler
        result = self._run_compiled(rows, tokens, varying, arguments) if compiler.uses_inductor else None
        compiler.ran_compiled = result is not None
        if result is not None:
            return result
        compiler.uncompiled_calls += 1
        with deferring_kernels(compiler.defers_kernels):
            return self.function(*arguments)

    def _run_compiled(self, rows: int, tokens: int, varying: Varying, arguments: tuple[object, ...]) -> Result | None:
        """None if no graph is stored, and it is too early to compile one."""
        compiler, case = self.compiler, _Case(rows == 1, tokens == 1, torch.get_num_threads())
        if case not in self._graphs:
            start = time.perf_counter()
            self._graphs[case] = _shared_graph(self.function, self.key, case)
            compiler.seconds += time.perf_counter() - start if self._graphs[case].store.graphs else 0
        graph, local = self._graphs[case], dict(zip(self.function.__code__.co_varnames, arguments, strict=False))
        for stored in graph.store.graphs:
            if (stored, arguments[0]) not in self._fits:
                self._fits[stored, arguments[0]] = stored.guards.fits_module(local)
            if self._fits[stored, arguments[0]] and stored.guards.fits_call(local):
                return stored(local)

        if compiler.payback is None:
            return self._run_traced(case, varying, local)
        if compiler.has_given_up or not compiler.payback.is_due(case, self.label, rows * tokens):
            return None
        try:
            check_backend("inductor", torch.device("cpu"))
            return self._run_traced(case, varying, local)
        except BackendError as error:
            compiler.has_given_up = True
            warnings.warn(f"The engine goes on uncompiled, and more slowly: {error}", stacklevel=1)
            return None

    def _run_traced(self, case: "_Case", varying: Varying, local: Locals) -> Result:
        for tensor, axes in varying:  # every time, since `torch.compiler.reset` may make any call the first
            for axis in axes:
                if tensor.shape[axis] > 1:
                    torch_internals.mark_dynamic(tensor, axis)
        graph, start = self._graphs[case], time.perf_counter()
        if case not in self._traced:
            if not graph.compilations:
                self.compiler.progress(f"Compiling {self.label} for {'decode' if case.one_token else 'prefill'}")
            elif graph.compilations > 3:  # engines differ in what the key misses: stay clear of Dynamo's limit
                graph = self._graphs[case] = _Graph(self.function, case, graph.store)
        runs, compilations = graph.runs, graph.compilations
        try:
            result = graph.run(local)
        except torch_internals.compile_error() as error:
            reason = failure_message(error)
            raise BackendError(f'{self.label} did not compile ({reason}); backend="eager" runs it as it is') from error
        if graph.runs == runs and case not in self._traced:  # it has run all the same, so it must not run again
            if self.compiler.payback is None:
                raise BackendError(
                    'torch.compile is switched off in this process; switch it on, or use backend="eager"'
                )
            self.compiler.has_given_up = True
            self.compiler.uncompiled_calls += 1
        self._traced.add(case)
        if graph.compilations > compilations:
            self.compiler.seconds += time.perf_counter() - start
        return result


class _Case(NamedTuple):
    one_row: bool
    one_token: bool
    threads: int


class _Graph:
    """A function under `torch.compile`. What that compiles goes to the `store`."""

    def __init__(self, function: Callable[..., Result], case: _Case, store: GraphStore) -> None:
        self.function, self.store, self.one_token = function, store, case.one_token
        # Naming the threads puts them in the key of Inductor's cache. Its code for one thread is wrong on more.
        self.options = _OPTIONS | {"cpp.threads": case.threads} | (_ONE_TOKEN if case.one_token else _MANY_TOKENS)
        self.compilations = self.runs = 0
        self._first_runs: dict[int, tuple[Trace, InductorCall | None]] = {}  # by thread

    def run(self, local: Locals) -> Result:
        try:
            result = self._compiled(*local.values())
        finally:
            first_run = self._first_runs.pop(threading.get_ident(), None)
        if first_run is not None:
            self.store.add(*first_run, local, result)
        return result

    @cached_property
    def _compiled(self) -> Callable[..., Result]:
        # Dynamo stops after eight graphs for one code object, so each graph gets a code object of its own.
        private = types.FunctionType(self.function.__code__.replace(), self.function.__globals__)
        return torch.compile(private, fullgraph=True, dynamic=False, backend=self._inductor)

    def _inductor(self, graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        options = self.options
        fuse_residuals(graph)
        if self.one_token and any(isinstance(x, Tensor) and x.is_cuda for x in inputs):
            options = options | GPU_DECODE_OPTIONS
        try:
            with expose_kernels():
                compiled = with_cache(lambda: torch_internals.inductor_compile(graph, inputs, options))
        except BaseException:  # Ctrl-C kills the C++ compiler too, and Inductor would remember that as a failure
            torch_internals.clear_inductor_memory()
            raise
        self.compilations += 1
        unstored = storable_trace(graph, inputs)

        def run(*arguments: object) -> object:
            nonlocal unstored
            self.runs += 1
            if (trace := unstored) is None:
                return compiled(*arguments)
            unstored = None
            with torch_internals.inductor_calls() as calls:
                outputs = compiled(*arguments)
            self._first_runs[threading.get_ident()] = trace, calls[0] if len(calls) == 1 else None
            return outputs

        return run


@lru_cache(maxsize=512)
def _shared_graph(function: Callable[..., Result], key: Hashable, case: _Case) -> _Graph:
    return _Graph(function, case, GraphStore(function, (key, case)))
