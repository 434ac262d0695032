"""The recurrent ops' CPU kernels: gradients, idle rows, and tensors of the wrong shape."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from launching import launching, layouts, noise, threads
from tiny import random_block, run_block

from blockloom.blocks import ops
from blockloom.blocks.cpu import conv_op, linear_attention_op, runtime, target
from blockloom.blocks.cpu.linear_attention_op import SPAN
from blockloom.compile.regions import has_compiler
from blockloom.specs.kinds import GatedDeltaSpec, KDASpec, Mamba2Spec, MambaSpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import WIDTH

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")

MAMBA2 = Mamba2Spec(num_heads=4, num_groups=2, state_size=5)
GATED_DELTA = GatedDeltaSpec(num_heads=4, num_key_heads=2, head_dim=7)
KDA = KDASpec(num_heads=3, head_dim=7)
both_rules = pytest.mark.parametrize("delta", [False, True])
each_block = pytest.mark.parametrize("spec", [MAMBA2, GATED_DELTA, KDA], ids=lambda spec: spec.kind)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def attention_operands(
    rows, length, groups=2, repeat=2, depth=5, width=3, fading=1.0, layout="dense", by_channel=False
):
    """q, k, v, log_decay, rate and the state."""
    heads = groups * repeat
    q, k = (noise(rows, length, groups, depth, layout=layout) for _ in range(2))
    k /= k.norm(dim=-1, keepdim=True)
    log_decay = noise(rows, length, heads, *[depth] * by_channel, layout=layout).abs_().mul_(-fading)
    rate = noise(rows, length, heads, layout=layout).sigmoid_()
    return [q, k, noise(rows, length, heads, width, layout=layout), log_decay, rate, noise(rows, heads, depth, width)]


def with_gradients(op, operands, d_y):
    """The output for real tokens, the advanced state, and the gradients. The last operand is the state."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    state = leaves[-1].clone()
    y = op(*leaves[:-1], state)
    return [y * (d_y != 0), state, *torch.autograd.grad(y, leaves, d_y.to(y.dtype))]


def assert_trains_like_the_reference(op, operands, d_y, count):
    with ops.reference_ops():
        expected = with_gradients(op, [operand.double() for operand in operands], d_y)
    with launching(count):
        actual = with_gradients(op, operands, d_y)
    for narrow, wide in zip(actual, expected, strict=True):
        assert torch.allclose(narrow.double(), wide, rtol=0, atol=1e-5 * (wide.abs().max().item() + 1e-6))


@both_rules
@pytest.mark.parametrize("by_channel", [False, True])
@settings(max_examples=15)
@given(
    counts=st.lists(st.integers(0, SPAN + 20), min_size=1, max_size=3).filter(any),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    sizes=st.tuples(st.integers(2, 40), st.integers(1, 40)),
    fading=st.sampled_from([0.02, 0, 1, 300]),
    layout=layouts,
    count=threads,
)
@example(counts=[2 * SPAN + 1], heads=(1, 3), sizes=(32, 64), fading=0.02, layout="sliced", count=2)
@example(counts=[SPAN, 0, 17], heads=(1, 2), sizes=(67, 19), fading=0.02, layout="dense", count=2)
def test_linear_attention_gradients_equal_the_reference(delta, by_channel, counts, heads, sizes, fading, layout, count):
    operands = attention_operands(len(counts), max(counts), *heads, *sizes, fading, layout, by_channel)
    counts = torch.tensor(counts)
    real = torch.arange(counts.max()) < counts[:, None]
    d_y = torch.randn(operands[2].shape) * real[..., None, None]
    assert_trains_like_the_reference(lambda *x: ops.linear_attention(*x, counts, delta), operands, d_y, count)


def test_a_repeated_key_that_never_fades_has_accurate_gradients():
    q, k, v, log_decay, rate, state = attention_operands(1, 2 * SPAN, fading=0)
    operands = [q, k[:, :1].expand_as(k), v, log_decay, torch.full_like(rate, 0.9), state]
    counts = torch.tensor([2 * SPAN])
    assert_trains_like_the_reference(lambda *x: ops.linear_attention(*x, counts, True), operands, noise(*v.shape), 1)


@settings(max_examples=20)
@given(
    counts=st.lists(st.integers(0, 70), min_size=1, max_size=3).filter(any),
    taps=st.integers(1, 5),
    channels=st.integers(1, 40) | st.just(531),
    activation=st.sampled_from([F.silu, None, torch.tanh]),
    layout=layouts,
    count=threads,
)
@example(counts=[70], taps=4, channels=531, activation=F.silu, layout="sliced", count=2)
def test_convolution_gradients_equal_the_reference(counts, taps, channels, activation, layout, count):
    rows, length, counts = len(counts), max(counts), torch.tensor(counts)
    window, windows = noise(rows, taps - 1, channels), []

    def convolve(x, weight, bias):
        windows.append(window.to(x.dtype, copy=True))
        return ops.causal_conv(x, weight, bias, windows[-1], counts, activation)

    operands = [noise(rows, length, channels, layout=layout), noise(taps, channels), noise(channels)]
    assert_trains_like_the_reference(convolve, operands, noise(rows, length, channels), count)
    assert torch.equal(windows[0].float(), windows[1])


