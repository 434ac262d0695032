"""Counting the kernels that a compiled function would launch on an H100, with no GPU.

Dynamo and Inductor run on fake CUDA tensors as far as the generated code. Our own ops' launchers run on meta tensors.
"""

import ctypes
import re
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch._inductor import ir, scheduler
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from blockloom.blocks.gpu import runtime

OPTIONS = {"combo_kernels": True}
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=65536,
    warp_size=32,
    total_memory=80 * 2**30,
)


class _Generated(BaseException):
    """Stops Inductor before it builds the code that it has generated."""


@contextmanager
def _cuda_device_guard():
    """A CPU build of torch cannot switch to a GPU, even a fake one. Lend it the meta device's guard."""
    library, cuda, meta = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libc10.so"), 1, 14
    guards = (ctypes.c_void_p * (meta + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    own = guards[cuda]
    guards[cuda] = own or guards[meta]
    try:
        yield
    finally:
        guards[cuda] = own


@contextmanager
def fake_h100():
    """Within it, tensors can be made on `cuda`. They have no values."""
    answers = {
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.current_device": 0,
        "torch.cuda.is_current_stream_capturing": False,
        "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": H100,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": H100,
        "torch._dynamo.device_interface.CudaInterface.get_compute_capability": 90,
        "torch._dynamo.device_interface.CudaInterface.is_bf16_supported": True,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "",
        "torch.compiler.is_compiling": True,
    }
    with ExitStack() as patches, torch.no_grad(), _cuda_device_guard():
        for name, answer in answers.items():
            patches.enter_context(mock.patch(name, return_value=answer))
        patches.enter_context(FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()))
        yield


class RunningLaunchers(TorchDispatchMode):
    """Our ops run their launchers, even on meta tensors."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == runtime.NAMESPACE:
            return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs or {})
        return op(*args, **kwargs or {})


def compiled_launches(function, tensors):
    """The name of each kernel of `function(*tensors)`, as the engine compiles it."""
    names = []

    def note(lowering):
        source = lowering.codegen()[0].value
        names.extend(re.findall(r"^ +(triton_\w+)\.run\(", source, re.MULTILINE))
        calls = [node for node in lowering.scheduler.nodes if isinstance(node, scheduler.ExternKernelSchedulerNode)]
        names.extend(name for node in calls for name in _call_launches(node))
        raise _Generated

    graph = make_fx(function)(*tensors)
    options = OPTIONS | {"fx_graph_cache": False, "joint_graph_constant_folding": False}
    with mock.patch.object(GraphLowering, "compile_to_module", note), suppress(_Generated):
        torch._inductor.compile(graph, list(tensors), options)
    assert names
    return names


def _call_launches(node):
    if isinstance(node.node, ir.MultiOutput):
        return []
    op = node.node.op_overload
    if getattr(op, "namespace", None) == runtime.NAMESPACE:
        return _launches_of(op, torch.fx.map_arg(node.node.fx_node.args, lambda source: source.meta["val"]))
    is_copied = getattr(op, "overloadpacket", None) is torch.ops.aten.addmm and len(node.node.inputs[0].get_size()) > 1
    return ["copy"] * is_copied + [str(op)]  # cuBLAS adds a matrix by overwriting a copy of it


def _launches_of(op, arguments):
    """One of our ops' kernels, and whatever else its launcher computes or copies."""
    names = []

    class Others(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in str(op):
                names.append(str(op))
            return op(*args, **kwargs or {})

    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    with torch.utils._python_dispatch._disable_current_modes():
        arguments = tree_map_only(torch.Tensor, on_meta, arguments)
        with mock.patch.object(runtime, "launch", lambda name, *_, **__: names.append(name)), Others():
            op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *arguments)
    return names
