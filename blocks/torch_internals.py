"""Every private interface of torch that Blockloom uses. tests/blocks/test_torch_internals.py checks each one.

Dynamo and Inductor take seconds to import, so the functions that need them import them when called.
"""

import ctypes
import importlib.util
import math
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import BinaryIO, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils.hooks import RemovableHandle

TESTED_RELEASES = ("2.13", "2.14")

Op: TypeAlias = torch._ops.OpOverload
_VERSION = attrgetter("_version")


@cache
def parallel_for() -> Callable[..., int]:
    """`at::parallel_for(begin, end, grain, function, argument)`, so that our kernels run on torch's own threads."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


def functorch_is_active() -> bool:
    """Whether the caller is inside `torch.func.vmap`, `grad` or another such transform."""
    return torch._C._are_functorch_transforms_active()


def assert_in_graph(condition: Tensor, message: str) -> None:
    """An assertion on a tensor's value that a traced graph keeps, and checks each time that it runs."""
    torch._assert_async(condition, message)


# Noticing that a model has changed.


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Counters that rise with each write in place. Tensors that were made in inference mode have none."""
    return list(map(_VERSION, tensors))


def members(module: nn.Module) -> tuple[Mapping[str, object], ...]:
    """The live dictionaries of a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def forward_hooks(module: nn.Module) -> tuple[Mapping[int, object], ...]:
    """The live dictionaries of a module's forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def forward_hook_options(module: nn.Module) -> tuple[Mapping[int, object], ...]:
    """The live dictionaries that say how each of those hooks is called."""
    return module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs, module._forward_hooks_always_called


def global_forward_hooks() -> tuple[Mapping[int, object], ...]:
    """Likewise, of the hooks that apply to every module."""
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a forward hook would fire on this module itself, or its `forward` has been replaced."""
    return any(global_forward_hooks()) or any(forward_hooks(module)) or "forward" in vars(module)


def hooks_ever_registered() -> int:
    return RemovableHandle.next_id


# Modes.


def function_mode_is_active() -> bool:
    """Whether a mode such as `with torch.device(...)` or `torch.set_default_device` intercepts this thread's calls."""
    return torch._C._is_torch_function_mode_enabled()


def without_function_modes() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()


# CUDA graphs.

GraphPool: TypeAlias = "torch.cuda._POOL_HANDLE"


def clear_cublas_workspaces() -> None:
    """Free the scratch memory that torch keeps for cuBLAS on each stream. The next product allocates it anew."""
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to_pool(device: int, pool: GraphPool) -> None:
    """What the end of a capture tells the allocator. It raises a RuntimeError if that has been told already."""
    torch._C._cuda_endAllocateToPool(device, pool)


# Dynamo and Inductor.


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """Ask Dynamo to keep this size symbolic, where the code allows."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def forget_graphs_of(function: Callable[..., object]) -> None:
    torch._dynamo.reset_code(function.__code__)


def compile_error() -> type[Exception]:
    """The base of what `torch.compile` raises."""
    return torch._dynamo.exc.TorchDynamoException


def traced_value(node: fx.Node) -> object:
    """What a node of Dynamo's graph gave while it was traced: a tensor without values, or a number."""
    return node.meta["example_value"]


def inductor_compile(
    graph: fx.GraphModule, inputs: list[Tensor], options: Mapping[str, object]
) -> Callable[..., object]:
    return torch._inductor.compile(graph, list(inputs), dict(options))


def inductor_compile_ahead(program: ExportedProgram, options: Mapping[str, object]) -> object:
    """The files of an AOTInductor package."""
    return torch._inductor.aot_compile(program.module(), *program.example_inputs, options=dict(options))


def package_pt2(file: BinaryIO, **contents: object) -> None:
    """Write several exported and compiled programs to one archive."""
    from torch.export.pt2_archive import _package

    _package.package_pt2(file, **contents)  # type: ignore[arg-type]


def has_compiler() -> bool:
    """Whether Inductor finds the C++ compiler that it needs. On a GPU, Triton needs one too."""
    if shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")):
        return True  # where Inductor looks first, without the seconds that importing it takes
    from torch._inductor import cpp_builder

    try:
        cpp_builder.get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


def clear_inductor_memory() -> None:
    """Make Inductor forget what it has built or failed to build in this process. Its files stay."""
    from torch._inductor.utils import clear_caches

    clear_caches()


def inductor_modules() -> list[ModuleType]:
    """The live list of the Python modules that Inductor has generated and loaded."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.modules


def inductor_kernels(module: ModuleType) -> dict[str, Callable[..., None]]:
    """The C++ kernels of such a module, by the names under which it calls them."""
    return {name: value for name, value in vars(module).items() if name.startswith("cpp_") and _is_kernel(value)}


def _is_kernel(value: object) -> bool:
    return isinstance(getattr(value, "__self__", None), ModuleType) and getattr(value, "__name__", "") == "kernel"


def inductor_kernel_file(value: object) -> Path | None:
    """The library that holds such a kernel. None for anything else."""
    return Path(value.__self__.__file__) if _is_kernel(value) else None  # type: ignore[attr-defined]


def inductor_kernel_address(kernel: Callable[..., None]) -> int | None:
    """The C function behind such a kernel, which takes the same arguments as pointers and 64-bit integers.

    None on a release of torch for which we have not checked that, since a wrong guess would corrupt memory.
    """
    if not is_tested_release():
        return None
    function = getattr(ctypes.CDLL(str(inductor_kernel_file(kernel))), "kernel", None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


def is_tested_release() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in TESTED_RELEASES


@contextmanager
def inductor_overrides(
    edit_command: Callable[[str], str], lock_seconds: float, header_folder: Path | None
) -> Iterator[None]:
    """Edit each command line for the C++ compiler, limit the wait for file locks, and move the precompiled headers."""
    from unittest.mock import patch

    from torch._inductor import codecache, cpp_builder

    run = cpp_builder.run_compile_cmd
    with ExitStack() as patches:
        patches.enter_context(
            patch.object(cpp_builder, "run_compile_cmd", lambda line, cwd: run(edit_command(line), cwd))
        )
        patches.enter_context(patch.object(codecache, "LOCK_TIMEOUT", lock_seconds))
        if header_folder is not None:
            patches.enter_context(patch.object(codecache, "_HEADER_DIR", str(header_folder)))
            patches.enter_context(patch.object(codecache, "_HEADER_LOCK_DIR", str(header_folder / "locks")))
        yield


# Keeping a compiled graph, and running it without the compiler.


class Trace(NamedTuple):
    """What Dynamo read while it traced. Expressions name the function's arguments as `L[...]`, and globals `G[...]`."""

    inputs: list[str]  # the graph's
    guarded: list[str]  # each value that the trace depends on, apart from builtins and the state of torch's modules
    shape_conditions: list[str]
    files: set[str]  # of the code that it ran


