"""The products with weights, their epilogues and the experts' gradients, against the references in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_checks import TOLERANCE, launches, layouts, reference, some, values

from blockloom.blocks import ops
from blockloom.blocks.weight_formats import FORMATS
from blockloom.testing import assert_close

pytestmark = pytest.mark.usefixtures("seeded_inference")

SPLIT = ["multiply", "add_splits"]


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


def project(x, weight, scale, bias, choices, activation, gated, residual):
    return ops.project(x, weight, scale, bias, choices, ops.Epilogue(activation, gated, residual))


def check_projection(device, dtype, format, tokens, n, k, experts, activation, gated):
    """With a bias, and unless it is `gated`, a residual. Returns the kernels' names."""
    shape, format = ((experts, n) if experts else (n,)), FORMATS[format]
    exact = values(device, torch.float32, *shape, k) * values(device, torch.float32, *shape, 1) * k**-0.5
    scale = format.scales(exact, lambda own: own)
    x, bias = values(device, dtype, tokens, 1, k, layout="sliced"), values(device, dtype, *shape)
    choices = torch.randint(-1, experts, (tokens, 2)).to(device) if experts else None
    residual = None if gated else values(device, dtype, tokens, 2 if experts else 1, n)
    weight, rest = format.quantize(exact, scale), (bias, choices, activation, gated, residual)
    with launches() as names:
        y = project(x, weight, scale, *rest)
    expected, _ = reference(project, x, format.dequantize(weight, scale), None, *rest)
    assert y.dtype == dtype
    assert y.isfinite().all()
    served = ... if choices is None else choices.cpu() >= 0
    assert_close(y.cpu()[served], expected[served], TOLERANCE[dtype])
    return names


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("sizes", "activation", "gated", "kernels"),
    [
        ((1, 70, 96, 0), "silu", True, ["gemv"]),
        ((2, 3, 4160, 0), "relu2", False, ["gemv"]),
        ((1, 10, 32, 5), "gelu", True, ["gemv"]),  # an activation that the kernels leave to torch
        ((3, 70, 608, 0), "gelu_tanh", True, SPLIT),
        ((19, 37, 544, 0), None, False, SPLIT),
        ((17, 66, 160, 0), "relu", False, ["multiply"]),
        ((21, 38, 64, 3), "silu", True, ["group", "multiply"]),
    ],
    ids=str,
)
def test_quantised_weights_with_an_epilogue(device, dtype, format, sizes, activation, gated, kernels):
    assert check_projection(device, dtype, format, *sizes, activation, gated) == kernels


def check_expert_gradients(device, dtype, stored, tokens, fan, experts, n, k):
    """No token visits the last expert. int8 weights are frozen."""
    x, weight = values(device, dtype, tokens, fan, k, layout="sliced"), values(device, stored, experts, n, k)
    choices, d_y = torch.randint(-1, experts - 1, (tokens, 2)).to(device), values(device, dtype, tokens, 2, n)
    with torch.enable_grad():
        trained = [tensor.requires_grad_() for tensor in (x, weight) if tensor.is_floating_point()]
        y, wide = reference(ops.expert_linear, x, weight, choices)
        expected = torch.autograd.grad(y, wide[: len(trained)], d_y.cpu().double())
        with launches() as names:
            actual = torch.autograd.grad(ops.expert_linear(x, weight, choices), trained, d_y)
    assert names.count("weight_gradient") == len(trained) - 1
    assert "multiply" in names
    for gradient, wanted, tensor in zip(actual, expected, trained, strict=True):
        assert gradient.dtype == tensor.dtype
        assert_close(gradient.cpu(), wanted, TOLERANCE[dtype])


@pytest.mark.parametrize(("stored", "tokens", "fan"), [(torch.float32, 45, 1), (torch.int8, 1, 2)], ids=str)
def test_expert_gradients(device, dtype, stored, tokens, fan):
    check_expert_gradients(device, dtype, stored, tokens, fan, 3, 37, 70)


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

    @pytest.mark.parametrize("tokens", [1, 8, 64, 300])
    @pytest.mark.parametrize("format", FORMATS)
    def test_quantised(self, device, dtype, format, tokens):
        check_projection(device, dtype, format, tokens, 2560, 8192, 0, None, False)
        check_projection(device, dtype, format, tokens, 1024, 2048, 16, "silu", True)

    def test_expert_gradients(self, device, dtype):
        check_expert_gradients(device, dtype, dtype, 1030, 1, 8, 1536, 2048)

    def test_offsets_beyond_32_bits(self, device):
        if torch.cuda.mem_get_info()[0] < 2**32:
            pytest.skip("needs 4 GiB of GPU memory")
        weight = torch.zeros(130, 4096, 4096, dtype=torch.int8, device=device)
        weight[-1] = values(device, torch.int8, 4096, 4096)
        for tokens in (1, 200):
            x = values(device, torch.float32, tokens, 1, 4096)
            y = ops.expert_linear(x, weight, torch.full((tokens, 1), 129, device=device))
            assert_close(y.cpu(), reference(ops.linear, x, weight[-1])[0], TOLERANCE[x.dtype])
