"""Counting the kernels that the engine's compiled decode step would launch on an H100, with no GPU.

Dynamo and Inductor run on fake CUDA tensors as far as the generated code. Our own ops' launchers run on meta tensors.
"""

import ctypes
import re
from contextlib import ExitStack, contextmanager, suppress
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch._inductor import ir, scheduler
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import blockloom as bl
from blockloom.blocks import torch_internals
from blockloom.blocks.gpu import runtime
from blockloom.compile import regions
from blockloom.compile.compiled_calls import CompiledCalls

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
        "torch.cuda._lazy_init": None,
        "torch.cuda._get_device_properties": H100,
        "torch.cuda.device_count": 1,
        "torch.cuda._exchange_device": 0,
        "torch.cuda._maybe_exchange_device": 0,
        "torch.cuda._get_device_index": 0,
        "torch.cuda.current_device": 0,
        "blockloom.graphs.devices.free_memory": H100.total_memory,
        "torch.cuda.is_current_stream_capturing": False,
        "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": H100,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": H100,
        "torch._dynamo.device_interface.CudaInterface.get_compute_capability": 90,
        "torch._dynamo.device_interface.CudaInterface.is_bf16_supported": True,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "",
    }
    with ExitStack() as patches, torch.no_grad(), _cuda_device_guard():
        for name, answer in answers.items():
            patches.enter_context(mock.patch(name, lambda *_, answer=answer, **__: answer, create=True))
        patches.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


class RunningLaunchers(TorchDispatchMode):
    """Our ops run their launchers, even on meta tensors."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == runtime.NAMESPACE:
            return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs or {})
        return op(*args, **kwargs or {})


def decode_launches(spec, rows, quantize=None):
    """For the embedding, each block and the head, the names of its kernels."""
    model = bl.build(spec, dtype="bfloat16", device="meta", quantize=quantize)
    launches, latest = {}, []

    def compile_to_names(graph, inputs, options, compile=torch_internals.inductor_compile):
        names = []
        options = options | {"fx_graph_cache": False, "joint_graph_constant_folding": False}
        noting = mock.patch.object(GraphLowering, "compile_to_module", partialmethod(_note_launches, names))
        with noting, suppress(_Generated):
            compile(graph, inputs, options)
        return lambda *arguments: (latest.extend(names), graph(*arguments))[1]

    def note(label, run):
        run()
        launches[label] = latest.copy()
        latest.clear()

    unshared = mock.patch.object(regions, "_shared_graph", regions._shared_graph.__wrapped__)
    with fake_h100(), unshared, mock.patch.object(torch_internals, "inductor_compile", compile_to_names):
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    tensors[name] = None if tensor is None else torch.empty_like(tensor, device="cuda:0")
        compiler = regions.Compiler("inductor", lambda message: None)
        compiler.profiler = note
        calls, cache = CompiledCalls(model, compiler, 4096, True), model.new_cache(rows, 4096)
        tokens, generated = (torch.empty(rows, 1, dtype=dtype, device="cuda:0") for dtype in (torch.int64, torch.bool))
        counts = torch.empty_like(cache.lengths)
        calls.head(model.step(tokens, counts, cache, None, generated, calls=calls)[0])
    return launches


def _note_launches(lowering, names):
    source = lowering.codegen()[0].value
    names.extend(re.findall(r"^ +(triton_\w+)\.run\(", source, re.MULTILINE))
    calls = [node for node in lowering.scheduler.nodes if isinstance(node, scheduler.ExternKernelSchedulerNode)]
    names.extend(name for node in calls for name in _call_launches(node))
    raise _Generated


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
        shape, strides = ([optimization_hint(size) for size in sizes] for sizes in (x.shape, x.stride()))
        return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")

    with torch.utils._python_dispatch._disable_current_modes():
        arguments = tree_map_only(torch.Tensor, on_meta, arguments)
        with mock.patch.object(runtime, "launch", lambda name, *_, **__: names.append(name)), Others():
            op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *arguments)
    return names
