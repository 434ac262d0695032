"""The CPU products with quantised weights, and with an epilogue, against the reference."""

import os
import subprocess
import sys

import other_processors
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import launching, layouts, noise

from blockloom.blocks import ops
from blockloom.blocks.cpu import matmul_op, target
from blockloom.blocks.weight_formats import INT4, INT8
from blockloom.testing import assert_close

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")

formats = pytest.mark.parametrize("format", [INT8, INT4], ids=lambda format: format.name)
outputs = st.integers(1, 70) | st.sampled_from([128, 129, 300])
depths = st.sampled_from([32, 64, 96, 128, 160, 192, 256, 512, 544, 576, 1056, 4128])
threads = st.sampled_from([1, 2, 3, 16])
tokens = st.integers(1, 17) | st.sampled_from([31, 47, 48, 75])


def stored(format, values):
    if isinstance(format, torch.dtype):
        return values.to(format), None
    scale = format.scales(values, lambda own: own)
    return format.quantize(values, scale), scale


def reference(x, *arguments, **options):
    with ops.reference_ops():
        return ops.project(x.double(), *arguments, **options)


def assert_within_8_bit_rounding(y, x, values):
    """A value is rounded by at most 1/60 of the largest near it. Such errors are independent, so their squares add."""
    largest_near = torch.max_pool1d(x.abs().unsqueeze(0), 511, 1, 255)[0].double()
    deviation = ((largest_near / 60).square() @ values.double().square().T / 3).sqrt()
    assert ((y - x.double() @ values.double().T).abs() <= 4 * deviation).all()


@formats
@given(tokens=tokens, n=outputs, k=depths, layout=layouts, count=threads)
def test_integer_products_round_only_their_input(format, tokens, n, k, layout, count):
    torch.manual_seed(0)
    x = noise(tokens, k, layout=layout).mul_(10 ** torch.randint(-6, 6, (tokens, 1)).float())
    weight, scale = stored(format, torch.randn(n, k) * torch.rand(n, k // 32).repeat_interleave(32, 1))
    with launching(count):
        y = ops.project(x, weight, scale)
    assert_within_8_bit_rounding(y, x, format.dequantize(weight, scale))


@formats
@pytest.mark.parametrize("k", [96, 192, 512])
def test_every_weight_meets_its_own_input(format, k):
    """A lone value becomes a whole number near 127, so it is off by at most half of 1/125."""
    torch.manual_seed(0)
    weight, scale = stored(format, torch.randn(37, k))
    assert_close(ops.project(torch.eye(k), weight, scale), format.dequantize(weight, scale).T, 0.004)


@formats
@pytest.mark.parametrize("period", [1, 2, 4, 8, 32])
def test_the_largest_sums_do_not_overflow(format, period):
    signs = torch.stack([torch.ones(512), 1 - 2.0 * (torch.arange(512) // period % 2)])
    values = torch.cat([signs, -signs, signs.clamp(min=0), signs.clamp(max=0)])
    weight, scale = stored(format, values)
    expected = values @ format.dequantize(weight, scale).T
    assert_close(ops.project(values, weight, scale), expected, 0.02)


@formats
def test_a_token_is_rounded_alike_in_any_batch(format):
    """Only the order of the float sums may differ. Another rounding would change the result by about 1e-2."""
    torch.manual_seed(0)
    x, (weight, scale) = torch.randn(23, 576), stored(format, torch.randn(50, 576))
    x[3, 7], x[4, 500], x[5] = torch.nan, torch.inf, 0
    together = ops.project(x, weight, scale)
    alone = torch.cat([ops.project(row, weight, scale) for row in x.split(1)])
    assert not together[3:5].isfinite().any()
    assert not together[5].any()
    assert torch.equal(together.isfinite(), alone.isfinite())
    assert_close(together.nan_to_num(), alone.nan_to_num(), 1e-6)


@pytest.mark.parametrize("format", [torch.float32, torch.bfloat16, INT8, INT4], ids=["float32", "bf16", "int8", "int4"])
@settings(max_examples=60)
@given(
    tokens=tokens | st.just(150),
    n=outputs,
    k=depths.filter(lambda k: k < 2000),
    experts=st.sampled_from([None, None, 1, 5]),
    activation=st.sampled_from([None, *ops.ACTIVATIONS]),
    gated=st.booleans(),
    has_bias=st.booleans(),
    has_residual=st.booleans(),
    count=threads,
)
def test_the_epilogue_equals_its_separate_steps(
    format, tokens, n, k, experts, activation, gated, has_bias, has_residual, count
):
    torch.manual_seed(0)
    gated = gated and activation is not None
    rows = (*([experts] if experts else []), 2 * n if gated else n)
    weight, scale = stored(format, torch.randn(*rows, k) / k**0.5)
    bias = torch.randn(rows).to(torch.bfloat16 if format == torch.bfloat16 else torch.float32) if has_bias else None
    choices = torch.randint(experts, (tokens, 2)) if experts else None
    x = torch.randn(tokens, 1, k)
    epilogue = ops.Epilogue(activation, gated, torch.randn(tokens, 2 if experts else 1, n) if has_residual else None)
    with launching(count):
        fused, plain = (
            ops.project(x, weight, scale, bias, choices, epilogue),
            ops.project(x, weight, scale, None, choices),
        )
    assert_close(plain, reference(x, weight, scale, None, choices), 1e-5 if scale is None else 0.03)
    if bias is not None:
        plain = plain + (bias if choices is None else bias[choices])
    assert_close(fused, epilogue.apply(plain), 1e-5)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("tokens", [1, 3, 7])
def test_gemv_and_its_epilogue(monkeypatch, tokens, gated):
    """Only processors with bfloat16 products choose it for seven tokens, but its float32 form runs on any."""
    monkeypatch.setattr(matmul_op, "BF16_DOT", True)
    monkeypatch.setattr(matmul_op, "_ROUNDS_FROM", 100)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(tokens, 200), torch.randn(90, 200).bfloat16(), torch.randn(90).bfloat16()
    epilogue = ops.Epilogue("silu", gated, None if gated else torch.randn(tokens, 90))
    with launching(2):
        y = ops.project(x, weight, None, bias, None, epilogue, may_round=True)
    assert_close(y, reference(x, weight, None, bias, None, epilogue), 1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not target.X86, reason="Numba could not generate the x86 instructions")
@pytest.mark.parametrize(
    "arguments", ["run avx512", "run arm", "compile avx-vnni", "compile avx512", "compile avx512-vnni", "compile arm"]
)
def test_other_processors(arguments, tmp_path):
    command = [sys.executable, other_processors.__file__, *arguments.split()]
    environment = os.environ | {"BLOCKLOOM_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
