"""The TensorRT backend without TensorRT: its graphs hold only what converts, and run as they are they are right."""

import operator
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tiny import KINDS, mixed_batch, mixture, noise, random_model, runner_of, stack, tokens
from torch import fx, nn

import blockloom as bl
from blockloom.blocks import ACTIVATIONS
from blockloom.compile.export import programs
from blockloom.compile.export.lowering import for_tensorrt
from blockloom.compile.export.tracing import trace
from blockloom.compile.tensorrt import build_engine, check_tensorrt
from blockloom.engine.tensorrt import TensorRTRunner
from blockloom.specs import BLOCK_SPECS
from blockloom.testing import assert_close
from blockloom.testing.strategies import block_specs

_LINES = [line.split() for line in Path(__file__).with_name("tensorrt_ops.txt").read_text().splitlines()]
CONVERTED = {words[0]: len(words) > 1 for words in _LINES if words[0] != "#"}
DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.bool}
ARITHMETIC = {"add", "sub", "mul", "div", "pow", "clamp", "minimum", "maximum", "eq", "ne", "lt", "le", "gt", "ge"}
ATTENTION = BLOCK_SPECS["attention"](num_heads=4, num_kv_heads=2)


def is_bool(value):
    return isinstance(value, bool) or getattr(value, "dtype", None) == torch.bool


def all_bool(*operands):
    return all(map(is_bool, operands))


# What each validator asks of a node's arguments. A validated op that is missing here fails until it is added.
VALIDATORS = {
    "_to_copy": lambda x, dtype=None, **_: dtype in DTYPES,
    "bitwise_and": all_bool,
    "bitwise_not": all_bool,
    "bitwise_or": all_bool,
    "bitwise_xor": all_bool,
    "cat": lambda parts, dim=0: len({part.ndim for part in parts}) == 1,
    "clone": lambda x, **_: True,  # two converters, which take all nodes between them
    "split_with_sizes": lambda x, sizes, dim=0: all(isinstance(size, int) for size in sizes),
    "topk": lambda x, k, *_: isinstance(k, int) and k <= 3840,
}


def where_dtype(condition, x, y):
    return next((dtype for dtype in (torch.float32, torch.float16) if dtype in (x.dtype, y.dtype)), torch.int32)


def common_dtype(*tensors):
    """TensorRT's layer takes one dtype, and the converter casts nothing."""
    return tensors[0].dtype if len({tensor.dtype for tensor in tensors}) == 1 else "an error"


# The dtype that a converter gives, where its rule is not torch's.
RESULT_DTYPES = {
    "where": where_dtype,
    "matmul": common_dtype,
    "linear": lambda x, weight, bias=None: common_dtype(x, weight),
    "sum": lambda x, *_, **__: torch.float32 if x.dtype == torch.bool else x.dtype,
}


def objections(program):
    """Why Torch-TensorRT would refuse or mistranslate this program."""
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            static = all(isinstance(size, int) and size > 0 for size in value.shape)
            if value.dtype not in DTYPES or value.ndim > 8 or not static:
                yield f"{node.name} is {value.dtype} {tuple(value.shape)}"
        if node.op in ("placeholder", "output") or node.target is operator.getitem:
            continue
        op = str(node.target)
        if op not in CONVERTED:
            yield f"{op} has no converter"
            continue
        arguments, named = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        name = op.split(".")[1]
        if CONVERTED[op] and not (name in VALIDATORS and VALIDATORS[name](*arguments, **named)):
            yield f"{op} is turned down by its validator"
        if name in ARITHMETIC:  # a scalar is given the tensor's dtype, and TensorRT does no sums of booleans
            tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
            whole = not any(tensor.is_floating_point() for tensor in tensors)
            if all_bool(*tensors) or (whole and any(isinstance(argument, float) for argument in arguments)):
                yield f"{op} would compute in {tensors[0].dtype}"
        if name in RESULT_DTYPES and (actual := RESULT_DTYPES[name](*arguments, **named)) != value.dtype:
            yield f"{op} would give {actual} for {value.dtype}"


