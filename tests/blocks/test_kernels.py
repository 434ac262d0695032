"""Each CPU kernel against its op's reference."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from launching import launching, layouts, noise, threads

from blockloom.blocks import ops
from blockloom.blocks.cpu import target
from blockloom.testing import assert_close

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def weights(dtype, *shape):
    return torch.randint(-127, 128, shape, dtype=dtype) if dtype == torch.int8 else torch.randn(shape).to(dtype)


def may_round(x, dtype, wanted):
    """Whether a product may round x, which is then given values that rounding doesn't change."""
    if allowed := wanted and dtype in (torch.bfloat16, torch.int8):
        x.copy_(x.bfloat16())
    return allowed


sizes = st.one_of(st.integers(1, 70), st.sampled_from([127, 128, 129, 260, 511, 1024, 1061]))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@given(
    tokens=st.integers(1, 16) | st.integers(17, 110),
    n=sizes,
    k=sizes,
    layout=layouts,
    rounds=st.booleans(),
    count=threads,
)
def test_linear(dtype, tokens, n, k, layout, rounds, count):
    torch.manual_seed(0)
    x, weight = noise(tokens, k, layout=layout), weights(dtype, n, k)
    with launching(count):
        y = ops.linear(x, weight, may_round(x, dtype, rounds))
    assert_close(y, x.double() @ weight.double().T, 1e-5)


def test_linear_rounds_its_input_no_more_than_to_bfloat16():
    torch.manual_seed(0)
    x, weight = noise(40, 300), weights(torch.bfloat16, 50, 300)
    rounded = x.bfloat16() if target.BF16_DOT else x
    assert_close(ops.linear(x, weight, True), rounded.double() @ weight.double().T, 1e-5)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@given(
    tokens=st.sampled_from([1, 2, 5, 9, 33, 150]),
    experts=st.integers(1, 6),
    top_k=st.integers(1, 3),
    shared=st.booleans(),
    rounds=st.booleans(),
    n=sizes,
    k=sizes,
    layout=layouts,
    count=threads,
)
def test_expert_linear(dtype, tokens, experts, top_k, shared, rounds, n, k, layout, count):
    torch.manual_seed(0)
    x = noise(2, tokens, 1 if shared else top_k, k, layout=layout)
    weight = weights(dtype, experts, n, k)
    choices = torch.randint(-1, experts, (2, tokens, top_k))
    choices[choices == 2] = 0  # a crowded expert, and an idle one
    with launching(count):
        y = ops.expert_linear(x, weight, choices, may_round(x, dtype, rounds))
    with ops.reference_ops():
        assert_close(y, ops.expert_linear(x.double(), weight, choices), 1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
@given(
    counts=st.lists(st.integers(0, 20), min_size=1, max_size=3),
    channels=sizes,
    states=st.sampled_from([1, 3, 16, 37]),
    spread=st.sampled_from([1, 30]),
    layout=layouts,
    count=threads,
)
def test_scan(dtype, counts, channels, states, spread, layout, count):
    torch.manual_seed(0)
    rows, length, counts = len(counts), max(1, *counts), torch.tensor(counts)
    u, dt, gate = (noise(rows, length, channels, layout=layout).mul_(spread) for _ in range(3))
    b, c = (noise(rows, length, states, layout=layout) for _ in range(2))
    arguments = (u, dt, b, c, gate, weights(dtype, states, channels), *weights(dtype, 2, channels))
    state = noise(rows, states, channels)
    expected_state = state.double()
    with launching(count):
        y = ops.selective_scan(*arguments, state, counts)
    with ops.reference_ops():
        expected = ops.selective_scan(*(tensor.double() for tensor in arguments), expected_state, counts)
    real = torch.arange(length) < counts[:, None]
    assert y.isfinite().all()
    assert_close(y[real], expected[real], 1e-5)
    assert_close(state, expected_state, 1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
@given(
    rows=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 70)), min_size=1, max_size=3),
    limit=st.sampled_from([1, 2, 7, 70, 70]),
    groups=st.integers(1, 3),
    repeat=st.integers(1, 5),
    size=st.sampled_from([1, 6, 16, 33, 64, 80]),
    window=st.sampled_from([None, None, 1, 20, 100]),
    sinks=st.sampled_from([0, 0, 4, 70]),
    sharpness=st.sampled_from([1, 8]),
    cap=st.sampled_from([None, None, 2.0, 1e4]),
    learns_sinks=st.booleans(),
    layout=layouts,
    count=threads | st.just(16),
)
def test_attention_reads_only_the_filled_cache(
    dtype, rows, limit, groups, repeat, size, window, sinks, sharpness, cap, learns_sinks, layout, count
):
    torch.manual_seed(0)
    lengths, counts = torch.tensor(rows).T
    counts = counts.clamp(max=limit)
    length, entries = max(1, int(counts.max())), int((lengths + counts).max()) + 3
    real = torch.arange(length) < counts[:, None]
    kv_end = torch.where(real, lengths[:, None] + torch.arange(length) + 1, 1)
    kv_start = window and (kv_end - window).clamp(min=0)
    q = noise(len(rows), length, groups * repeat, size, layout=layout).mul_(sharpness)
    keys, values = weights(dtype, 2, len(rows), groups, entries, size)
    visible = kv_end, counts, kv_start, sinks
    softmax = ops.Softmax(cap, weights(dtype, groups * repeat) * 3 if learns_sinks else None)
    with ops.reference_ops():
        expected = ops.attention(q.double(), keys, values, *visible, softmax=softmax)
    unfilled = (torch.arange(entries) >= (lengths + counts)[:, None])[:, None, :, None]
    with launching(count):
        y = ops.attention(
            q, *(cache.masked_fill(unfilled, torch.nan) for cache in (keys, values)), *visible, softmax=softmax
        )
    assert y.isfinite().all()
    assert_close(y[real], expected[real], 2e-5)


