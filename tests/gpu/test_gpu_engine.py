"""The engine on a GPU, compiled and replayed as CUDA graphs, against the references on a CPU."""

import copy

import pytest
import torch
from drafts import assert_drafts_change_nothing
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kernel_checks import launches
from tiny import KINDS, mixed_batch, mixture, random_model, runner_of, tokens

import blockloom as bl
from blockloom.blocks import ops
from blockloom.compile.quantize import inference_copy
from blockloom.testing import assert_close
from blockloom.testing.strategies import batches, model_specs

FOR_INT4 = {"hidden_size": 32, "blocks.moe.intermediate_size": 32}  # it takes rows in groups of 32


def engine_for(model, device, **options):
    return bl.Engine(copy.deepcopy(model).to(device), 4, 40, **options)


@torch.no_grad()
def reference(model, **inputs):
    with ops.reference_ops():
        return model(**inputs).logits


@pytest.fixture(scope="module")
def model():
    """In float32, where rounding rarely changes a route. With no capacity, a plain pass can check generated tokens."""
    return random_model(mixture({"blocks.switch.expert_capacity": None}), torch.float32)


@pytest.fixture
def engine(cuda, model):
    return engine_for(model, cuda)


def check_logits(engine, model, batch):
    logits, real = engine.logits(**batch.inputs(), decode_last=3).cpu(), batch.attention_mask
    assert_close(logits[real], reference(model, **batch.inputs())[real])


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=2, phases=[Phase.generate])  # each example compiles
@given(data=st.data())
def test_every_kind(cuda, kind, data):
    spec = data.draw(model_specs(kind, max_layers=1))
    model = random_model(spec, torch.float32)
    check_logits(engine_for(model, cuda, prefill_chunk=4), model, data.draw(batches(spec)))


@pytest.mark.parametrize("quantize", [None, "int4"])
@torch.no_grad()
def test_the_kernels_in_a_whole_model(device, quantize):
    spec = mixture(FOR_INT4 | {"num_layers": 2, "blocks.ssm.state_size": 2, "blocks.ssm.expand": 1})
    model, batch = inference_copy(random_model(spec, torch.float32), quantize), mixed_batch()
    with ops.reference_ops():
        expected = model(**batch.inputs()).logits
    cache, parts = model.to(device).new_cache(3, batch.entries), []
    with launches() as names:
        for columns in (slice(0, 7), slice(7, 8)):
            inputs = {name: tensor.to(device) for name, tensor in batch.inputs(columns).items()}
            parts.append(model(**inputs, cache=cache).logits.cpu())
    assert {"scan", "attend", "gemv"} <= set(names)
    assert_close(torch.cat(parts, dim=1), expected)


@pytest.mark.parametrize("quantize", ["int8-all", "int4"])
def test_weights_that_are_quantised(cuda, quantize):
    spec = mixture(FOR_INT4 | {"num_layers": 2, "schedule.ffn": [{"pattern": ["moe", "dense"]}]})
    quantised = inference_copy(random_model(spec, torch.float32), quantize)
    check_logits(engine_for(quantised, cuda), quantised, mixed_batch())


@pytest.mark.parametrize(
    ("dtype", "quantize"), [(torch.bfloat16, None), (torch.bfloat16, "int8"), (torch.float16, "int8")], ids=str
)
def test_weights_of_16_bits_are_as_accurate_as_the_references(cuda, dtype, quantize):
    spec = mixture({"schedule.ffn": [{"use": "moe"}], "blocks.moe.num_experts": 2})  # every token takes both
    model, ids = inference_copy(random_model(spec, dtype), quantize), tokens(3, 12)
    exact = reference(copy.deepcopy(model).double(), input_ids=ids)
    engine = engine_for(model, cuda)
    ours, plain = engine.logits(ids, decode_last=4), reference(engine.model, input_ids=ids.to(cuda))
    assert (ours.cpu() - exact).norm() <= 2 * (plain.cpu() - exact).norm()


def test_no_request_leaves_a_trace(engine, model):
    a, b = tokens(3, 6), tokens(4, 9, seed=1)
    first, _, again = (engine.generate(ids, 10, temperature=0).cpu() for ids in (a, b, a))
    assert torch.equal(first, again)
    assert torch.equal(first[:, 6:], reference(model, input_ids=first)[:, 5:-1].argmax(-1))


def test_speculation_changes_nothing(cuda, engine, model):
    speculating = engine_for(model, cuda, speculate="lookup")
    assert_drafts_change_nothing(engine, speculating, tokens(3, 5).tolist(), 35, widths=(4, 1), wrong_every=4)


def test_results_survive_later_replays(engine, model):
    ids = tokens(3, 9)
    logits, streamed = engine.logits(ids, decode_last=5), list(engine.stream(ids, 5, temperature=0))
    engine.generate(tokens(3, 9, seed=1), 8)
    assert_close(logits.cpu(), reference(model, input_ids=ids))
    assert torch.equal(torch.stack(streamed, dim=1).cpu(), engine.generate(ids, 5, temperature=0)[:, 9:].cpu())


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_decoding_never_waits_for_the_device(engine, temperature):
    engine.generate(tokens(3, 6), 4, temperature=temperature)
    runner, greedy = runner_of(engine), temperature == 0
    with torch.no_grad():
        torch.cuda.set_sync_debug_mode("error")
        try:
            runner.decode_step(4, greedy)
            runner.steps["decode", 4, greedy]()
        finally:
            torch.cuda.set_sync_debug_mode("default")