def as_it_is(program):
    assert sorted(set(objections(program))) == []
    assert not program.graph_signature.user_inputs_to_mutate
    return program.graph_module


def engines(model, rows, max_length, **options):
    """An engine on the TensorRT runner with its programs left uncompiled, and an eager one."""
    built = []
    with mock.patch("blockloom.compile.regions.check_tensorrt"):
        ours = bl.Engine(model, rows, max_length, "tensorrt", progress=built.append, **options)
    runner_of(ours).compile_program = as_it_is
    return ours, bl.Engine(model, rows, max_length, "eager", **options), built


# Where the first value that is drawn would skip some code, or cannot convert.
CHOSEN = {
    "rope": {"fraction": 0.6, "scaling": {"type": "yarn", "factor": 4.0, "original_length": 16}},
    "global_kv_heads": 1,
    "router_dtype": "float32",
    "scoring": "sigmoid",
    "num_experts": 6,
    "expert_groups": 3,
    "top_groups": 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=1, phases=[Phase.generate])
@given(data=st.data())
def test_every_kind_converts_in_int8(kind, data):
    """The first block drawn has each flag on and each optional field set."""
    fixed = {name: value for name, value in CHOSEN.items() if name in BLOCK_SPECS[kind].model_fields}
    model = random_model(stack(data.draw(block_specs(kind, **fixed))), torch.float32)
    ours, eager, _ = engines(model, 2, 20, quantize="int8-all")
    ids, mask = tokens(2, 12), torch.arange(12) < torch.tensor([[12], [7]])
    assert_close(ours.logits(ids, mask, decode_last=3), eager.logits(ids, mask, decode_last=3))


def test_the_runner_gives_the_eager_engines_tokens():
    spec = mixture({"num_layers": 2, "blocks.ssm.conv_size": 1, "head.projection": "silu", "norm.type": "layer"})
    spec = spec.replace({"blocks.attn.rope": {"scaling": {"type": "llama3", "factor": 4.0, "original_length": 16}}})
    ours, eager, built = engines(random_model(spec, torch.float32), 6, 40, prefill_chunk=9)
    steered = mixed_batch().inputs()  # three rows, padded three ways, with a prefix and a spout
    for request in (steered, {"input_ids": tokens(4, 23)}, steered | {"temperature": 0.8, "seed": 1}):
        assert ours.generate(**request, max_new_tokens=9).equal(eager.generate(**request, max_new_tokens=9))
    assert_close(ours.logits(**steered, decode_last=3), eager.logits(**steered, decode_last=3))
    assert len(built) <= 3 + 1 + 3  # prefill and decode for 1, 2 and 4 rows, and the head
    assert not any(tensor[4:].any() for tensor in runner_of(ours).cache.tensors())


def test_the_backend_takes_a_prefix_that_is_wider_than_a_chunk_and_fills_the_cache(monkeypatch):
    monkeypatch.setattr("blockloom.compile.regions.check_tensorrt", lambda device: None)
    monkeypatch.setattr(TensorRTRunner, "compile_program", staticmethod(as_it_is))
    model = random_model(stack(ATTENTION, prefix_lm=True), torch.float32)
    ours, eager = (bl.Engine(model, 1, 21, backend, prefill_chunk=4) for backend in ("tensorrt", "eager"))
    assert isinstance(runner_of(ours), TensorRTRunner)
    ids, types = tokens(1, 21), torch.ones(1, 21, dtype=torch.int64)
    assert_close(ours.logits(ids, token_type_ids=types), eager.logits(ids, token_type_ids=types))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_activations_convert(monkeypatch, dtype):
    monkeypatch.setattr("blockloom.graphs.model.activation_dtype", lambda weights, device: weights)  # as on a GPU
    model = bl.build(mixture({"num_layers": 2}), dtype=dtype)
    inputs = tokens(2, 1), torch.tensor([1, 1]), torch.tensor([True])
    as_it_is(trace(programs.step, model, model.new_cache(2, 9), inputs, for_tensorrt()))