@pytest.mark.parametrize(("length", "window", "sinks"), [(1, None, 0), (400, None, 0), (400, 90, 0), (400, 90, 5)])
@pytest.mark.parametrize("count", [1, 16])
def test_attention_over_a_long_cache(length, window, sinks, count):
    """Threads share one head's keys in decoding, and many panels share each block of keys in prefill."""
    torch.manual_seed(0)
    q, (keys, values) = noise(2, length, 6, 40), weights(torch.bfloat16, 2, 2, 2, 1100, 40)
    kv_end = torch.tensor([[700], [130]]) + torch.arange(length) + 1
    visible = kv_end, torch.tensor([length, length]), window and (kv_end - window).clamp(min=0), sinks
    with ops.reference_ops():
        expected = ops.attention(q.double(), keys, values, *visible)
    with launching(count):
        assert_close(ops.attention(q, keys, values, *visible), expected, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@settings(max_examples=25)
@given(
    rows=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 70)), min_size=1, max_size=3),
    limit=st.sampled_from([1, 2, 70, 70]),
    heads=st.sampled_from([1, 3, 16, 29]),
    rank=st.sampled_from([64, 5, 75]),
    sizes=st.tuples(st.sampled_from([16, 1, 11]), st.sampled_from([8, 0, 3]), st.sampled_from([16, 2, 29])),
    layout=layouts,
    count=threads,
)
@example(rows=[(140, 1), (0, 0)], limit=1, heads=16, rank=512, sizes=(128, 64, 128), layout="dense", count=2)
@example(rows=[(100, 70), (3, 25)], limit=70, heads=3, rank=75, sizes=(11, 3, 29), layout="dense", count=2)
def test_latent_attention_reads_only_the_filled_cache(dtype, rows, limit, heads, rank, sizes, layout, count):
    torch.manual_seed(0)
    (own, shared, width), (lengths, counts) = sizes, torch.tensor(rows).T
    counts = counts.clamp(max=limit)
    length, entries = max(1, int(counts.max())), int((lengths + counts).max()) + 3
    real = torch.arange(length) < counts[:, None]
    kv_end = torch.where(real, lengths[:, None] + torch.arange(length) + 1, 1)
    q = noise(len(rows), length, heads, own + shared, layout=layout)
    latents = weights(dtype, len(rows), 1, entries, rank + shared)
    up = weights(dtype, heads, own + width, rank) / rank**0.5
    with ops.reference_ops():
        expected = ops.latent_attention(q.double(), latents, up, kv_end, counts)
    latents = latents.masked_fill((torch.arange(entries) >= (lengths + counts)[:, None])[:, None, :, None], torch.nan)
    with launching(count):
        y = ops.latent_attention(q, latents, up, kv_end, counts)
    assert y.isfinite().all()
    assert_close(y[real], expected[real], 2e-5)


def run_python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(target.LANES <= 8, reason="the other tests already run the narrow kernels")
def test_the_kernels_for_avx2():
    others = [__file__.replace("test_kernels", name) for name in ("test_training_kernels", "test_row_wise")]
    selection = [*others, "-k", "(dtype1 or dtype2 or (test_attention and float32) or rotary) and not avx2"]
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    assert " passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, *selection, **features)