@settings(max_examples=20)
@given(
    counts=st.lists(st.integers(0, 40), min_size=1, max_size=3).filter(any),
    taps=st.integers(1, 5),
    groups=st.integers(1, 3),
    sizes=st.lists(st.integers(1, 40) | st.just(531), min_size=1, max_size=3),
    has_bias=st.booleans(),
    activation=st.sampled_from([F.silu, None, torch.tanh]),
)
def test_a_convolution_of_pieces_equals_the_reference(counts, taps, groups, sizes, has_bias, activation):
    rows, length, channels = len(counts), max(counts), groups * sum(sizes)
    *pieces, _ = noise(rows, length, groups, sum(sizes) + 3).split([*sizes, 3], dim=-1)
    weights = noise(taps, channels).bfloat16(), noise(channels).bfloat16() if has_bias else None
    window, expected_window = noise(rows, taps - 1, channels).expand(2, -1, -1, -1).clone()
    actual = ops.causal_conv_of_pieces(pieces, *weights, window, torch.tensor(counts), activation)
    with ops.reference_ops():
        expected = ops.causal_conv_of_pieces(pieces, *weights, expected_window, torch.tensor(counts), activation)
    torch.testing.assert_close(list(actual), list(expected))
    assert torch.equal(window, expected_window)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not target.X86, reason="needs an x86 processor")
def test_the_other_vector_width(tmp_path):
    """With AVX-512, the kernels for AVX2. With AVX2, those for AVX-512, whose vectors LLVM then splits in two."""
    setup = "target.LANES, target.ROWS, target.PANEL = 16, 8, 48" if target.LANES == 8 else ""
    folder = os.path.dirname(__file__)
    selection = "gradients_equal_the_reference or the_kernel_equals"
    arguments = ["-q", "-p", "no:cacheprovider", __file__, f"{folder}/test_recurrent.py", "-k", selection]
    program = f"import pytest\nfrom blockloom.blocks.cpu import target\n{setup}\npytest.main({arguments!r})"
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    environment = os.environ | avx2 | {"BLOCKLOOM_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "7 passed" in done.stdout, done.stdout + done.stderr


def test_the_training_ops_keep_their_promises_to_the_compiler():
    *inputs, state = attention_operands(2, SPAN + 3)
    counts, d_y = torch.tensor([SPAN + 3] * 2), noise(*inputs[2].shape)
    checkpoints = linear_attention_op.training_linear_attention(*inputs, state, counts, True)[2]
    conv_inputs = noise(2, 5, 7), noise(3, 7), noise(7), noise(2, 2, 7)
    for op, arguments in (
        (linear_attention_op.training_linear_attention, (*inputs, state, counts, True)),
        (linear_attention_op.linear_attention_backward, (*inputs, counts, checkpoints, d_y, True)),
        (conv_op.causal_conv, ([noise(10, 2, 2), noise(10, 1, 3)], *conv_inputs[1:], torch.tensor([5, 2]), True)),
        (conv_op.causal_conv_backward, (*conv_inputs, noise(2, 5, 7), True)),
    ):
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


def block_gradients(block, x, run=run_block, **options):
    """Of the input and the parameters that train, for a whole row and a padded one."""
    x = x.detach().requires_grad_()
    y = run(block, x, [x.shape[1], 9])
    loss = y[0].square().sum() + y[1, :9].square().sum()
    return torch.autograd.grad(loss, [x, *(p for p in block.parameters() if p.requires_grad)], **options)


def ops_called(function):
    with torch.profiler.profile() as profile:
        result = function()
    return result, {event.name for event in profile.events()}


@each_block
@pytest.mark.parametrize(
    "backend",
    [
        None,
        pytest.param(
            "inductor", marks=[pytest.mark.slow, pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")]
        ),
    ],
)
def test_a_block_trains_through_the_kernels(spec, backend):
    block, x = random_block(spec, torch.float32).requires_grad_(), noise(2, SPAN + 5, WIDTH)
    if backend:
        torch.compiler.reset()
        block.forward = torch.compile(block.forward, backend=backend, fullgraph=True, dynamic=False)
        block_gradients(block, x)
    actual, called = ops_called(lambda: block_gradients(block, x))
    assert "blockloom_cpu::linear_attention_backward" in called
    with ops.reference_ops():
        expected = block_gradients(random_block(spec).requires_grad_(), x.double())
    for narrow, wide in zip(actual, expected, strict=True):
        assert_close(narrow, wide)


@pytest.mark.parametrize("spec", [MAMBA2, GATED_DELTA, MambaSpec(state_size=5)], ids=lambda spec: spec.kind)
def test_a_frozen_bfloat16_block_passes_gradients_through_the_kernels(spec):
    block, x = random_block(spec, torch.bfloat16).requires_grad_(False), noise(2, 20, WIDTH)
    (actual,), called = ops_called(lambda: block_gradients(block, x))
    recurrence = "scan" if spec.kind == "mamba" else "linear_attention"
    assert {f"blockloom_cpu::{recurrence}_backward", "blockloom_cpu::causal_conv_backward"} <= called
    with ops.reference_ops():
        assert_close(actual, block_gradients(block.double(), x.double())[0], 2e-2)


@each_block
def test_second_derivatives(spec):
    def second(dtype):
        block = random_block(spec, dtype).requires_grad_()
        first = block_gradients(block, x.to(dtype), create_graph=True)
        return torch.autograd.grad(first[0].square().sum(), block.in_proj.weight)[0]

    x = noise(2, 11, WIDTH)
    with ops.reference_ops():
        expected = second(torch.float64)
    assert_close(second(torch.float32), expected)


def test_training_keeps_one_state_for_each_span():
    *inputs, state = attention_operands(1, 5 * SPAN)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        ops.linear_attention(*(x.requires_grad_() for x in inputs), state, torch.tensor([5 * SPAN]), True)
    first_and_last, counts = 2 * state.nbytes, 8
    assert sum(sizes) == sum(x.nbytes for x in inputs) + 5 * state.nbytes + first_and_last + counts


def scan_operands(rows, length):
    inputs = [noise(rows, length, size) for size in (19, 19, 5, 5, 19)]
    return [*inputs, noise(5, 19), noise(19), noise(19), noise(rows, 5, 19)]


# Each op, its operands up to the state, and how many of them have a row axis first.
OPS = {
    "scan": (ops.selective_scan, scan_operands, 5),
    "conv": (ops.causal_conv, lambda b, t: [noise(b, t, 19), noise(4, 19), noise(19), noise(b, 3, 19)], 1),
    "mamba2": (ops.linear_attention, attention_operands, 5),
    "delta": (lambda *operands: ops.linear_attention(*operands, delta=True), attention_operands, 5),
}
every_op = pytest.mark.parametrize("name", OPS)
both_modes = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])