def current_trace(graph: fx.GraphModule) -> Trace:
    """For a backend of `torch.compile`, once it has compiled."""
    context = torch._guards.TracingContext.get()
    assert context.fake_mode
    shapes = context.fake_mode.shape_env
    assert shapes
    tracked = shapes.tracked_fakes or []
    conditions = shapes.produce_guards(
        [item.fake for item in tracked],
        [item.source for item in tracked],
        input_contexts=[item.symbolic_context for item in tracked],
        ignore_static=False,
    )
    unchanging = ("G['__builtins", "G['___unnamed_scope", "G['__import_torch")
    names = {guard.name for guard in context.guards_context.dynamo_guards}
    return Trace(
        [node.meta["grapharg"].source.name for node in graph.graph.find_nodes(op="placeholder")],
        sorted(name for name in names if name and not any(start in name for start in unchanging)),
        [condition for condition in conditions if "storage_offset" not in condition],  # Dynamo ignores these too
        {code.co_filename for code in context.traced_code if not _is_generated_init(code)},
    )


def _is_generated_init(code: CodeType) -> bool:
    """Whether it is the constructor that Python wrote for a dataclass or a named tuple."""
    return code.co_filename == "<string>" and code.co_name in ("__init__", "<lambda>")


def module_behind(alias: str) -> str | None:
    """The module that Dynamo puts among a function's globals under this name, if it is such a name."""
    return alias.removeprefix("__import_").replace("_dot_", ".") if alias.startswith("__import_") else None


class InductorCall(NamedTuple):
    """One call of the function `call`, in a module that Inductor generated."""

    source: str  # of the module
    names: Mapping[str, object]  # its globals
    inputs: list[object]
    outputs: Sequence[object]


_watching = threading.RLock()


@contextmanager
def inductor_calls() -> Iterator[list[InductorCall]]:
    """Yields a list that gets the calls that this thread makes meanwhile."""
    from unittest.mock import patch

    from torch._inductor.output_code import CompiledFxGraph

    calls: list[InductorCall] = []
    thread = threading.get_ident()

    def watched(graph: CompiledFxGraph, inputs: list[object]) -> object:
        given = list(inputs)  # the call empties the list
        outputs = original(graph, inputs)
        if threading.get_ident() == thread and (names := getattr(graph.current_callable, "__globals__", None)):
            calls.append(InductorCall(graph.source_code, names, given, outputs))
        return outputs

    with _watching:
        original = CompiledFxGraph.__call__
        with patch.object(CompiledFxGraph, "__call__", watched):
            yield calls


def inductor_globals() -> dict[str, object]:
    """Those globals of a generated module for the CPU that can be had without importing Inductor."""
    native = torch._C._dynamo.guards
    return {
        "torch": torch,
        "math": math,
        "inf": math.inf,
        "nan": math.nan,
        "device": torch.device,
        "aten": torch.ops.aten,
        "extern_kernels": SimpleNamespace(mm=torch.mm, bmm=torch.bmm, addmm=torch.addmm),
        "assert_size_stride": native.assert_size_stride,
        "empty_strided_cpu": native._empty_strided_cpu,  # type: ignore[attr-defined]
        "reinterpret_tensor": native._reinterpret_tensor,  # type: ignore[attr-defined]
    }


@cache
def load_inductor_kernel(library: Path) -> Callable[..., None]:
    """The kernel in a copy of its `inductor_kernel_file`."""
    accessor = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(accessor)  # the library reads it as it loads
    spec = importlib.util.spec_from_file_location(f"{library.stem}.kernel", library)
    assert spec is not None
    kernel: Callable[..., None] = importlib.util.module_from_spec(spec).kernel
    return kernel


class OpObserver(TorchDispatchMode):
    """A mode in which `observe` is given each torch op that this thread runs, and must run it."""

    def __init__(self) -> None:
        super().__init__()
        if "torch._dynamo" in sys.modules:
            _hide_observers_from_dynamo()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way of keeping Dynamo from tracing the mode would import Dynamo

    def observe(self, op: Op, arguments: Sequence[object], named: Mapping[str, object]) -> object:
        raise NotImplementedError

    def __torch_dispatch__(
        self, op: Op, types: object, arguments: Sequence[object] = (), named: Mapping[str, object] | None = None
    ) -> object:
        return self.observe(op, arguments, named or {})

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # so that compiled code runs inside the mode, and is not compiled again


@cache
def _hide_observers_from_dynamo() -> None:
    OpObserver.__torch_dispatch__ = torch.compiler.disable(OpObserver.__torch_dispatch__)  # type: ignore[method-assign]
