"""Attention models against a transformer written out with an explicit mask, and no packing or cache."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tiny import mixed_batch, mixture, noise, random_model, stack

from blockloom.blocks.rope import rope_frequencies
from blockloom.specs.kinds import RopeSpec
from blockloom.specs.options import NormSpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import WIDTH, batches, block_specs, instances


def affine(linear, x):
    return F.linear(x, linear.weight, linear.bias)


def normed(spec, norm, x):
    if spec.norm.type == "layer":
        return F.layer_norm(x, [WIDTH], norm.weight, norm.bias, spec.norm.eps)
    return F.rms_norm(x, [WIDTH], norm.weight, spec.norm.eps)


def residual(spec, module, branch, x):
    norm = module.norm
    if spec.norm.placement == "sandwich":
        return x + normed(spec, module.post_norm, branch(normed(spec, norm, x)))
    if spec.norm.placement == "pre":
        return x + branch(normed(spec, norm, x))
    return normed(spec, norm, x + branch(x)) if spec.norm.placement == "post" else x + normed(spec, norm, branch(x))


def rotated(x, positions, rope):
    angles = positions[:, None, :, None] * rope_frequencies(rope, x.shape[-1])
    turned = torch.complex(*x.chunk(2, dim=-1)) * torch.complex(angles.cos(), angles.sin())
    return torch.cat([turned.real, turned.imag], dim=-1)


class Transformer:
    """The model's weights, run on a whole padded batch. It keeps what it sees on the way."""

    def __init__(self, model, batch, head_mask, positions=None):
        spec, self.real, self.head_mask = model.spec, batch.attention_mask, head_mask
        self.positions = (self.real.cumsum(1) - int(batch.spout is None)).clamp(min=0)
        self.positions = self.positions if positions is None else positions
        self.visible = torch.ones(self.real.shape[1], self.real.shape[1]).tril().bool()
        if batch.token_type_ids is not None:
            self.visible = self.visible | batch.token_type_ids[:, None].bool()
        self.visible = self.visible & self.real[:, None]
        self.spout = None
        if batch.spout is not None:
            vector = batch.spout.double()
            for layer in model.spout.layers:
                vector = affine(layer, vector).tanh()
            self.spout = affine(model.spout.out, vector).chunk(spec.num_layers, dim=-1)
            self.visible = F.pad(self.visible, (1, 0), value=True)

        self.attentions, self.hidden_states = [], []
        x = model.embedding.weight[batch.input_ids] + model.positions.weight[self.positions]
        for index, layer in enumerate(model.layers):
            self.hidden_states.append(x)
            if index == 1:  # the first ext layer
                x = x + layer.mixer.positions.weight[self.positions]
            x = residual(spec, layer.mixer, partial(self.attend, index, layer.mixer.block), x)
            if index >= 1:
                x = residual(spec, layer.ffn, partial(self.feed_forward, layer.ffn.block), x)
        x = normed(spec, model.head.norm, x) if spec.norm.final else x
        x = F.silu(affine(model.head.projection, x))
        self.hidden_states.append(x)
        self.logits = x @ model.embedding.weight.T + model.head.logit_bias

    def feed_forward(self, block, x):
        return affine(block.down, F.silu(affine(block.up, x)))

    def attend(self, index, block, x):
        heads, groups, size = block.spec.num_heads, block.spec.kv_heads, block.spec.head_size(WIDTH)
        q, k, v = affine(block.qkv, x).unflatten(-1, (-1, size)).transpose(1, 2).split([heads, groups, groups], dim=1)
        if block.spec.rope:
            q, k = rotated(q, self.positions, block.spec.rope), rotated(k, self.positions, block.spec.rope)
        if self.spout is not None:
            key, value = self.spout[index].reshape(len(x), 2, groups, 1, size).unbind(1)
            k, v = torch.cat([key, k], dim=2), torch.cat([value, v], dim=2)
        k, v = (tensor.repeat_interleave(heads // groups, dim=1) for tensor in (k, v))
        weights = (q @ k.mT / math.sqrt(size)).masked_fill(~self.visible[:, None], -torch.inf).softmax(-1)
        weights = weights.masked_fill(~self.real[:, None, :, None], 0) * self.head_mask[index, :, None, None]
        self.attentions.append(weights)
        return affine(block.out, (weights @ v).transpose(1, 2).flatten(2))


def keeps_lengths(rope):
    return rope.scaling is None or rope.scaling.type != "yarn"


@st.composite
def transformers(draw):
    """Three attention layers, of which the last two have ext blocks."""
    options = {"learned_positions": 20, "prefix_lm": True, "spout": {"size": 13, "depth": 2}}
    head = {"tied": True, "projection": "silu", "logit_bias": True}
    plain = {"window": None, "qk_norm": False, "output_gate": False, "scale": None}  # tests/blocks covers these
    plain |= {"qk_norm_across_heads": False, "score_cap": None, "sink_logits": False}
    plain |= {"sink_tokens": 0, "global_kv_heads": 0}
    rope = draw(st.none() | instances(RopeSpec, fraction=1.0, interleaved=False).filter(keeps_lengths))
    block, norm = draw(block_specs("attention", rope=rope, **plain)), draw(instances(NormSpec, zero_centered=False))
    spec = stack(block, 3, norm=norm, head=head, **options)
    ext = {"blocks.ext": {"kind": "ext", "intermediate_size": 17}, "schedule.ffn": [{"use": "ext", "start": 1}]}
    return random_model(spec.replace(ext))


@given(transformers(), st.data())
def test_prefix_spout_and_padding_equal_masked_attention(model, data):
    batch, heads = data.draw(batches(model.spec)), model.spec.blocks["only"].num_heads
    expected, real = Transformer(model, batch, torch.ones(3, heads)), batch.attention_mask
    out = model(**batch.inputs(), output_hidden_states=True)
    assert_close(out.logits[real], expected.logits[real], 1e-9)
    for actual, hidden in zip(out.hidden_states, expected.hidden_states, strict=True):
        assert_close(actual[real], hidden[real], 1e-9)


@given(transformers(), st.data(), st.booleans())
def test_attention_weights_with_head_masks_and_given_positions(model, data, by_layer):
    batch, heads = data.draw(batches(model.spec)), model.spec.blocks["only"].num_heads
    head_mask = (noise(3, heads) if by_layer else noise(heads)).clamp(0, 1)
    positions, real = (batch.input_ids % 2 + 1).cumsum(1), batch.attention_mask
    expected = Transformer(model, batch, head_mask.expand(3, -1), positions)
    out = model(**batch.inputs(), head_mask=head_mask, position_ids=positions, output_attentions=True)
    assert_close(out.logits[real], expected.logits[real], 1e-9)
    for actual, weights in zip(out.attentions, expected.attentions, strict=True):
        assert_close(actual, weights, 1e-9)


def test_attention_weights_on_a_filled_cache_cover_its_entries_then_the_call():
    model, batch = random_model(mixture()), mixed_batch()
    cache = model.new_cache(3, batch.entries)
    model(**batch.inputs(slice(0, 5)), cache=cache)
    lengths = cache.lengths.tolist()
    later = model(**batch.inputs(slice(5, 8)), cache=cache, output_attentions=True).attentions
    for actual, whole in zip(later, model(**batch.inputs(), output_attentions=True).attentions, strict=True):
        for row, length in enumerate(lengths):
            earlier = F.pad(batch.attention_mask[row, :5], (1, 0), value=True)  # the spout, then the real tokens
            cached = F.pad(whole[row, :, 5:, :6][..., earlier], (0, max(lengths) - length))
            assert_close(actual[row], torch.cat([cached, whole[row, :, 5:, 6:]], dim=-1), 1e-9)


@pytest.mark.parametrize("scaling", [None, "linear", "llama3"])
def test_rotary_frequencies(scaling):
    rope = RopeSpec(theta=500.0, scaling=scaling and {"type": scaling, "factor": 8.0, "original_length": 128})
    expected = []
    for frequency in (500 ** (-pair / 8) for pair in range(8)):
        turns = 128 * frequency / math.tau
        kept = {None: 1, "linear": 0, "llama3": min(max((turns - 1) / 3, 0), 1)}[scaling]
        expected.append(frequency * (kept + (1 - kept) / 8))
    assert rope_frequencies(rope, 16).tolist() == pytest.approx(expected, rel=1e-5)
