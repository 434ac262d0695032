"""The kernels of the convolution and of linear attention, against their references in float64."""

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import IS_INTERPRETED, TOLERANCE, launches, reference, values

from blockloom.blocks import ops
from blockloom.testing import assert_close

pytestmark = pytest.mark.usefixtures("seeded_inference")

# Whether each has the delta rule, and a decay for each channel.
RULES = {"mamba2": (False, False), "gated_delta": (True, False), "kda": (True, True)}
TF32 = 2**-8  # it drops all but 10 bits of each operand, and a write passes through several products


def real_tokens(counts, tokens):
    return torch.arange(tokens, device=counts.device) < counts[:, None]


def check_convolution(device, dtype, counts, tokens, taps, channels, activation, layout="dense"):
    rows, counts = len(counts), torch.tensor(counts, device=device)
    x, window = (
        values(device, dtype, rows, tokens, channels, layout=layout),
        values(device, torch.float32, rows, taps - 1, channels),
    )
    weights = values(device, dtype, taps, channels), values(device, dtype, channels) if activation else None
    expected, wide = reference(ops.causal_conv, x, *weights, window, counts, activation)
    real = real_tokens(counts, tokens)
    x[~real] = torch.nan
    with launches() as names:
        y = ops.causal_conv(x, *weights, window, counts, activation)
    assert names == ["convolve"]
    assert y.isfinite().all()
    assert_close(y[real].cpu(), expected[real.cpu()], TOLERANCE[dtype])
    assert torch.equal(window.cpu().double(), wide[3])


@pytest.mark.parametrize(
    ("counts", "taps", "channels", "activation", "layout"),
    [
        ([1, 0, 1], 4, 131, F.silu, "sliced"),
        ([35, 2, 0, 16], 4, 5, None, "transposed"),
        ([3, 1], 2, 1, F.relu, "dense"),
        ([40, 7], 19, 3, F.silu, "dense"),
    ],
)
def test_convolution(device, dtype, counts, taps, channels, activation, layout):
    check_convolution(device, dtype, counts, max(counts), taps, channels, activation, layout)


def check_linear_attention(device, dtype, rule, counts, heads, groups, depth, width, layout="dense", extreme=False):
    """If `extreme`, every key is the same, the rates reach 2, and a few tokens decay the state to nothing."""
    (delta, by_channel), rows, tokens, counts = RULES[rule], len(counts), max(counts), torch.tensor(counts).to(device)
    q, k = (values(device, dtype, rows, tokens, groups, depth, layout=layout) for _ in range(2))
    k.copy_(F.normalize((k[:, :1].expand_as(k) if extreme else k).float(), dim=-1))
    v = values(device, dtype, rows, tokens, heads, width, layout=layout)
    log_decay = -(2 * values(device, torch.float32, rows, tokens, heads, *[depth] * by_channel) - 4).exp()
    rate = values(device, torch.float32, rows, tokens, heads).sigmoid()
    if extreme:
        log_decay[:, 3::17], rate = -1e4, 2 * rate
    state, real = values(device, torch.float32, rows, heads, depth, width), real_tokens(counts, tokens)
    before, inputs = state.clone(), (q, k, v, log_decay, rate)
    expected, wide = reference(ops.linear_attention, *inputs, state, counts, delta)
    for tensor in inputs:
        tensor[~real] = torch.nan
    with launches() as names:
        y = ops.linear_attention(*inputs, state, counts, delta)
    in_chunks = tokens > 16 and dtype != torch.float32
    assert names == (["within_chunks", "across_chunks"] if in_chunks else ["step"])
    assert y.isfinite().all()
    tolerance = TF32 if in_chunks and not IS_INTERPRETED else TOLERANCE[torch.float32]
    assert_close(y[real].cpu(), expected[real.cpu()], tolerance)
    assert_close(state.cpu(), wide[5], tolerance)
    assert torch.equal(state[counts == 0], before[counts == 0])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("counts", "sizes", "layout"),
    [([1, 0], (4, 2, 130, 17), "sliced"), ([5, 2], (2, 2, 3, 1), "transposed"), ([33, 0, 20], (2, 1, 5, 67), "sliced")],
    ids=["decode", "few", "chunks"],
)
def test_linear_attention(device, dtype, rule, counts, sizes, layout):
    if IS_INTERPRETED and (dtype == torch.float32) != (max(counts) == 5):
        pytest.skip("the interpreter is slow, and one dtype runs all the code")
    check_linear_attention(device, dtype, rule, counts, *sizes, layout)


@pytest.mark.parametrize("rule", RULES)
def test_repeated_keys_and_strong_decays(device, rule):
    check_linear_attention(device, torch.float16, rule, [64], 1, 1, 16, 3, extreme=True)


def test_a_decode_step_scales_queries_and_keys_itself(device, dtype):
    q, k, v = (values(device, dtype, 2, 1, heads, size) for heads, size in ((2, 19), (2, 19), (4, 5)))
    k[0, 0, 0] = 0
    rate, state = values(device, torch.float32, 2, 1, 4).sigmoid(), values(device, torch.float32, 2, 4, 19, 5)
    arguments = q, k, v, -rate, rate, state, torch.ones(2, dtype=torch.int64, device=device)
    expected, wide = reference(ops.gated_delta_rule, *arguments)
    with launches() as names:
        assert_close(ops.gated_delta_rule(*arguments).cpu(), expected, TOLERANCE[torch.float32])
    assert names == ["step"]
    assert_close(state.cpu(), wide[5], TOLERANCE[torch.float32])


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("tokens", [1, 8, 300])
class TestFullSizes:
    def test_convolution(self, device, dtype, tokens):
        check_convolution(device, dtype, [tokens, tokens // 2], tokens, 4, 8192, F.silu)

    @pytest.mark.parametrize(
        ("rule", "sizes"),
        [
            ("mamba2", (128, 8, 128, 64)),
            ("mamba2", (24, 1, 256, 128)),
            ("gated_delta", (32, 16, 128, 128)),
            ("kda", (32, 32, 128, 128)),
        ],
        ids=str,
    )
    def test_linear_attention(self, device, dtype, tokens, rule, sizes):
        check_linear_attention(device, dtype, rule, [tokens, tokens // 2], *sizes)
