"""Reordering the key and value heads of a trained block."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import noise, random_block, run_block

import blockloom as bl
from blockloom.blocks.weight_formats import INT4, INT8
from blockloom.growth.conversions.heads import reorder_kv_heads, split_heads
from blockloom.specs.kinds import AttentionSpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import WIDTH, block_specs


@settings(max_examples=25)
@given(block_specs("attention", global_kv_heads=0), st.booleans(), st.data())
@torch.no_grad()
def test_the_heads_move_and_the_output_and_the_old_tensors_stay(spec, int8, data):
    block, x = random_block(spec), noise(1, 7, WIDTH)
    for linear in (block.qkv, block.out) if int8 else ():
        values = linear.values()
        linear.use_format(INT8)
        linear.assign(values)
    order = data.draw(st.permutations(range(spec.kv_heads)))
    shared, before = block.state_dict(), copy.deepcopy(block)
    reorder_kv_heads(block, order)
    assert_close(run_block(block, x), run_block(before, x), 1e-9)
    old_keys, new_keys = (split_heads(each).keys.unflatten(0, (spec.kv_heads, -1)) for each in (before, block))
    assert torch.equal(new_keys, old_keys[list(order)])
    torch.testing.assert_close(shared, before.state_dict(), rtol=0, atol=0)
    assert [p.requires_grad for p in block.parameters()] == [p.requires_grad for p in before.parameters()]


@pytest.mark.parametrize(("head_dim", "stays_int4"), [(16, True), (8, False)])
@torch.no_grad()
def test_int4_groups_move_with_their_heads_unless_they_span_two(head_dim, stays_int4):
    block, x = random_block(AttentionSpec(num_heads=8, num_kv_heads=4, head_dim=head_dim)), noise(1, 7, WIDTH)
    values = block.out.values()
    block.out.use_format(INT4)
    block.out.assign(values)
    before = copy.deepcopy(block)
    reorder_kv_heads(block, [2, 0, 3, 1])
    assert (block.out.format is INT4) == stays_int4
    assert_close(run_block(block, x), run_block(before, x), 1e-9)


@pytest.mark.parametrize("order", [[0, 1], [0, 1, 1], [1, 2, 3], [0, 1, -1]])
def test_an_order_must_name_every_head_once(order):
    with pytest.raises(bl.InputError, match="heads 0 to 2 once"):
        reorder_kv_heads(random_block(AttentionSpec(num_heads=6, num_kv_heads=3)), order)
