"""Windows by head. `test_attention.py` compares the block with its equations; here it meets the rest of the library."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import noise, random_model, stack, tokens

import blockloom as bl
from blockloom.blocks.cpu import attention_op as cpu
from blockloom.blocks.cpu.target import SUPPORTED
from blockloom.blocks.cpu.training import attention_ops as cpu_training
from blockloom.specs import estimate
from blockloom.specs.kinds import AttentionSpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import batches, splits

PLAIN = {"num_heads": 6, "num_kv_heads": 3, "rope": True}
WINDOWED = PLAIN | {"window": 3, "sink_tokens": 1}
BY_HEAD = WINDOWED | {"global_kv_heads": 1}


def spec_of(block, **fields):
    return stack(AttentionSpec(**block), **fields)


@settings(max_examples=20)
@given(st.data())
@torch.no_grad()
def test_each_head_does_what_it_does_in_a_plain_block_or_in_a_windowed_one(data):
    """With pads, a prefix, a spout and a head mask, in any chunks."""
    fields = {"prefix_lm": True, "spout": {"size": 13}}
    model = random_model(spec_of(BY_HEAD, **fields))
    plain = bl.build(spec_of(PLAIN, **fields), dtype="float64")
    windowed = bl.build(spec_of(WINDOWED, spout={"size": 13}), dtype="float64")
    plain.load_state_dict(model.state_dict())
    windowed.load_state_dict(model.state_dict())
    batch, head_mask = data.draw(batches(model.spec)), noise(6)
    rows, length = batch.input_ids.shape
    caches = {each: each.new_cache(rows, batch.entries) for each in (model, plain, windowed)}

    def run(each, inputs):
        """The weights [B, H, T, keys], and what each head hands to the output projection [B, H, T, d]."""
        seen = []
        with each.residuals[0].block.out.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
            output = each(**inputs, cache=caches[each], head_mask=head_mask, output_attentions=True)
        real = torch.arange(seen[0].shape[1]) < inputs["attention_mask"].sum(1, keepdim=True)
        return output.attentions[0], (seen[0] * real[..., None]).unflatten(-1, (6, -1)).transpose(1, 2)

    for chunk in data.draw(splits(length, batch.prefix_end)):
        inputs = batch.inputs(chunk)
        causal = {name: value for name, value in inputs.items() if name != "token_type_ids"}
        for actual, whole, near in zip(run(model, inputs), run(plain, inputs), run(windowed, causal), strict=True):
            assert_close(actual, torch.cat([whole[:, :2], near[:, 2:]], dim=1), 1e-9)


def test_only_the_global_heads_cost_more_as_the_context_grows():
    spec, plain = spec_of(BY_HEAD), spec_of(PLAIN)
    shapes = {name: tuple(tensor.shape) for name, tensor in bl.build(spec).new_cache(2, 50).states[0].items()}
    ring, whole = (2, 2, 4, 4), (2, 1, 50, 4)
    assert shapes == {"keys": ring, "values": ring, "global_keys": whole, "global_values": whole}
    cost, short, long = estimate(spec, 50), estimate(plain, 4), estimate(plain, 50)
    assert cost.parameters == long.parameters
    assert 3 * cost.kv_cache_bytes == long.kv_cache_bytes + 2 * short.kv_cache_bytes
    assert 3 * cost.flops_per_token == long.flops_per_token + 2 * short.flops_per_token


@pytest.mark.skipif(not SUPPORTED, reason="this CPU has no kernels")
def test_the_cpu_kernels_train_and_read_both_caches_in_place():
    model, ids = random_model(spec_of(BY_HEAD), torch.float32), tokens(1, 9)
    with mock.patch.object(cpu_training, "training_attention", wraps=cpu_training.training_attention) as kernel:
        model(ids, labels=ids)
    assert kernel.call_count == 2
    with torch.no_grad():
        cache = model.new_cache(1, 10)
        model(ids, cache=cache)
        with mock.patch.object(cpu, "attention", wraps=cpu.attention) as kernel:
            model(ids[:, :1], cache=cache)
    read = [call.args[1].data_ptr() for call in kernel.call_args_list]
    assert read == [cache.states[0][name].data_ptr() for name in ("global_keys", "keys")]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (PLAIN | {"global_kv_heads": 1}, "global_kv_heads needs a window"),
        (WINDOWED | {"global_kv_heads": 3}, "below the number of key and value heads, which is 3"),
        ({"num_heads": 2, "window": 3, "global_kv_heads": 5}, "below the number of key and value heads, which is 2"),
    ],
)
def test_global_heads_need_windowed_ones_beside_them(block, message):
    with pytest.raises(bl.SpecError, match=message):
        spec_of(block)


def test_the_field_is_stored_only_where_it_is_set(tmp_path):
    assert "global_kv_heads" not in AttentionSpec(**WINDOWED).model_dump()
    bl.save(random_model(spec_of(BY_HEAD), torch.float32), tmp_path)
    assert bl.load_spec(tmp_path).blocks["only"].global_kv_heads == 1


@pytest.mark.parametrize("format", ["transformers", "gguf"])
def test_other_formats_refuse_them(format, tmp_path):
    mistral = {
        "blocks.dense": {"kind": "mlp", "intermediate_size": 32},
        "blocks.only.sink_tokens": 0,
        "schedule.ffn": [{"use": "dense"}],
    }
    with pytest.raises(bl.SpecError, match="global_kv_heads is 1"):
        bl.save(bl.build(spec_of(BY_HEAD).replace(mistral)), tmp_path / "model.gguf", format=format)
    assert not list(tmp_path.iterdir())


def test_ranks_must_divide_both_sorts_of_heads():
    block = {"num_heads": 4, "window": 3, "global_kv_heads": 1}
    with pytest.raises(bl.BlockloomError, match="global_kv_heads"):
        bl.build(spec_of(block), device="meta", tensor_parallel=2)
