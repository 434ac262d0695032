"""The kernels between the products of a compiled batch, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import launching, noise, threads

from blockloom.blocks import ops
from blockloom.blocks.cpu import row_wise_ops, target

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@dtypes
@given(rows=st.integers(1, 20), width=st.integers(1, 70), count=threads)
def test_norm(dtype, rows, width, count):
    torch.manual_seed(0)
    x, weight = noise(rows, width + 3)[:, 3:], noise(width).to(dtype)
    with launching(count):
        y = row_wise_ops.norm(x, weight, 0.01)
    torch.testing.assert_close(y, ops.rms_norm(x, weight, 0.01))


@dtypes
@given(
    tokens=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 1)), min_size=1, max_size=20),
    groups=st.integers(1, 3),
    size=st.integers(1, 40),
    count=threads,
)
def test_only_real_tokens_are_stored(dtype, tokens, groups, size, count):
    torch.manual_seed(0)
    slots, counts = torch.tensor(tokens).T.contiguous()
    k, v = noise(len(tokens), 2 * groups, size).chunk(2, dim=1)
    cache = noise(2, len(tokens), groups, 5, size).to(dtype)
    expected = cache.clone()
    ops.store_entries(*expected, k.unsqueeze(1), v.unsqueeze(1), slots.unsqueeze(1), counts)
    with launching(count):
        row_wise_ops.store_entries(*cache, k, v, slots, counts)
    assert torch.equal(cache, expected)


@dtypes
def test_entries_are_rounded_as_torch_rounds_them(dtype):
    high = torch.arange(2**16, dtype=torch.int32).unsqueeze(1) << 16
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    k = (high | low).view(torch.float32).view(1, 1, -1)
    cache = torch.zeros(2, 1, 1, 1, k.numel(), dtype=dtype)
    row_wise_ops.store_entries(*cache, k, k, torch.tensor([0]), torch.tensor([1]))
    torch.testing.assert_close(cache[0, 0], k.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_slot_outside_the_cache_writes_nothing():
    memory, k = torch.zeros(2, 4, 1, 3, 8), torch.ones(2, 1, 8)
    row_wise_ops.store_entries(*memory[:, 1:3], k, k, torch.tensor([-1, 3]), torch.tensor([1, 1]))
    assert not memory.any()


@pytest.mark.parametrize(("rows", "tokens", "uses_kernels"), [(3, 1, True), (1, 1, False), (3, 2, False)])
def test_a_compiled_step_uses_them_for_one_token_in_several_rows(rows, tokens, uses_kernels):
    called = set()

    def backend(graph, inputs):
        called.update(node.target for node in graph.graph.nodes)
        return graph

    def step(keys, values):
        k = ops.rotate(ops.rms_norm(x, weight, 0.01), angles.cos(), angles.sin())
        ops.store_entries(keys, values, k, x, torch.arange(tokens).expand(rows, -1), torch.arange(rows) + 1 & 1)

    x, weight, angles = noise(rows, tokens, 2, 10), noise(10), noise(rows, tokens, 1, 4)
    actual, expected = noise(2, rows, 2, 5, 10).expand(2, -1, -1, -1, -1, -1).clone()
    torch.compiler.reset()
    torch.compile(step, backend=backend, fullgraph=True)(*actual)
    step(*expected)
    torch.testing.assert_close(actual, expected)
    kernels = {row_wise_ops.norm, row_wise_ops.rotate, row_wise_ops.store_entries}
    assert called & kernels == (kernels if uses_kernels else set())
