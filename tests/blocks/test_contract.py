"""What every registered block kind must do."""

from typing import Literal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import KINDS, new_state, noise, random_block, run_block

from blockloom.blocks import BLOCKS, Block, register_block
from blockloom.blocks.ops import reference_ops
from blockloom.graphs.layout import locate
from blockloom.specs import BLOCK_SPECS, BlockSpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import WIDTH, block_specs, splits

every_kind = pytest.mark.parametrize("kind", KINDS)
few = settings(max_examples=15)


def test_every_kind_has_a_module():
    assert BLOCKS.keys() == BLOCK_SPECS.keys()


@every_kind
@few
@given(data=st.data())
def test_the_spec_counts_the_module(kind, data):
    spec = data.draw(block_specs(kind))
    assert spec.parameters(WIDTH) == sum(parameter.numel() for parameter in random_block(spec).parameters())
    assert 0 < spec.active_parameters(WIDTH) <= spec.parameters(WIDTH)


@every_kind
@few
@given(data=st.data(), length=st.sampled_from([33, 1, 2, 7]))
def test_default_ops_equal_the_reference(kind, data, length):
    block = random_block(data.draw(block_specs(kind)), torch.float32)
    x, counts = noise(3, length, WIDTH, dtype=torch.float32), [length, length // 2, 1]
    real = torch.arange(length) < torch.tensor(counts).unsqueeze(1)
    with torch.no_grad():
        actual = run_block(block, x, counts)
        with reference_ops():
            assert_close(actual[real], run_block(block, x, counts)[real])
    assert actual.isfinite().all()


@every_kind
@few
@given(data=st.data(), pads=st.integers(0, 2))
def test_chunks_and_pads_leave_the_state_of_one_pass(kind, data, pads):
    spec = data.draw(block_specs(kind))
    block, x = random_block(spec), noise(2, 9, WIDTH)

    def run(chunks, pads):
        state, outputs = new_state(spec, 2, 12), []
        for chunk in chunks:
            count = chunk.stop - chunk.start
            context = locate(torch.full((2,), chunk.start), torch.full((2,), count), count + pads, 12)
            outputs.append(block(torch.cat([x[:, chunk], 9 * noise(2, pads, WIDTH)], 1), state, context)[:, :count])
        return {"output": torch.cat(outputs, dim=1), **state}

    with torch.no_grad():
        actual, expected = run(data.draw(splits(9)), pads), run([slice(0, 9)], 0)
    for name in expected:
        assert_close(actual[name], expected[name], 1e-10)


@every_kind
@few
@given(data=st.data())
def test_training_leaves_the_input_alone_and_eval_is_deterministic(kind, data):
    block, x = random_block(data.draw(block_specs(kind))), noise(2, 5, WIDTH)
    before = run_block(block, x)
    run_block(block.train(), x)
    assert torch.equal(x, noise(2, 5, WIDTH))
    assert torch.equal(run_block(block.eval(), x), before)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "dropout" in BLOCK_SPECS[kind].model_fields])
@settings(max_examples=3)
@given(data=st.data())
def test_dropout_acts_in_training(kind, data):
    spec = data.draw(block_specs(kind))
    quiet = {name: 0.0 for name in ("router_jitter",) if name in type(spec).model_fields}
    x = noise(2, 5, WIDTH)
    for rate in (0.0, 0.5):
        block = random_block(spec.model_copy(update=quiet | {"dropout": rate}))
        torch.manual_seed(0)
        assert torch.allclose(run_block(block.train(), x), run_block(block.eval(), x)) == (rate == 0)


@every_kind
@settings(max_examples=4)
@given(data=st.data())
def test_gradients_equal_finite_differences(kind, data):
    block, x = random_block(data.draw(block_specs(kind))), noise(2, 5, WIDTH).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: run_block(block, x), x, fast_mode=True)


def test_a_kind_cannot_be_registered_twice():
    class Impostor(BlockSpec):
        kind: Literal["mlp"] = "mlp"

    with pytest.raises(ValueError, match="'mlp' is already registered"):
        register_block(Impostor)(Block)
