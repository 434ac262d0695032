"""Compiling a model a region at a time, so that layers with the same block share one graph.

Every region is one full graph. Rows, tokens and cache length are symbolic in it, except that one row and one token
each get graphs of their own. So a region has at most four graphs, whatever requests come.
"""

import time
import types
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from itertools import chain

import torch
from torch import Tensor, fx, nn

from blockloom.blocks import torch_internals
from blockloom.blocks.gpu.runtime import missing_requirement
from blockloom.blocks.torch_internals import has_compiler as has_compiler
from blockloom.common.errors import BackendError, InputError
from blockloom.common.progress import Progress

from .failures import failure_message
from .inductor_cache import with_cache
from .recording import expose_kernels
from .tensorrt import check_tensorrt

BACKENDS = ("inductor", "eager", "tensorrt")
NO_COMPILER = "no C++ compiler was found; for the fast path install g++ or clang++, or name one in the CXX variable"

Profiler = Callable[[str, Callable[[], None]], None]
"""Is given a region's label and a function that runs the region, which it must call."""
Varying = Iterable[tuple[Tensor, Iterable[int]]]
"""The arguments of a call whose sizes vary, each with the axes that do."""

_OPTIONS = {"size_asserts": False, "alignment_asserts": False}  # Dynamo's guards have checked the same already
_ONE_TOKEN = {"cpp.threads": 1}  # too little work between the products to share out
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


class Compiler:
    """What one engine's regions share."""

    def __init__(self, backend: str, progress: Progress) -> None:
        self.backend, self.progress = backend, progress
        self.seconds = 0.0  # spent in the first call of each graph
        self.profiler: Profiler | None = None


class Region:
    """A function of a module, run as it is or through the graphs that all regions with the same `key` share."""

    def __init__(self, compiler: Compiler, label: str, function: Callable[..., object], key: Hashable) -> None:
        self.compiler, self.label, self.function, self.key = compiler, label, function, key
        self.graphs: dict[tuple[bool, bool, int], _Graph] = {}

    def __call__(self, rows: int, tokens: int, varying: Varying, *arguments: object) -> object:
        if self.compiler.profiler is None:
            return self._run(rows, tokens, varying, arguments)
        results = []
        self.compiler.profiler(self.label, lambda: results.append(self._run(rows, tokens, varying, arguments)))
        return results[0]

    def _run(self, rows: int, tokens: int, varying: Varying, arguments: tuple[object, ...]) -> object:
        if self.compiler.backend != "inductor":
            return self.function(*arguments)
        for tensor, axes in varying:  # every time, since `torch.compiler.reset` may make any call the first
            for axis in axes:
                if tensor.shape[axis] > 1:
                    torch_internals.mark_dynamic(tensor, axis)
        case = rows == 1, tokens == 1, torch.get_num_threads()
        if graph := self.graphs.get(case):
            return graph.run(*arguments)

        graph, start = _shared_graph(self.function, self.key, *case), time.perf_counter()
        if not graph.compilations:
            self.compiler.progress(f"Compiling {self.label} for {'decode' if tokens == 1 else 'prefill'}")
        elif graph.compilations > 3:  # engines differ in something that the key misses: stay clear of Dynamo's limit
            graph = _Graph(self.function, tokens == 1)
        runs = graph.runs
        try:
            result = graph.run(*arguments)
        except torch_internals.compile_error() as error:
            reason = failure_message(error)
            raise BackendError(f'{self.label} did not compile ({reason}); backend="eager" runs it as it is') from error
        if graph.runs == runs:
            raise BackendError('torch.compile is switched off in this process; switch it on, or use backend="eager"')
        self.graphs[case] = graph
        self.compiler.seconds += time.perf_counter() - start
        return result


class _Graph:
    def __init__(self, function: Callable[..., object], one_token: bool) -> None:
        # Naming the threads puts them in the key of Inductor's cache. Its code for one thread is wrong on more.
        threads = {"cpp.threads": torch.get_num_threads()}
        self.options = _OPTIONS | threads | (_ONE_TOKEN if one_token else _MANY_TOKENS)
        self.compilations = self.runs = 0
        # Dynamo stops after eight graphs for one code object, so each graph gets a code object of its own.
        private = types.FunctionType(function.__code__.replace(), function.__globals__)
        self.run = torch.compile(private, fullgraph=True, dynamic=False, backend=self._inductor)

    def _inductor(self, graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        try:
            with expose_kernels():
                compiled = with_cache(lambda: torch_internals.inductor_compile(graph, inputs, self.options))
        except BaseException:  # Ctrl-C kills the C++ compiler too, and Inductor would remember that as a failure
            torch_internals.clear_inductor_memory()
            raise
        self.compilations += 1

        def run(*arguments: object) -> object:
            self.runs += 1
            return compiled(*arguments)

        return run


@lru_cache(maxsize=512)
def _shared_graph(
    function: Callable[..., object], key: Hashable, one_row: bool, one_token: bool, threads: int
) -> _Graph:
    return _Graph(function, one_token)
