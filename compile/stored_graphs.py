"""Compiled graphs on disk, which later processes run without tracing, and without importing Dynamo or Inductor.

A stored graph is the Python function that Inductor generated, the libraries of its C++ kernels, where its inputs and
outputs belong, and its guards. Processes share the folder without locks: each file appears by one rename, and its name
holds its checksum.
"""

import ast
import hashlib
import json
import logging
import re
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import cast

import einops
import torch
from torch import Tensor, fx

from blockloom.blocks import torch_internals
from blockloom.blocks.cpu import target
from blockloom.blocks.cpu.kernel_cache import folder_digest
from blockloom.blocks.torch_internals import InductorCall, Trace
from blockloom.common.diskcache import cache_folder, read_entry, write_entry

from .guards import GuardCheck, Guards, Locals, evaluator
from .inductor_cache import folder_name
from .recording import exposed, unexposed

Result = Tensor | dict[str, Tensor]

_PACKAGE = Path(__file__).parents[1]
_TRACED_FOLDERS = [_PACKAGE / name for name in ("blocks", "compile", "graphs", "specs")]
_OP_NAMESPACE = re.compile(r"\btorch\.ops\.(\w+)")
_log = logging.getLogger(__name__)


class _NotStorable(Exception):
    """The graph runs through Dynamo, and the next process traces it again."""


@dataclass(frozen=True)
class _Entry:
    source: str  # of the function `call(self, inputs)`
    kernels: dict[str, str]  # the file of each C++ kernel that it calls
    inputs: list[str]  # expressions, as in guards
    outputs: dict[str, str]  # likewise, with the function's outputs as `L['outputs']`; a lone tensor has the name ""
    guards: Guards


class StoredGraph:
    def __init__(self, entry: _Entry, function: Callable[..., object], folder: Path) -> None:
        self.guards = GuardCheck(entry.guards, function)
        names = torch_internals.inductor_globals()
        for name, file in entry.kernels.items():
            read_entry(folder / file)  # loading a damaged library could crash
            names[name] = exposed(torch_internals.load_inductor_kernel(folder / file))
        exec(entry.source, names)
        self._call = cast(Callable[[None, list[object]], Sequence[Tensor]], names["call"])
        self._inputs, self._outputs = evaluator(entry.inputs, function), evaluator(entry.outputs.values(), function)
        self._names = list(entry.outputs)

    def __call__(self, local: Locals) -> Result:
        outputs = cast(list[Tensor], self._outputs({**local, "outputs": self._call(None, self._inputs(local))}))
        return outputs[0] if self._names == [""] else dict(zip(self._names, outputs, strict=True))


