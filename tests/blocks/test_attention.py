"""Attention's options against equations written with an explicit mask, and the model's scales."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import new_state, noise, random_block, random_model, run_block, stack, tokens

from blockloom.blocks import ops
from blockloom.blocks.ops import attention_portable
from blockloom.blocks.rope import rope_frequencies
from blockloom.common.errors import SpecError
from blockloom.graphs.building import build
from blockloom.graphs.layout import locate
from blockloom.specs import estimate
from blockloom.specs.kinds import AttentionSpec, MLPSpec, RopeSpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import WIDTH, batches, block_specs, splits


def attend(block, x):
    """The output [T, W] and the weights [H, T, T] of one row."""
    spec, length = block.spec, len(x)
    heads, size = spec.num_heads, spec.head_size(WIDTH)
    projected = F.linear(x, block.qkv.weight, block.qkv.bias).view(length, -1, size).transpose(0, 1)
    q, (k, v) = projected[: -2 * spec.kv_heads], projected[-2 * spec.kv_heads :].chunk(2)
    q, gate = (q[::2], q[1::2].sigmoid()) if spec.output_gate else (q, 1)

    def prepared(x, norm):
        if spec.qk_norm_across_heads:
            weight = (norm.weight + spec.qk_norm_zero_centered).view(-1, 1, size)
            x = x * (x.square().mean((0, 2), keepdim=True) + 1e-5).rsqrt() * weight
        elif spec.qk_norm:
            x = F.rms_norm(x, [size], norm.weight + spec.qk_norm_zero_centered, 1e-5)
        if not spec.rope:
            return x
        angles, part = torch.arange(length)[:, None] * rope_frequencies(spec.rope, size), int(size * spec.rope.fraction)
        turn, scaling = torch.complex(angles.cos(), angles.sin()), spec.rope.scaling
        if scaling and scaling.type == "yarn":
            turn = turn * (scaling.attention_factor or max(1, 1 + math.log(scaling.factor) / 10))
        if spec.rope.interleaved:
            turned = torch.complex(x[..., :part:2], x[..., 1:part:2]) * turn
            return torch.cat([torch.view_as_real(turned).flatten(-2), x[..., part:]], dim=-1)
        turned = torch.complex(*x[..., :part].chunk(2, dim=-1)) * turn
        return torch.cat([turned.real, turned.imag, x[..., part:]], dim=-1)

    q, k = prepared(q, block.q_norm), prepared(k, block.k_norm)
    k, v = (tensor.repeat_interleave(heads // spec.kv_heads, dim=0) for tensor in (k, v))
    band = torch.ones(length, length).tril().triu(1 - (spec.window or length)).bool()
    band[:, : spec.sink_tokens] = torch.ones(length, length).tril().bool()[:, : spec.sink_tokens]
    is_global = torch.arange(heads) // (heads // spec.kv_heads) < spec.global_kv_heads
    band = torch.where(is_global[:, None, None], torch.ones(length, length).tril().bool(), band)  # one for each head
    scores = q @ k.mT * (spec.scale or size**-0.5)
    if spec.score_cap:
        scores = (scores / spec.score_cap).tanh() * spec.score_cap
    scores = scores.masked_fill(~band, -torch.inf)
    weights = scores.softmax(-1)
    if spec.sink_logits:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - block.sink_logits[:, None, None]).sigmoid()
    return F.linear((weights @ v * gate).transpose(0, 1).flatten(1), block.out.weight, block.out.bias), weights


@given(block_specs("attention"))
def test_attention_equals_its_equations(spec):
    block, x = random_block(spec), noise(1, 9, WIDTH)
    assert (block.out.bias is not None) == (spec.bias if spec.out_bias is None else spec.out_bias)
    assert_close(run_block(block, x)[0], attend(block, x[0])[0], 1e-9)


@given(
    window=st.sampled_from([4, 1, 2, 7, 100]),
    sinks=st.sampled_from([0, 3, 1, 12, 90]),
    global_kv_heads=st.sampled_from([0, 1]),
    calls=st.lists(st.tuples(*[st.sampled_from([1, 0, 1, 2, 5, 11])] * 2).filter(any), min_size=1, max_size=8),
    dtype=st.sampled_from(["float64", "float32"]),
)
@torch.no_grad()
def test_rows_that_turn_their_rings_at_their_own_pace_equal_one_pass(window, sinks, global_kv_heads, calls, dtype):
    reach = {"window": window, "sink_tokens": sinks, "global_kv_heads": global_kv_heads}
    spec, room = AttentionSpec(num_heads=4, num_kv_heads=2, rope=True, **reach), 88
    block, x = random_block(spec, getattr(torch, dtype)), noise(2, room + 11, WIDTH, dtype=getattr(torch, dtype))
    state, lengths = new_state(spec, 2, room, dtype), torch.zeros(2).long()
    expected = [attend(block, row)[0] for row in x]
    assert state["keys"].shape[2] == min(sinks + window, room)
    for cache in state.values():
        cache.fill_(torch.nan)  # as a row that is reused may hold
    for counts in calls:
        chunk = torch.stack([row[start : start + max(counts)] for row, start in zip(x, lengths, strict=True)])
        y = block(chunk, state, locate(lengths, torch.tensor(counts), max(counts), room))
        assert y.isfinite().all()
        for row, (start, count) in enumerate(zip(lengths, counts, strict=True)):
            assert_close(y[row, :count], expected[row][start : start + count])
        lengths += torch.tensor(counts)


@settings(max_examples=15)
@given(splits(9), st.sampled_from([2, 0]), st.sampled_from([0, 3]))
@torch.no_grad()
def test_a_windows_weights_cover_every_earlier_token(chunks, sinks, global_kv_heads):
    block = AttentionSpec(num_heads=4, window=3, sink_tokens=sinks, global_kv_heads=global_kv_heads)
    model, ids = random_model(stack(block)), tokens(1, 9)
    residual, cache = model.residuals[0], model.new_cache(1, 9)
    expected = attend(residual.block, residual.norm(model.embedding.weight[ids[0]]))[1]
    for chunk in chunks:
        actual = model(ids[:, chunk], cache=cache, output_attentions=True).attentions[0][0]
        assert_close(actual, expected[:, chunk, : chunk.stop], 1e-9)


@settings(max_examples=15)
@given(st.data(), st.sampled_from([2, 0]))
@torch.no_grad()
def test_a_window_ignores_the_prefix_and_counts_the_spout_as_its_first_token(data, sinks):
    whole = {"blocks.whole": {"kind": "attention", "num_heads": 2}, "schedule.mixer": [{"pattern": ["only", "whole"]}]}
    windowed = AttentionSpec(num_heads=4, window=3, sink_tokens=sinks)
    spec = stack(windowed, 2, spout={"size": 13}).replace(whole | {"prefix_lm": True})
    batch = data.draw(batches(spec))
    weights = random_model(spec)(**batch.inputs(), output_attentions=True).attentions[0]
    real = F.pad(batch.attention_mask, (int(batch.spout is not None), 0), value=True)
    place = real.cumsum(1)
    lag = place[:, -batch.input_ids.shape[1] :, None] - place[:, None]
    seen = (lag >= 0) & ((lag < 3) | (place[:, None] <= sinks)) & real[:, None] & batch.attention_mask[:, :, None]
    assert torch.equal(weights > 0, seen[:, None].expand_as(weights))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "chunks"])
@pytest.mark.parametrize("spout", [False, True])
@pytest.mark.parametrize(
    ("window", "sinks", "global_kv_heads"), [(3, 0, 0), (3, 2, 0), (9, 6, 0), (3, 2, 1), (None, 0, 0)]
)
def test_training_gives_the_references_gradients(dtype, spout, window, sinks, global_kv_heads, monkeypatch):
    monkeypatch.setattr(attention_portable, "CHUNK", 4)
    reach = {"window": window, "sink_tokens": sinks, "global_kv_heads": global_kv_heads}
    block = AttentionSpec(num_heads=4, num_kv_heads=2, rope=True, **reach)
    model, ids = random_model(stack(block, spout={"size": 13}), dtype).train(), tokens(2, 23)
    inputs = {"attention_mask": torch.arange(23) >= torch.tensor([[0], [9]]), "labels": ids}
    if spout:
        inputs["spout"] = noise(2, 13, dtype=dtype)

    def gradients():
        found = torch.autograd.grad(model(ids, **inputs).loss, list(model.layers.parameters()))
        return torch.cat([gradient.flatten() for gradient in found])

    with ops.reference_ops():
        expected = gradients()
    assert_close(gradients(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "chunks"])
@pytest.mark.parametrize("options", [{"window": 8}, {"window": 8, "sink_tokens": 2}, {"dropout": 0.1}], ids=str)
def test_training_keeps_memory_linear_in_the_length(dtype, options, monkeypatch):
    monkeypatch.setattr(attention_portable, "CHUNK", 32)
    model = random_model(stack(AttentionSpec(num_heads=2, **options)), dtype).train()

    def saved_bytes(length):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(tokens(1, length))
        return sum(storage.nbytes() for storage in storages.values())

    assert saved_bytes(512) <= 4 * saved_bytes(128)


@pytest.mark.parametrize("window", [None, 5])
def test_the_backward_pass_drops_the_same_weights_as_the_forward(window, monkeypatch):
    monkeypatch.setattr(attention_portable, "CHUNK", 4)
    q, keys, values = noise(1, 11, 2, 3), noise(1, 1, 11, 3), torch.eye(11).double()[None, None].requires_grad_()
    q, keys, kv_end = F.pad(q, (0, 8)), F.pad(keys, (0, 8)), torch.arange(1, 12)[None]
    visible = ops.Visible(kv_end, torch.tensor([11]), window and (kv_end - window).clamp(min=0))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        dropped = ops.attention(q, keys, values, *visible, dropout=0.5, window=window)  # with these values, the weights
    weights = ops.attention_weights(q, keys, visible).transpose(1, 2)
    assert 0.3 < (dropped > 0).sum() / (weights > 0).sum() < 0.7
    assert_close(dropped, 2 * weights * (dropped > 0))
    dropped.sum().backward()
    assert_close(values.grad[0, 0, :, 0], dropped.sum((0, 1, 2)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("options", [{}, {"window": 4, "sink_tokens": 2}, {"window": 4, "global_kv_heads": 1}], ids=str)
@pytest.mark.parametrize("length", [1, 5])
@torch.no_grad()
def test_stale_entries_do_no_harm_and_an_idle_row_keeps_its_state(dtype, options, length):
    spec = AttentionSpec(num_heads=4, num_kv_heads=2, **options)
    block, x = random_block(spec, getattr(torch, dtype)), noise(3, length, WIDTH, dtype=getattr(torch, dtype))
    state, counts = new_state(spec, 3, 20, dtype), torch.tensor([length, 0, 1])
    for cache in state.values():
        cache.fill_(torch.nan)
    y = block(x, state, locate(torch.zeros(3).long(), counts, length, 20))
    assert y.isfinite().all()
    assert_close(y[2, :1], attend(block, x[2, :1])[0])
    assert all(cache[1].isnan().all() for cache in state.values())


def test_a_prefix_needs_attention_without_a_window():
    with pytest.raises(SpecError, match="prefix_lm: needs an attention layer without a window"):
        stack(AttentionSpec(num_heads=4, window=3), prefix_lm=True)


def test_a_window_bounds_the_cost():
    bounded, plain = stack(AttentionSpec(num_heads=4, window=16)), stack(AttentionSpec(num_heads=4))
    assert estimate(bounded, 4096) == estimate(plain, 16)
    assert estimate(bounded, 7) == estimate(plain, 7)
    assert estimate(stack(AttentionSpec(num_heads=4, window=12, sink_tokens=4)), 4096) == estimate(plain, 16)


def test_sinks_need_a_window():
    with pytest.raises(SpecError, match="sink_tokens needs a window"):
        stack(AttentionSpec(num_heads=4, sink_tokens=4))


def test_a_spec_without_sinks_is_stored_without_the_field():
    assert "sink_tokens" not in AttentionSpec(num_heads=4, window=3).model_dump()
    assert AttentionSpec(num_heads=4, window=3, sink_tokens=2).model_dump()["sink_tokens"] == 2


@pytest.mark.parametrize("truncate", [True, False])
@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_yarn_equals_transformers(truncate, fraction):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    shared = {"factor": 4.0, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": truncate}
    theirs = {"rope_type": "yarn", "rope_theta": 5e4, "original_max_position_embeddings": 512}
    theirs |= shared | {"partial_rotary_factor": fraction}
    config = LlamaConfig(head_dim=64, max_position_embeddings=2048, rope_parameters=theirs)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](config)
    rope = RopeSpec(theta=5e4, fraction=fraction, scaling=shared | {"type": "yarn", "original_length": 512})
    assert rope_frequencies(rope, 64).tolist() == pytest.approx(frequencies.tolist(), rel=1e-5)
    assert rope.scaling.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize("placement", ["pre", "post_branch", "post"])
def test_the_models_scales_and_zero_centered_norms(placement):
    options = {"norm": {"zero_centered": True, "placement": placement}, "head": {"logit_divisor": 8.0}}
    spec = stack(MLPSpec(intermediate_size=17), embedding_scale=3.0, residual_scale=0.2, **options)
    model, ids = random_model(spec), tokens(2, 5)
    x, (residual,) = 3 * model.embedding.weight[ids], model.residuals

    def norm(x, module=residual.norm):
        return F.rms_norm(x, [WIDTH], 1 + module.weight, spec.norm.eps)

    f = residual.block.transform
    y = {"pre": x + f(norm(x)) / 5, "post_branch": x + norm(f(x)) / 5, "post": norm(x + f(x) / 5)}[placement]
    assert_close(model(ids).logits, norm(y, model.head.norm) @ model.head.out.weight.T / 8, 1e-10)
    assert not build(spec).head.norm.weight.any()
