"""The GPU dispatch on meta tensors, which have no values: whatever reads one on the host fails."""

import threading

import pytest
import torch
from functorch.compile import make_boxed_func
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import KINDS, runner_of
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import blockloom as bl
from blockloom.blocks import ops
from blockloom.blocks.gpu import runtime
from blockloom.blocks.ops.dispatch import fits_gpu_kernels, gpu_ops
from blockloom.testing.strategies import model_specs


class Capturable(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold, and runs the kernels' launchers too."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == runtime.NAMESPACE:
            return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args)
        assert torch.Tag.data_dependent_output not in op.tags, op
        result = op(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), f"{op} moves data to or from the host"
        return result


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3)
@given(data=st.data(), rows=st.sampled_from([4, 1]), quantize=st.sampled_from([None, "int8-all"]), greedy=st.booleans())
def test_a_step_never_waits_for_the_device(kind, data, rows, quantize, greedy):
    model = bl.build(data.draw(model_specs(kind)), dtype="bfloat16", device="meta", quantize=quantize)
    runner = runner_of(bl.Engine(model, rows, 32, "eager"))
    chunk, counts = (
        torch.empty(rows, 5, dtype=torch.int64, device="meta"),
        torch.ones(rows, dtype=torch.int64).to("meta"),
    )
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), gpu_ops(), Capturable():
        patch.setattr(runtime, "launch", lambda *arguments, **constants: None)
        runner.model.step(chunk, counts, runner.cache)  # short prompts are captured too
        assert runner.decode_step(rows, greedy).shape == (rows, 1, model.spec.vocab_size)


def every_op(x, cache, state, bounds, counts, dense, experts):
    heads, narrow = x.unflatten(-1, (4, 6)), x[..., :5]
    y = ops.attention(heads, cache, cache, bounds, counts, bounds - 1).flatten(2)
    y = ops.selective_scan(
        y, x, narrow, narrow, x, dense[:5].float(), dense[0].float(), dense[0].float(), state, counts
    )
    return ops.expert_linear(ops.linear(y, dense).unsqueeze(2), experts, torch.stack([bounds, bounds], dim=-1))


def operands(rows, tokens, entries):
    def empty(dtype, *shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    floats = [empty(torch.float32, rows, *shape) for shape in ((tokens, 24), (2, entries, 6), (5, 24))]
    indices = empty(torch.int64, rows, tokens), empty(torch.int64, rows)
    return *floats, *indices, empty(torch.int8, 24, 24), empty(torch.int8, 3, 17, 24)


def namespaces(graph):
    return [getattr(node.target, "namespace", None) for node in graph.nodes]


def test_one_graph_serves_all_sizes():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(every_op, fullgraph=True, dynamic=True, backend=backend)
    with torch.no_grad(), gpu_ops():
        for rows, tokens, entries in ((7, 9, 11), (2, 4096, 2**18), (32, 2, 40)):
            assert compiled(*operands(rows, tokens, entries)).shape == (rows, tokens, 2, 17)
    assert [namespaces(graph).count(runtime.NAMESPACE) for graph in graphs] == [4]


def test_experts_train_in_one_graph_with_no_host_sync():
    seen = []

    def note(graph, inputs):
        seen.append([node.target._opname for node in graph.graph.nodes if hasattr(node.target, "_opname")])
        return make_boxed_func(graph)

    x, weight = (torch.empty(shape, device="meta", requires_grad=True) for shape in ((9, 1, 8), (64, 5, 8)))
    compiled = torch.compile(ops.expert_linear, fullgraph=True, backend=aot_autograd(fw_compiler=note))
    with gpu_ops():
        compiled(x, weight, torch.empty(9, 2, dtype=torch.int64, device="meta")).sum().backward()
    assert [[name for name in names if name in ("matmul", "expert_gradient", "mm")] for names in seen] == [
        ["matmul"],
        ["matmul", "expert_gradient"],
    ]


@pytest.mark.parametrize("tokens", [1, 37])
def test_an_export_holds_no_kernel(tokens):
    module = type("EveryOp", (torch.nn.Module,), {"forward": staticmethod(every_op)})()
    with torch.no_grad(), gpu_ops():
        program = torch.export.export(module, operands(2, tokens, 40))
    assert set(namespaces(program.graph)) == {"aten", None}


def test_what_the_kernels_leave_to_pytorch():
    x, elsewhere = torch.ones(2), []
    assert not fits_gpu_kernels(x)
    with gpu_ops():
        assert fits_gpu_kernels(x, x.half(), x.char())
        assert not fits_gpu_kernels(x, x.double())
        assert not fits_gpu_kernels(x, x.to("meta"))
        assert not fits_gpu_kernels(x, x.clone().requires_grad_())
        with ops.reference_ops():
            assert not fits_gpu_kernels(x)
        thread = threading.Thread(target=lambda: elsewhere.append(fits_gpu_kernels(x)))
        thread.start()
        thread.join()
    assert elsewhere == [False]