class GraphStore:
    """The stored graphs of one function and key. There may be several, with different guards."""

    def __init__(self, function: Callable[..., object], key: Hashable) -> None:
        self._function, self._folder = function, cache_folder("graphs")
        identity = function.__module__, function.__qualname__, key, torch.get_default_dtype(), _fingerprint()
        self._name = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
        self.graphs = list(self._load_all())

    def add(self, trace: Trace, call: InductorCall | None, local: Locals, result: Result) -> None:
        """Store a graph that has just been compiled, and has given `result` for the arguments `local`."""
        try:
            entry = self._describe(trace, call, local, result)
            graph = StoredGraph(entry, self._function, self._folder)
            if not (graph.guards.fits_module(local) and graph.guards.fits_call(local)):
                raise _NotStorable("its guards fail on the call that it was traced for")
            write_entry(self._folder, self._name, json.dumps(asdict(entry)).encode())
        except Exception as error:  # whatever the cause, it costs the next process some time, and nothing else
            _log.debug("A graph of %s is not stored: %r", self._function.__qualname__, error)
        else:
            self.graphs.append(graph)

    def _load_all(self) -> Iterator[StoredGraph]:
        for path in sorted(self._folder.glob(f"{self._name}-*")):
            with suppress(OSError, ImportError):  # it is damaged or has been deleted, so it will be compiled again
                fields = json.loads(read_entry(path))
                entry = _Entry(**fields | {"guards": Guards(**fields["guards"])})
                yield StoredGraph(entry, self._function, self._folder)

    def _describe(self, trace: Trace, call: InductorCall | None, local: Locals, result: Result) -> _Entry:
        if call is None:
            raise _NotStorable("it did not run as one function of Inductor's")
        if unknown := [file for file in trace.files if not _is_fingerprinted(file)]:
            raise _NotStorable(f"it runs code from {unknown[0]}, which may change unnoticed")
        inputs = evaluator(trace.inputs, self._function)(local)
        pairs = zip(inputs, call.inputs, strict=True)
        if not all(a is b or (isinstance(a, int) and a == b) for a, b in pairs):
            raise _NotStorable("torch changes its inputs before Inductor's function gets them")

        places = {id(value): expression for expression, value in zip(trace.inputs, inputs, strict=True)}
        places |= {id(value): f"L['outputs'][{index}]" for index, value in enumerate(call.outputs)}
        tensors = result if isinstance(result, dict) else {"": result}
        returned = set(map(id, tensors.values()))
        if not set(map(id, call.outputs)) <= returned <= places.keys():
            raise _NotStorable("torch does more with the outputs of Inductor's function than return them")
        outputs = {name: places[id(tensor)] for name, tensor in tensors.items()}

        source, kernels = self._function_and_kernels(call)
        return _Entry(source, kernels, trace.inputs, outputs, Guards.of(trace, self._function, local))

    def _function_and_kernels(self, call: InductorCall) -> tuple[str, dict[str, str]]:
        """Inductor's function without the rest of its module, and our copies of its kernels."""
        nodes = ast.walk(ast.parse(call.source))
        (function,) = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "call")
        source, provided = ast.unparse(function), torch_internals.inductor_globals()
        kernels: dict[str, str] = {}
        if any(name != "aten" and not name.startswith("blockloom") for name in _OP_NAMESPACE.findall(source)):
            raise _NotStorable("it calls an op that may not be registered in another process")
        for node in ast.walk(function):
            if isinstance(node, ast.Name) and node.id in call.names and node.id not in provided.keys() | kernels.keys():
                library = torch_internals.inductor_kernel_file(unexposed(call.names[node.id]))
                if library is None:
                    raise _NotStorable(f"it needs {node.id}")
                kernels[node.id] = write_entry(self._folder, "kernel", library.read_bytes(), ".so").name
            elif isinstance(node, ast.Name) and node.id == "self":
                raise _NotStorable("it is split into partitions")
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in provided:
                getattr(provided[node.value.id], node.attr)  # raises for a routine that only Inductor has
        return source, kernels


def storable_trace(graph: fx.GraphModule, inputs: Sequence[object]) -> Trace | None:
    """For a backend of `torch.compile`, once it has compiled. Only graphs for the CPU are stored."""
    if not torch_internals.is_tested_release() or any(isinstance(x, Tensor) and not x.is_cpu for x in inputs):
        return None
    try:
        return torch_internals.current_trace(graph)
    except Exception as error:  # as in `GraphStore.add`
        _log.debug("A graph is not stored: %r", error)
        return None


@cache
def _fingerprint() -> tuple[object, ...]:
    """Everything besides its key and guards that shapes a graph. Inductor builds for the processor that it runs on."""
    versions = sys.version, torch.__version__, torch.version.git_version, einops.__version__
    return *versions, folder_name(), target.FEATURES, *map(folder_digest, _TRACED_FOLDERS)


def _is_fingerprinted(file: str) -> bool:
    path = Path(file)
    libraries = [Path(torch.__file__).parent, Path(einops.__file__).parent]
    if file.startswith("<frozen") or any(map(path.is_relative_to, [*_TRACED_FOLDERS, *libraries])):
        return True
    return path.is_relative_to(sysconfig.get_path("stdlib")) and not {"site-packages", "dist-packages"} & {*path.parts}
