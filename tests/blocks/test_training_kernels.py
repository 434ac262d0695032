"""Each CPU kernel's backward pass against its op's reference in float64."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from launching import launching, layouts, noise, threads
from tiny import mixture, random_model, tokens

from blockloom.blocks import ops
from blockloom.blocks.cpu import target
from blockloom.testing import assert_close

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")

sizes = st.one_of(st.integers(1, 50), st.sampled_from([255, 257, 385, 530]))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(op, count, variables, *constants, real=None):
    """The result, the gradients of `variables`, and the states among the `constants` that the op advances."""
    wide = [v if v is None else v.double().requires_grad_() for v in variables]
    exact = [c.double() if torch.is_tensor(c) and c.is_floating_point() else c for c in constants]
    with ops.reference_ops():
        expected = op(*wide, *exact)
    kept = 1 if real is None else real.unsqueeze(-1)
    d_y = torch.randn(expected.shape) * kept
    with launching(count):
        actual = op(*[v if v is None else v.requires_grad_() for v in variables], *constants)
        actual.backward(d_y)
    if expected.requires_grad:  # unless every job was skipped
        expected.backward(d_y.double())
    assert_close(actual * kept, expected * kept)
    for narrow, reference in zip(variables, wide, strict=True):
        if narrow is not None:
            assert_close(narrow.grad, torch.zeros_like(reference) if reference.grad is None else reference.grad)
    for narrow, reference in zip(constants, exact, strict=True):
        if torch.is_tensor(narrow):
            assert_close(narrow, reference)


@given(rows=sizes, n=sizes, k=sizes, count=threads, layout=layouts)
def test_linear(rows, n, k, count, layout):
    check(ops.linear, count, [noise(rows, k, layout=layout), noise(n, k, layout=layout)])


@given(data=st.data(), rows=sizes, n=sizes, k=sizes, experts=st.integers(1, 5), top=st.integers(1, 3), count=threads)
def test_experts_some_idle_and_some_tokens_skipped(data, rows, n, k, experts, top, count):
    x = noise(rows, data.draw(st.sampled_from([1, top])), k, layout=data.draw(layouts))
    choices = torch.randint(-1, data.draw(st.integers(1, experts)), (rows, top))
    check(ops.expert_linear, count, [x, noise(experts, n, k)], choices)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.float32], ids=str)
@settings(max_examples=8)
@given(rows=sizes, n=sizes, k=sizes, count=threads)
def test_gradients_flow_through_frozen_weights(dtype, rows, n, k, count):
    weight = (noise(3, n, k) * 20).to(dtype)
    check(ops.linear, count, [noise(rows, k)], weight[0])
    check(ops.expert_linear, count, [noise(rows, 1, k)], weight, torch.randint(-1, 3, (rows, 2)))


def test_a_frozen_product_keeps_neither_its_input_nor_a_copy_of_its_weight():
    x, weight, kept = noise(30, 40).requires_grad_(), noise(50, 40).bfloat16(), []

    def note(tensor):
        kept.append(tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = ops.linear(x, weight)
    assert sum(kept) == weight.nbytes + 4
    (d_x,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(d_x.sum(), x)[0], (2 * weight.float().T @ weight.float()).sum(0).expand(30, 40))


def test_a_trained_16_bit_weight_gets_its_rounded_gradient():
    x, weight = noise(30, 40), noise(50, 40).bfloat16().requires_grad_()
    with launching(2):
        ops.linear(x, weight).sum().backward()
    assert_close(weight.grad, x.sum(0).expand(50, 40), 2**-8)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@given(
    data=st.data(),
    length=st.sampled_from([1, 2, 9, 70, 150]),
    groups=st.integers(1, 3),
    repeat=st.integers(1, 4),
    size=st.sampled_from([1, 6, 16, 33, 64]),
    window=st.sampled_from([None, None, 2, 20, 100]),
    sinks=st.sampled_from([0, 4, 70]),
    count=threads,
)
def test_attention(stored, data, length, groups, repeat, size, window, sinks, count):
    rows, counts, real = ragged(data, length)
    earlier, prefix = data.draw(st.sampled_from([0, 3, 90])), data.draw(st.sampled_from([0, 5]))
    kv_end = earlier + torch.maximum(torch.arange(1, length + 1), counts.clamp(max=prefix)[:, None])
    visible = kv_end, counts, window and (kv_end - window).clamp(min=0), sinks
    q = noise(rows, length, groups * repeat, size, layout=data.draw(layouts))
    keys, values = noise(2, rows, groups, earlier + length, size).to(stored)
    assume(earlier + length > 1)  # with a single key the exact gradient is zero, so no error is small beside it
    cap, sink_logits = (
        data.draw(st.sampled_from([None, 2.0])),
        noise(groups * repeat) if data.draw(st.booleans()) else None,
    )

    def attention(sink_logits, *operands):
        return ops.attention(*operands, softmax=ops.Softmax(cap, sink_logits))

    if stored == torch.float32:
        check(attention, count, [sink_logits, q, keys, values], *visible, real=real.unsqueeze(-1))
    else:
        check(attention, count, [sink_logits, q], keys, values, *visible, real=real.unsqueeze(-1))


@given(tokens=sizes, heads=st.integers(1, 4), pairs=st.integers(1, 40), rest=st.sampled_from([0, 3, 20]), count=threads)
def test_rotary(tokens, heads, pairs, rest, count):
    x, (cos, sin) = noise(2, tokens, heads + 2, 2 * pairs + rest)[:, :, 1:-1], noise(2, 2, tokens, 1, pairs)
    check(ops.rotate, count, [x], cos, sin)


def ragged(data, length):
    counts = torch.tensor([length, *data.draw(st.lists(st.integers(0, length), max_size=3))])
    return len(counts), counts, torch.arange(length) < counts[:, None]


@given(data=st.data(), length=st.integers(1, 50), states=st.integers(1, 18), channels=st.integers(1, 140))
def test_scan(data, length, states, channels):
    rows, counts, real = ragged(data, length)
    inputs = [noise(rows, length, n, layout=data.draw(layouts)) for n in (channels, channels, states, states, channels)]
    weights = [noise(states, channels), noise(channels), noise(channels) * 3 - 3]
    check(ops.selective_scan, data.draw(threads), inputs + weights, noise(rows, states, channels), counts, real=real)


@given(data=st.data(), length=st.integers(1, 70), taps=st.integers(2, 6), channels=sizes, biased=st.booleans())
def test_convolution(data, length, taps, channels, biased):
    rows, counts, _ = ragged(data, length)
    x, bias = noise(rows, length, channels, layout=data.draw(layouts)), noise(channels) if biased else None
    check(
        ops.causal_conv, data.draw(threads), [x, noise(taps, channels), bias], noise(rows, taps - 1, channels), counts
    )


@given(rows=sizes, width=sizes, count=threads, layout=layouts)
def test_norm_and_gate(rows, width, count, layout):
    check(ops.rms_norm, count, [noise(2, rows, width, layout=layout), noise(width)], 0.1)
    check(ops.gated, count, [noise(rows, 2 * width, layout=layout) * 4])


@given(rows=sizes, classes=sizes, count=threads, shift=st.sampled_from([0, -300, 300]))
def test_cross_entropy(rows, classes, count, shift):
    targets = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < 0.3, ops.IGNORED)
    logits = noise(rows, classes + 1) + shift
    check(ops.cross_entropy, count, [torch.cat([logits, torch.full((rows, 1), -torch.inf)], 1)], targets)


def test_a_logit_that_is_not_a_number_shows_in_the_loss():
    logits = noise(3, 40)
    logits[1, 17] = torch.nan
    assert ops.cross_entropy(logits.requires_grad_(), torch.tensor([0, 1, 2])).isnan()


class TestLikeAnyModule:
    @pytest.fixture
    def models(self):
        return [random_model(mixture(), dtype).train() for dtype in (torch.float32, torch.float64)]

    @staticmethod
    def flat(loss, model, **options):
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True, **options)
        return torch.cat([gradient.flatten() for gradient in gradients])

    @staticmethod
    def loss(model):
        return model(tokens(2, 9), labels=tokens(2, 9)).loss

    def test_second_derivatives(self, models):
        actual = self.flat(self.flat(self.loss(models[0]), models[0], create_graph=True).square().sum(), models[0])
        with ops.reference_ops():
            first = self.flat(self.loss(models[1]), models[1], create_graph=True)
        assert_close(actual, self.flat(first.square().sum(), models[1]))

    def test_function_transforms(self):
        weight, x = noise(5, 7), noise(3, 7)
        each = torch.func.vmap(torch.func.grad(lambda w, row: ops.linear(row, w).sum()), (None, 0))(weight, x)
        assert_close(each, x.unsqueeze(1).expand(3, 5, 7))