def rewritten(model, cache, x, rows, slots):
    put, moved = x.clone(), x.clone()
    put[rows, :, slots] = x[rows, :, slots] * 2
    put[:, slots[0]] = 3.0 * x[0, 0]
    moved[:, -1], moved[:, :, 1:4:2] = x[:, 0], x[:, :, :1]
    results = [put, moved, x[:, slots], x[:, rows, slots], x[rows, slots], x.cumsum(2), (x > 0).cumsum(-1)]
    results += [F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], x[:, :1, :, :5] > -1, enable_gqa=True)]
    results += [torch.where(x > 0, y, y.flip(0)) for y in (x.bfloat16(), (9 * x).long(), x < 1)]
    results += [activation(x) for activation in ACTIVATIONS.values()]
    return torch.cat([result.flatten().float() for result in results])


def test_each_rewrite_keeps_its_ops_meaning():
    small = random_model(stack(ATTENTION), torch.float32)
    inputs = noise(2, 4, 5, 7, dtype=torch.float32), torch.tensor([[1], [0]]), torch.tensor([[0, -1, 2], [3, 1, 0]])
    program = as_it_is(trace(rewritten, small, None, inputs, for_tensorrt()))
    assert_close(program(*inputs, *small.parameters(), *small.buffers())[0], rewritten(small, None, *inputs))


def exported(function, x):
    class Module(nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Module(), (x,))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.cumprod(0), "no converter"),
        (lambda x: torch.bitwise_and(x, x), "validator"),
        (lambda x: x.topk(4000)[0], "validator"),
        (lambda x: torch.index_put(x, (x > 0,), x[0]), "validator"),
        (lambda x: x * 0.5, "would compute in torch.int64"),
        (lambda x: torch.where(x > 0, x.bfloat16(), x.bfloat16()), "would give torch.int32 for torch.bfloat16"),
    ],
)
def test_the_check_objects(function, reason):
    assert reason in " ".join(objections(exported(function, torch.arange(5000))))


class TorchTensorRTModule(nn.Module):
    """Stands for a built engine."""


def partitioned(**parts):
    graph = fx.Graph()
    x = graph.placeholder("x")
    graph.output([graph.call_function(operator.getitem, (graph.call_module(name, (x,)), 0)) for name in parts])
    return fx.GraphModule(parts, graph)


def test_nothing_falls_back_to_torch(monkeypatch):
    program, asked = exported(torch.exp, torch.ones(2)), {}

    def build(outcome):
        def compile(program, **options):
            asked.update(options)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        monkeypatch.setitem(sys.modules, "torch_tensorrt", SimpleNamespace(dynamo=SimpleNamespace(compile=compile)))
        return build_engine(program)

    whole = partitioned(_run_on_acc_0=TorchTensorRTModule())
    assert build(whole) is whole
    assert asked["require_full_compilation"]
    assert asked["pass_through_build_failures"]
    with pytest.raises(bl.BackendError, match="left _run_on_gpu_1 to PyTorch"):
        build(partitioned(_run_on_acc_0=TorchTensorRTModule(), _run_on_gpu_1=program.graph_module))
    with pytest.raises(bl.BackendError, match="left exp to PyTorch"):
        build(program.graph_module)
    with pytest.raises(bl.BackendError, match=r"built no engine \(not fully supported\)"):
        build(AssertionError("not fully supported"))
    with pytest.raises(bl.BackendError, match="no float64"):
        build_engine(exported(torch.Tensor.double, torch.ones(2)))


@pytest.mark.parametrize(
    ("has_cuda", "device", "message"),
    [
        (False, "cpu", r"needs a CUDA device.*`tensorrt` extra"),
        (True, "cpu", "model on a CUDA device"),
        (True, "cuda", r"torch_tensorrt cannot be imported.*`tensorrt` extra"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, has_cuda, device, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setitem(sys.modules, "torch_tensorrt", None)
    with pytest.raises(bl.BackendError, match=message):
        check_tensorrt(torch.device(device))
