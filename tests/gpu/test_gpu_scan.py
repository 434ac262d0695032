"""The scan's kernels against the reference in float64, on a GPU or in Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_checks import TOLERANCE, launches, layouts, reference, some, values

from blockloom.blocks import ops
from blockloom.testing import assert_close

pytestmark = pytest.mark.usefixtures("seeded_inference")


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


@pytest.mark.usefixtures("cuda")
class TestFullSizes:
    @pytest.mark.parametrize("tokens", [1, 300])
    def test_scan(self, device, dtype, tokens):
        check_scan(device, dtype, [tokens, tokens // 2], tokens, 16, 5120)

    def test_scan_gradients(self, device, dtype):
        check_scan_gradients(device, dtype, [300, 150], 300, 16, 520)
