"""Each Triton kernel against its op's reference in float64, on a GPU or in Triton's interpreter.

The interpreter has no bfloat16 arithmetic, runs one program at a time, and is too slow for the larger sizes.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_checks import TOLERANCE, launches, layouts, reference, some, values
from tiny import mixed_batch, mixture, random_model

from blockloom.blocks import ops
from blockloom.compile.quantize import inference_copy
from blockloom.testing import assert_close

pytestmark = pytest.mark.usefixtures("seeded_inference")


def check_product(x, weight, choices, kernels=None):
    op, arguments = (ops.linear, (x, weight)) if choices is None else (ops.expert_linear, (x, weight, choices))
    with launches() as names:
        y = op(*arguments)
    assert names == kernels if kernels else names
    assert y.dtype == x.dtype
    assert_close(y.cpu(), reference(op, *arguments)[0], TOLERANCE[x.dtype])
    assert choices is None or not y[choices < 0].any()


@pytest.mark.parametrize(("rows", "kernel"), [(1, "gemv"), (2, "gemv"), (19, "multiply"), (300, "multiply")])
@settings(max_examples=3)
@given(data=st.data(), n=some([37, 70, 130]), k=some([131, 1, 48]), layout=layouts)
def test_narrow_weights(device, dtype, rows, kernel, data, n, k, layout):
    stored = data.draw(some([kind for kind in (torch.int8, torch.float16) if kind.itemsize < dtype.itemsize]))
    x = values(device, dtype, 1, rows, k, layout=layout)
    check_product(x, values(device, stored, n, k, layout=layout), None, [kernel])


@settings(max_examples=12)
@given(data=st.data(), tokens=some([1, 3, 41]), experts=some([5, 1, 8]), top=some([2, 1, 3]), layout=layouts)
def test_experts(device, dtype, data, tokens, experts, top, layout):
    n, k, stored = data.draw(some([37, 5, 70])), data.draw(some([19, 131])), data.draw(some([dtype, torch.int8]))
    x = values(device, dtype, 1, tokens, data.draw(some([1, top])), k, layout=layout)
    choices = torch.randint(-1, experts, (1, tokens, top)).to(device)
    check_product(x, values(device, stored, experts, n, k), choices)


@pytest.mark.parametrize("routes", [[2] * 1100, [-1] * 40, [0, 1, 2, -1], [0] * 33 + [1] * 33 + [2, -1]], ids=len)
def test_lopsided_routes(device, dtype, routes):
    x, weight = values(device, dtype, len(routes), 1, 9), values(device, dtype, 3, 33, 9)
    check_product(x, weight, torch.tensor(routes, device=device)[:, None], ["group", "multiply"])


def test_a_long_gemv(device, dtype):
    x, weight = values(device, dtype, 2, 1, 4200), values(device, dtype, 4, 3, 4200)
    check_product(x, weight, torch.tensor([[3], [-1]], device=device), ["gemv"])


def check_scan(device, dtype, counts, tokens, states, channels, layout="dense"):
    rows, counts = len(counts), torch.tensor(counts, device=device)
    real = torch.arange(tokens, device=device) < counts[:, None]
    sizes = channels, channels, states, states, channels
    inputs = [values(device, dtype, rows, tokens, size, layout=layout) for size in sizes]
    weights = [values(device, dtype, *shape) for shape in ((states, channels), (channels,), (channels,))]
    weights[2] = weights[2] * 4 - 4  # time steps from tiny to large
    state = values(device, torch.float32, rows, states, channels, layout=layout)
    before = state.clone()
    expected, (*_, expected_state, _) = reference(ops.selective_scan, *inputs, *weights, state, counts)
    for tensor in inputs:
        tensor[~real] = torch.nan
    with launches() as names:
        y = ops.selective_scan(*inputs, *weights, state, counts)
    assert names == ["scan"]
    assert y.isfinite().all()
    assert_close(y[real].cpu(), expected[real.cpu()], TOLERANCE[dtype])
    assert_close(state.cpu(), expected_state, TOLERANCE[torch.float32])
    assert torch.equal(state[counts == 0], before[counts == 0])


def check_scan_gradients(device, dtype, counts, tokens, states, channels, layout="dense"):
    rows, counts = len(counts), torch.tensor(counts, device=device)
    real = (torch.arange(tokens, device=device) < counts[:, None]).unsqueeze(-1)
    given = [values(device, dtype, rows, tokens, size, layout=layout) for size in (channels,) * 2 + (states,) * 2]
    given += [values(device, dtype, rows, tokens, channels), values(device, torch.float32, states, channels)]
    given += [values(device, torch.float32, channels) for _ in range(2)]  # float32 weights, as under autocast
    state, d_y = values(device, torch.float32, rows, states, channels), values(device, dtype, *given[0].shape) * real
    with torch.enable_grad():
        given = [tensor.requires_grad_() for tensor in given]
        y, wide = reference(ops.selective_scan, *given, state, counts)
        expected = torch.autograd.grad(y, wide[:8], d_y.cpu().double())
        with launches() as names:
            actual = torch.autograd.grad(ops.selective_scan(*given, state, counts), given, d_y)
    assert names == ["scan", "backward"]
    assert_close(state.cpu(), wide[8], TOLERANCE[torch.float32])
    for gradient, wanted in zip(actual, expected, strict=True):
        assert_close(gradient.cpu(), wanted, TOLERANCE[gradient.dtype])


@pytest.mark.parametrize(
    ("counts", "states", "channels", "layout"), [([35, 16, 0], 3, 2, "sliced"), ([2], 1, 1, "dense")]
)
def test_scan_gradients(device, dtype, counts, states, channels, layout):
    check_scan_gradients(device, dtype, counts, max(counts), states, channels, layout)


@settings(max_examples=6)
@given(data=st.data(), tokens=some([19, 1, 8, 9]), states=some([3, 1, 4]), channels=some([5, 1]), layout=layouts)
def test_scan(device, dtype, data, tokens, states, channels, layout):
    check_scan(device, dtype, [tokens, data.draw(st.integers(0, tokens))], tokens, states, channels, layout)


def test_scan_step_over_several_programs(device, dtype):
    check_scan(device, dtype, [1, 0, 1], 1, 13, 150)


@pytest.mark.parametrize("quantize", [None, "int8-all"])
def test_a_whole_model(device, quantize):
    spec = mixture({"num_layers": 2, "blocks.ssm.state_size": 2, "blocks.ssm.expand": 1})
    model, batch = inference_copy(random_model(spec, torch.float32), quantize), mixed_batch()
    with ops.reference_ops():
        expected = model(**batch.inputs()).logits
    cache, parts = model.to(device).new_cache(3, batch.entries), []
    with launches() as names:
        for columns in (slice(0, 7), slice(7, 8)):
            inputs = {name: tensor.to(device) for name, tensor in batch.inputs(columns).items()}
            parts.append(model(**inputs, cache=cache).logits.cpu())
    assert {"scan", "attend", "gemv"} <= set(names)
    assert_close(torch.cat(parts, dim=1), expected)


@pytest.mark.usefixtures("cuda")
class TestFullSizes:
    @pytest.mark.parametrize("tokens", [1, 32, 100, 1030])
    @pytest.mark.parametrize("int8", [False, True])
    def test_products(self, device, dtype, tokens, int8):
        x = values(device, dtype, tokens, 1, 2560)
        weight = values(device, torch.int8 if int8 else dtype, 4, 4400, 2560)
        check_product(x, weight, torch.randint(-1, 4, (tokens, 2)).to(device))
        if int8:
            check_product(x, weight[0], None)

    @pytest.mark.parametrize("tokens", [1, 300])
    def test_scan(self, device, dtype, tokens):
        check_scan(device, dtype, [tokens, tokens // 2], tokens, 16, 5120)

    def test_scan_gradients(self, device, dtype):
        check_scan_gradients(device, dtype, [300, 150], 300, 16, 520)

    def test_offsets_beyond_32_bits(self, device):
        if torch.cuda.mem_get_info()[0] < 2**32:
            pytest.skip("needs 4 GiB of GPU memory")
        weight = torch.zeros(130, 4096, 4096, dtype=torch.int8, device=device)
        weight[-1] = values(device, torch.int8, 4096, 4096)
        for tokens in (1, 200):
            x = values(device, torch.float32, tokens, 1, 4096)
            y = ops.expert_linear(x, weight, torch.full((tokens, 1), 129, device=device))
            assert_close(y.cpu(), reference(ops.linear, x, weight[-1])[0], TOLERANCE[x.dtype])
