"""Latent attention against its equations, in which every head has keys and values of its own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from tiny import noise, random_block, random_model, run_block, stack, tokens

from blockloom.blocks import ops
from blockloom.blocks.rope import apply_rope
from blockloom.common.errors import SpecError
from blockloom.specs import estimate
from blockloom.specs.kinds import MLASpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import WIDTH, block_specs

SPEC = MLASpec(
    num_heads=3, kv_rank=15, q_rank=21, head_dim=10, rope_dim=4, value_dim=9, rope=True, latent_norm_eps=1e-3
)


def attend(block, x, head_mask=1):
    """The output [T, W] and the weights [H, T, T] of one row."""
    spec, length, eps = block.spec, len(x), block.spec.latent_norm_eps or 1e-5
    source = F.rms_norm(block.q_down(x), [spec.q_rank], block.q_norm.weight, eps) if spec.q_rank else x
    q_own, q_shared = block.q_proj(source).view(length, spec.num_heads, -1).split([spec.head_dim, spec.rope_dim], -1)
    latent, k_shared = block.kv_down(x).split([spec.kv_rank, spec.rope_dim], -1)
    kv = F.rms_norm(latent, [spec.kv_rank], block.kv_norm.weight, eps) @ block.kv_up.T
    k_own, v = kv.view(length, spec.num_heads, -1).split([spec.head_dim, spec.value_size], -1)
    if spec.rope:
        q_shared, k_shared = apply_rope(spec.rope, torch.arange(length)[None], q_shared[None], k_shared[None, :, None])
        q_shared, k_shared = q_shared[0], k_shared[0, :, 0]
    scores = torch.einsum("thd,shd->hts", q_own, k_own) + torch.einsum("thd,sd->hts", q_shared, k_shared)
    scores = scores * (spec.scale or (spec.head_dim + spec.rope_dim) ** -0.5)
    weights = scores.masked_fill(torch.ones(length, length).triu(1).bool(), -torch.inf).softmax(-1) * head_mask
    return block.out(torch.einsum("hts,shd->thd", weights, v).flatten(1)), weights


@settings(max_examples=20)
@given(block_specs("mla"))
@torch.no_grad()
def test_both_forms_equal_the_equations(spec):
    block, x = random_block(spec), noise(1, 5, WIDTH)
    expected = attend(block, x[0])[0]
    assert_close(run_block(block, x)[0], expected, 1e-9)  # so few queries are absorbed
    with ops.reference_ops():
        assert_close(run_block(block, x)[0], expected, 1e-9)


@torch.no_grad()
def test_heads_can_be_masked_and_their_weights_read():
    model, ids, mask = random_model(stack(SPEC)), tokens(1, 6), torch.tensor([1.0, 0.0, 0.5]).double()
    (residual,), x = model.residuals, model.embedding.weight[ids[0]]
    y, weights = attend(residual.block, residual.norm(x), mask[:, None, None])
    out = model(ids, head_mask=mask, output_attentions=True)
    assert_close(out.attentions[0][0], weights, 1e-9)
    assert_close(out.last_hidden_state[0], model.head.norm(x + y), 1e-9)


def test_the_cache_holds_one_latent_vector_and_one_shared_key_for_each_token():
    assert estimate(stack(SPEC), context=100, dtype="bfloat16").kv_cache_bytes == 100 * (15 + 4) * 2


@pytest.mark.parametrize("rope_dim", [0, 5])
def test_rotary_positions_need_whole_pairs(rope_dim):
    with pytest.raises(SpecError, match="rotary positions need an even rope_dim"):
        stack(SPEC.model_copy(update={"rope_dim": rope_dim}))