@every_op
@both_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "portable"])
@pytest.mark.parametrize("length", [1, 21])
def test_idle_rows_keep_every_bit_and_neighbours_change_nothing(name, training, dtype, length):
    op, make_operands, by_row = OPS[name]
    operands, counts = [x.to(dtype) for x in make_operands(4, length)], torch.tensor([length, 0, (length + 1) // 2, 0])
    operands[-1][3] = -0.0

    def run():
        state = operands[-1].clone()
        y = op(*(x.clone().requires_grad_(training) for x in operands[:-1]), state, counts)
        return y[2, : counts[2]], state

    clean_y, clean_state = run()
    for x in operands[:by_row]:
        x[[0, 1, 3]] = torch.nan
    y, state = run()
    assert torch.equal(y, clean_y)
    assert torch.equal(state[2], clean_state[2])
    assert torch.equal(state[[1, 3]].view(torch.int32), operands[-1][[1, 3]].view(torch.int32))


@every_op
@both_modes
def test_a_tensor_of_the_wrong_shape_never_reaches_a_kernel(name, training):
    op, make_operands, _ = OPS[name]
    operands = [*make_operands(3, 4), torch.tensor([4, 4, 4])]

    def outcome(arguments):
        try:
            return op(*(x.clone().requires_grad_(training and i == 0) for i, x in enumerate(arguments)))
        except (RuntimeError, IndexError, ValueError):
            return None

    for index, operand in enumerate(operands):
        for axis in range(operand.ndim):
            arguments = [*operands[:index], operand.narrow(axis, 0, 1), *operands[index + 1 :]]
            if name == "conv" and (index, axis) == (0, 1):
                continue  # a single token is a valid input
            launches = []
            with runtime.observe(lambda *launch, seen=launches: seen.append(launch)):
                actual = outcome(arguments)
            with ops.reference_ops():
                expected = outcome(arguments)
            assert not launches, (index, axis)
            assert actual is expected is None or torch.equal(actual, expected)


@pytest.mark.parametrize("name", ["scan", "conv"])
def test_a_learned_first_state_gets_its_gradient(name):
    op, make_operands, _ = OPS[name]
    operands, counts, d_y = make_operands(2, 5), torch.tensor([5, 5]), noise(2, 5, 19)
    actual = with_gradients(lambda *x: op(*x, counts), operands, d_y)
    with ops.reference_ops():
        expected = with_gradients(lambda *x: op(*x, counts), [x.double() for x in operands], d_y)
    assert_close(actual[-1], expected[-1])
