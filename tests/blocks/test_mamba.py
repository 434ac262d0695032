"""Mamba against its equations, and the associative scan against the sequential one."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from tiny import mixture, new_state, noise, random_block, random_model, run_block, stack, tokens

from blockloom.blocks import ACTIVATIONS
from blockloom.blocks.ops import reference_ops
from blockloom.blocks.ops.associative_scan import CHUNK, associative_scan
from blockloom.blocks.ops.scan import sequential_scan
from blockloom.compile.regions import has_compiler
from blockloom.graphs.layout import locate
from blockloom.specs.kinds import AttentionSpec, MambaSpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import WIDTH, block_specs


@pytest.mark.parametrize("length", [1, 2, 3, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 2 * CHUNK + 5])
@pytest.mark.parametrize("pace", [1e-3, 1.0, 1e3], ids=["slow", "even", "forgetful"])
def test_the_associative_scan_equals_the_sequential_one(length, pace):
    rows, states, channels = 2, 5, 7
    u, step = noise(2, rows, length, channels, seed=1)
    b, c = noise(2, rows, length, states, seed=2)
    leaves = u, step.abs() * pace, -noise(states, channels).exp(), b, c, noise(rows, states, channels, seed=3)
    leaves = [leaf.clone().requires_grad_() for leaf in leaves]

    def results(scan):
        y, last = scan(*leaves)
        loss = (y * noise(*y.shape, seed=4)).sum() + (last * noise(*last.shape, seed=5)).sum()
        return y, last, *torch.autograd.grad(loss, leaves)

    for actual, expected in zip(results(associative_scan), results(sequential_scan), strict=True):
        assert_close(actual, expected, 1e-10)


@settings(max_examples=15)
@given(block_specs("mamba"))
def test_mamba_equals_its_equations(spec):
    block, x = random_block(spec), noise(1, 7, WIDTH)
    u, gate = F.linear(x[0], block.in_proj.weight, block.in_proj.bias).chunk(2, dim=-1)
    u = F.conv1d(F.pad(u.T, (spec.conv_size - 1, 0)), block.conv_weight.T[:, None], block.conv_bias, groups=u.shape[1])
    u = ACTIVATIONS[spec.activation](u.T)
    selection = (u @ block.x_proj.weight.T).split([spec.rank(WIDTH), spec.state_size, spec.state_size], dim=-1)
    if spec.inner_norms:
        norms = block.dt_norm, block.b_norm, block.c_norm
        selection = [F.rms_norm(s, s.shape[1:], norm.weight, 1e-5) for s, norm in zip(selection, norms, strict=True)]
    dt, b, c = selection
    step, h, y = F.softplus(F.linear(dt, block.dt_proj.weight, block.dt_bias)), 0, []
    for t in range(7):
        h = torch.exp(-step[t] * block.A_log.exp()) * h + torch.outer(b[t], step[t] * u[t])
        y.append((c[t] @ h + block.D * u[t]) * F.silu(gate[t]))
    assert_close(run_block(block, x)[0], F.linear(torch.stack(y), block.out_proj.weight, block.out_proj.bias), 1e-10)


def test_gradients_through_several_layers_equal_the_reference():
    model, ids = random_model(mixture()), tokens(2, CHUNK + 5)
    mask = torch.arange(CHUNK + 5) >= torch.tensor([[0], [9]])

    def gradients():
        return torch.autograd.grad(model(ids, mask, ids, spout=noise(2, 13)).loss, list(model.parameters()))

    with reference_ops():
        reference = gradients()
    for actual, expected in zip(gradients(), reference, strict=True):
        assert expected.any()
        assert_close(actual, expected, 1e-9)


@pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")
def test_compiled_gradients_through_several_layers_and_chunks_equal_a_plain_loop():
    spec, ids = stack(MambaSpec(state_size=5, expand=1), num_layers=3), tokens(2, CHUNK + 5)
    model, exact = random_model(spec, torch.float32), random_model(spec)
    torch.compiler.reset()
    torch.compile(model, fullgraph=True, dynamic=False)(ids, labels=ids).loss.backward()
    with reference_ops():
        exact(ids, labels=ids).loss.backward()
    for actual, expected in zip(model.parameters(), exact.parameters(), strict=True):
        assert_close(actual.grad, expected.grad)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["portable", "kernels"])
@pytest.mark.parametrize("block", [MambaSpec(), AttentionSpec(num_heads=4, num_kv_heads=2)], ids=lambda b: b.kind)
def test_training_memory_is_linear_in_length(block, dtype):
    model = random_model(stack(block, num_layers=2), dtype)

    def saved_bytes(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            model(tokens(1, length))
        return sum(sizes)

    short, medium, long = (saved_bytes(chunks * CHUNK) for chunks in (2, 4, 6))
    assert long - medium == medium - short


@pytest.mark.parametrize(("name", "tolerance"), [("bfloat16", 2e-2), ("float16", 2e-3)])
@torch.no_grad()
def test_16_bit_state_does_not_drift(name, tolerance):
    """Activations are 16-bit too, as on a GPU. The tolerance is a few roundings, however many steps are taken."""
    spec, dtype = MambaSpec(state_size=5, dt_rank=3, expand=1), getattr(torch, name)
    block, x = random_block(spec, dtype), noise(1, 2000, WIDTH).to(dtype)
    block.A_log -= 7  # a memory of about a thousand tokens, whose decay 16 bits would round to one
    state, one = new_state(spec, 1, 1, name), torch.ones(1, dtype=torch.int64)
    context = locate(one - 1, one, 1, 1)
    actual = torch.cat([block(step, state, context) for step in x.split(1, dim=1)], dim=1)
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    assert_close(actual[:, -200:], run_block(block.double(), x.double())[:, -200:], tolerance)
