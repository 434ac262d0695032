"""Whatever the shapes of its operands, an op gives what its reference gives, or raises. No kernel reads past one."""

import contextlib

import pytest
import torch
from tiny import random_model, stack, tokens

from blockloom.blocks import ops
from blockloom.blocks.cpu import runtime, target
from blockloom.common.errors import InputError
from blockloom.specs.kinds import AttentionSpec
from blockloom.testing import assert_close

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")

REFUSALS = RuntimeError, IndexError, ValueError
KV_END = torch.arange(1, 6).repeat(2, 1)
# A tuple stands for random values of that shape.
CALLS = {
    "linear": (ops.linear, (2, 5, 12), (6, 12)),
    "expert_linear": (ops.expert_linear, (5, 2, 12), (3, 6, 12), torch.arange(10).view(5, 2) % 2 - 1),
    "rms_norm": (ops.rms_norm, (2, 5, 12), (12,), 0.1),
    "gated": (ops.gated, (5, 12)),
    "cross_entropy": (ops.cross_entropy, (5, 12), torch.tensor([0, 11, 3, 4, 5])),
    "rotate": (ops.rotate, (2, 5, 3, 12), (2, 5, 1, 6), (2, 5, 1, 6)),
    "attention": (ops.attention, (2, 5, 4, 6), (2, 2, 5, 6), (2, 2, 5, 6), KV_END, torch.tensor([5, 5]), KV_END // 2),
    "latent_attention": (ops.latent_attention, (2, 5, 4, 6), (2, 1, 5, 9), (4, 7, 7), KV_END, torch.tensor([5, 5])),
}


def misshapen(tensor):
    """Copies that are cut short on one axis, or have an axis more or less."""
    for axis, size in enumerate(tensor.shape):
        for length in {1, size - 1} - {0, size}:
            yield tensor.narrow(axis, 0, length).clone()
    yield from (tensor[None], tensor[0])


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", CALLS)
def test_an_op_agrees_with_its_reference_or_launches_nothing(name, trains):
    op, *operands = CALLS[name]
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(value, generator=generator) if isinstance(value, tuple) else value for value in operands]
    launches = []
    for index, operand in enumerate(operands):
        for changed in misshapen(operand) if torch.is_tensor(operand) else ():
            first, *rest = *operands[:index], changed, *operands[index + 1 :]
            first = first.detach().requires_grad_(trains)
            launches.clear()
            actual = None
            with runtime.observe(lambda *launch: launches.append(launch)), contextlib.suppress(*REFUSALS):
                actual = op(first, *rest)
            if launches and actual is not None:
                with ops.reference_ops():
                    assert_close(actual, op(first, *rest))
            else:
                assert not launches or name == "cross_entropy"  # which checks the classes after its first pass


def test_top_k_of_too_few_scores_stays_in_range():
    assert ops.top_k(torch.randn(3, 2), 4).max() < 2


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_a_compiled_graph_notices_a_changed_shape(trains):
    product = torch.compile(ops.linear, backend="aot_eager", dynamic=True, fullgraph=True)
    x = torch.randn(5, 12, requires_grad=trains)
    assert_close(product(x, torch.eye(7, 12)), x[:, :7])
    with pytest.raises(RuntimeError):
        product(x, torch.eye(7, 11))


def test_a_weight_that_shrinks_before_the_backward_pass_is_refused():
    model = random_model(stack(AttentionSpec(num_heads=4)), torch.float32).train()
    loss, weight = model(tokens(2, 5), labels=tokens(2, 5)).loss, model.residuals[0].block.out.weight
    weight.data = weight.data[:1].clone()
    with pytest.raises(InputError, match="changed its shape"):
        loss.backward()


@torch.no_grad()
def test_a_short_bias_is_broadcast_or_refused():
    x, weight = torch.ones(5, 12), torch.ones(6, 12)
    assert ops.project(x, weight, bias=torch.arange(1.0, 7)[:1]).eq(13).all()
    with pytest.raises(RuntimeError, match="size"):
        ops.project(x, weight, bias=torch.ones(5))
