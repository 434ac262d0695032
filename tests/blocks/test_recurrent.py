"""Mamba-2, Gated DeltaNet and the short convolution against their equations, and the op under the first two."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiny import new_state, noise, random_block, run_block, stack

from blockloom.blocks import ACTIVATIONS, ops
from blockloom.blocks.cpu import runtime, target
from blockloom.blocks.ops.chunked_attention import CHUNK, chunked_attention
from blockloom.blocks.ops.linear_attention import sequential_attention
from blockloom.graphs.building import build
from blockloom.graphs.layout import locate
from blockloom.specs.kinds import GatedDeltaSpec, Mamba2Spec
from blockloom.testing import assert_close
from blockloom.testing.strategies import WIDTH, block_specs

few = settings(max_examples=15)
both_rules = pytest.mark.parametrize("delta", [False, True])
both_blocks = pytest.mark.parametrize(
    "spec",
    [Mamba2Spec(num_heads=4, num_groups=2, state_size=5), GatedDeltaSpec(num_heads=4, num_key_heads=2, head_dim=7)],
    ids=lambda spec: spec.kind,
)


def affine(linear, x):
    return F.linear(x, linear.weight, linear.bias)


def convolved(block, x):
    weight = block.conv_weight.T.unsqueeze(1)
    return F.conv1d(F.pad(x.T, (block.spec.conv_size - 1, 0)), weight, block.conv_bias, groups=x.shape[1]).T


@few
@given(block_specs("short_conv"))
def test_short_conv_equals_its_equation(spec):
    block, x = random_block(spec), noise(1, 7, WIDTH)
    b, c, u = affine(block.in_proj, x[0]).chunk(3, dim=-1)
    assert_close(run_block(block, x)[0], affine(block.out_proj, c * convolved(block, b * u)), 1e-10)


@few
@given(block_specs("mamba2"))
def test_mamba2_equals_its_equations(spec):
    block, x = random_block(spec), noise(1, 7, WIDTH)
    heads, groups, size, states = spec.num_heads, spec.num_groups, spec.head_size(WIDTH), spec.state_size
    projected, inner = affine(block.in_proj, x[0]), heads * size
    if scales := spec.projection_scales:
        sizes = torch.tensor([inner, inner, groups * states, groups * states, heads])
        projected = projected * torch.tensor(list(dict(scales).values())).repeat_interleave(sizes)
    mixed = ACTIVATIONS[spec.activation](convolved(block, projected[:, inner:-heads]))
    u, (b, c) = mixed[:, :inner].reshape(7, heads, size), mixed[:, inner:].reshape(7, 2, groups, states).unbind(1)
    step = F.softplus(projected[:, -heads:] + block.dt_bias).clamp(spec.min_step, spec.max_step or torch.inf)
    y = block.D[:, None] * u
    for head in range(heads):
        h, group = 0, head * groups // heads
        for t in range(7):
            h = torch.exp(-step[t, head] * block.A_log[head].exp()) * h
            h = h + step[t, head] * torch.outer(u[t, head], b[t, group])
            y[t, head] += h @ c[t, group]
    y, gate = y.flatten(1), F.silu(projected[:, :inner])
    if spec.output_norm == "after_gate":
        y, gate = y * gate, 1
    if spec.output_norm != "none":
        y = y.view(7, groups if spec.grouped_norm else 1, -1)
        y = F.rms_norm(y, y.shape[-1:], eps=1e-5).flatten(1) * block.norm.weight
    y = y * gate
    assert_close(run_block(block, x)[0], affine(block.out_proj, y), 1e-10)


@few
@given(block_specs("gated_delta"))
def test_gated_delta_equals_its_equations(spec):
    block, x = random_block(spec), noise(1, 7, WIDTH)
    heads, groups, n, p = spec.num_heads, spec.key_heads, spec.head_dim, spec.value_size
    projected, repeat = affine(block.in_proj, x[0]), heads // groups
    q, k, v, gate = projected[:, : -2 * heads].reshape(7, groups, -1).split([n, n, repeat * p, repeat * p], dim=-1)
    beta, dt = projected[:, -2 * heads :].reshape(7, groups, 2, repeat).permute(2, 0, 1, 3).flatten(2)
    mixed = ACTIVATIONS[spec.activation](convolved(block, torch.cat([part.flatten(1) for part in (q, k, v)], dim=1)))
    qk, v = mixed[:, : 2 * groups * n].reshape(7, 2, groups, n), mixed[:, 2 * groups * n :].reshape(7, heads, p)
    q, k = (qk / (qk.norm(dim=-1, keepdim=True) ** 2 + 1e-6).sqrt()).repeat_interleave(repeat, dim=2).unbind(1)
    alpha, beta = torch.exp(-block.A_log.exp() * F.softplus(dt + block.dt_bias)), beta.sigmoid()
    beta = 2 * beta if spec.negative_eigenvalues else beta
    y = torch.zeros_like(v)
    for head in range(heads):
        memory = torch.zeros(p, n).double()
        for t in range(7):
            erase = torch.eye(n) - beta[t, head] * torch.outer(k[t, head], k[t, head])
            memory = alpha[t, head] * memory @ erase + beta[t, head] * torch.outer(v[t, head], k[t, head])
            y[t, head] = memory @ q[t, head] / n**0.5
    y = F.rms_norm(y, [p], block.norm.weight, spec.output_norm_eps or 1e-5).flatten(1) * F.silu(gate.flatten(1))
    assert_close(run_block(block, x)[0], affine(block.out_proj, y), 1e-10)


@few
@given(block_specs("kda"))
def test_kda_equals_its_equations(spec):
    block, x = random_block(spec), noise(1, 7, WIDTH)
    heads, n = spec.num_heads, spec.head_dim
    qkv, beta, dt, gate = affine(block.in_proj, x[0]).split([3 * heads * n, heads, spec.rank, spec.rank], dim=-1)
    q, k, v = ACTIVATIONS[spec.activation](convolved(block, qkv)).reshape(7, 3, heads, n).unbind(1)
    q, k = (part / (part.norm(dim=-1, keepdim=True) ** 2 + 1e-6).sqrt() for part in (q, k))
    step = F.softplus(affine(block.dt_proj, dt) + block.dt_bias).view(7, heads, n)
    alpha, beta, y = torch.exp(-block.A_log.exp()[:, None] * step), beta.sigmoid(), torch.zeros_like(v)
    for head in range(heads):
        memory = torch.zeros(n, n).double()
        for t in range(7):
            erase = torch.eye(n) - beta[t, head] * torch.outer(k[t, head], k[t, head])
            memory = erase @ alpha[t, head].diag() @ memory + beta[t, head] * torch.outer(k[t, head], v[t, head])
            y[t, head] = q[t, head] @ memory / n**0.5
    y = F.rms_norm(y, [n], block.norm.weight, 1e-5).flatten(1) * affine(block.gate_proj, gate).sigmoid()
    assert_close(run_block(block, x)[0], affine(block.out_proj, y), 1e-10)


def operands(rows, length, groups=2, repeat=2, depth=5, width=3, fading=1.0, by_channel=False):
    """q, k, v, log_decay, rate and the state, in float64."""
    heads = groups * repeat
    q, k = (F.normalize(noise(rows, length, groups, depth, seed=seed), dim=-1) for seed in (1, 2))
    log_decay, rate = -fading * noise(rows, length, heads, seed=3).abs(), noise(rows, length, heads, seed=4).sigmoid()
    if by_channel:  # some channels fade at once while others hardly do
        log_decay = -fading * noise(rows, length, heads, depth, seed=3).abs() * torch.logspace(-4, 0, depth)
    return [q, k, noise(rows, length, heads, width, seed=5), log_decay, rate, noise(rows, heads, depth, width, seed=6)]


@both_rules
@pytest.mark.parametrize("length", [1, 2, 11, CHUNK, CHUNK + 1, 2 * CHUNK + 7])
@pytest.mark.parametrize("fading", [0.01, 300])
@pytest.mark.parametrize("by_channel", [False, True])
def test_chunks_give_the_values_and_gradients_of_the_reference(delta, length, fading, by_channel):
    inputs = [tensor.requires_grad_() for tensor in operands(2, length, fading=fading, by_channel=by_channel)]

    def run(attend):
        outputs = attend(*inputs, delta)
        return *outputs, *torch.autograd.grad(outputs, inputs, [noise(*output.shape) for output in outputs])

    with torch.autograd.graph.save_on_cpu():
        eager = run(chunked_attention)
    for results in (eager, run(torch.ops.blockloom.chunked_attention)):
        for actual, expected in zip(results, run(sequential_attention), strict=True):
            assert torch.allclose(actual, expected, rtol=1e-9, atol=1e-11)


def test_a_repeated_key_that_never_fades_stays_accurate():
    q, k, v, log_decay, rate, h = operands(1, 2 * CHUNK, fading=0)
    inputs = q, k[:, :1].expand_as(k), v, log_decay, torch.ones_like(rate), h
    actual = chunked_attention(*(tensor.float() for tensor in inputs), True)
    assert_close(actual[0], sequential_attention(*inputs, True)[0])


@both_rules
def test_the_chunked_op_keeps_its_promises_to_the_compiler(delta):
    inputs = [tensor.requires_grad_() for tensor in operands(2, 5)]
    torch.library.opcheck(torch.ops.blockloom.chunked_attention.default, (*inputs, delta))


def spaced(x, layout):
    """The same values in float32; whatever lies between them in memory is NaN."""
    if layout == "dense":
        return x.float()
    if layout == "strided":
        return torch.stack([x, x * torch.nan], dim=-1).float()[..., 0]
    return F.pad(x.flatten(2), (3, 2), value=torch.nan).float()[..., 3:-2].view(x.shape)


@pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")
@both_rules
@given(
    counts=st.lists(st.integers(0, 50), min_size=1, max_size=3).filter(any),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    sizes=st.tuples(*[st.integers(1, 70) | st.sampled_from([64, 128, 131])] * 2),
    fading=st.sampled_from([0.02, 0, 1, 300]),
    layout=st.sampled_from(["dense", "sliced", "strided"]),
    threads=st.integers(1, 3),
    by_channel=st.booleans(),
)
@example(counts=[1, 0, 1], heads=(1, 3), sizes=(128, 64), fading=1, layout="sliced", threads=2, by_channel=False)
@example(counts=[17, 0, 1], heads=(3, 1), sizes=(128, 75), fading=300, layout="sliced", threads=2, by_channel=True)
def test_the_kernel_equals_the_reference(delta, counts, heads, sizes, fading, layout, threads, by_channel):
    *inputs, expected_state = operands(len(counts), max(counts), *heads, *sizes, fading, by_channel)
    counts, before, launches = torch.tensor(counts), expected_state.float(), []
    with ops.reference_ops():
        expected = ops.linear_attention(*inputs, expected_state, counts, delta)
    state, usual = before.clone(), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with runtime.observe(lambda *launch: launches.append(launch)):
            actual = ops.linear_attention(*(spaced(x, layout) for x in inputs), state, counts, delta)
    finally:
        torch.set_num_threads(usual)
    real = torch.arange(actual.shape[1]) < counts.unsqueeze(1)
    assert len(launches) == 1
    assert actual.isfinite().all()
    assert_close(actual[real], expected[real], 1e-5)
    assert_close(state, expected_state, 1e-5)
    assert torch.equal(state[counts == 0], before[counts == 0])


@both_blocks
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_16_bit_weights_change_only_the_products(spec, dtype):
    block, x = random_block(spec, dtype), noise(2, 20, WIDTH, dtype=torch.float32)
    actual = run_block(block, x)
    assert_close(actual, run_block(block.double(), x.double()), 2e-2 if dtype == torch.bfloat16 else 1e-4)


@both_blocks
@torch.no_grad()
def test_16_bit_state_does_not_drift(spec):
    """Activations are 16-bit too, as on a GPU."""
    block, x = random_block(spec, torch.bfloat16), noise(1, 2000, WIDTH).bfloat16()
    block.A_log -= 7  # a memory of about a thousand tokens, whose decay 16 bits would round to one
    state, one = new_state(spec, 1, 1, "bfloat16"), torch.ones(1, dtype=torch.int64)
    context = locate(one - 1, one, 1, 1)
    actual = torch.cat([block(step, state, context) for step in x.split(1, dim=1)], dim=1)
    assert_close(actual[:, -200:], run_block(block.double(), x.double())[:, -200:], 2e-2)


@both_blocks
def test_a_compiled_graph_is_flat_in_length_and_an_exported_one_is_plain(spec):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = random_block(spec, torch.float32)

        def forward(self, x, lengths, state):
            return self.block(x, state, locate(lengths, lengths + x.shape[1], x.shape[1], x.shape[1]))

    def arguments(length):
        return noise(1, length, WIDTH).float(), torch.zeros(1).long(), new_state(spec, 1, 1, "float32")

    module, nodes = Wrapper(), []
    compiled = torch.compile(
        module, backend=lambda graph, _: nodes.append(len(graph.graph.nodes)) or graph, fullgraph=True, dynamic=False
    )
    for length in (5, 3 * CHUNK):
        compiled(*arguments(length))
    assert nodes[0] == nodes[1]
    program = torch.export.export(module, arguments(11))
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    assert_close(program.module()(*arguments(11)), module(*arguments(11)))


@both_blocks
def test_a_fresh_block_has_the_papers_time_steps_and_decays(spec):
    block = build(stack(spec)).residuals[0].block
    step, rate = F.softplus(block.dt_bias), block.A_log.exp()
    assert ((step >= 1e-3) & (step <= 1e-1) & (rate >= 1) & (rate <= 16)).all()
    assert 0 < block.conv_weight.abs().max() <= 0.5
