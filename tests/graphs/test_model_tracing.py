"""The whole forward is one graph, whatever the routes and lengths."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tiny import KINDS, mixed_batch, mixture, random_model, stack, tokens

from blockloom.testing import assert_close
from blockloom.testing.strategies import block_specs


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def traced(model, **options):
    """The model under `fullgraph`, and a list that gets the size of each graph."""
    sizes = []

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    return torch.compile(model, backend=backend, fullgraph=True, **options), sizes


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=1, phases=[Phase.generate])
@given(data=st.data())
@torch.no_grad()
def test_graph_size_is_flat_in_length(kind, data):
    model = random_model(stack(data.draw(block_specs(kind))), torch.float32)
    compiled, sizes = traced(model, dynamic=False)
    for ids in tokens(2, 35), tokens(2, 99):
        assert_close(compiled(ids).logits, model(ids).logits)
    assert sizes == [sizes[0]] * 2


def test_training_with_every_input_and_loss_is_one_graph():
    weights = {"blocks.moe.balance_loss_weight": 0.1, "blocks.switch.z_loss_weight": 0.2}
    model, batch = random_model(mixture(weights)).train(), mixed_batch()
    compiled, sizes = traced(model)
    asked = {"output_hidden_states": True, "output_attentions": True, "output_router_logits": True}
    for seed in range(2):  # other routes and paddings
        batch.input_ids, batch.attention_mask = tokens(3, 8, seed), batch.attention_mask.roll(1, 0)
        actual, expected = (run(**batch.inputs(), labels=batch.input_ids, **asked) for run in (compiled, model))
        for name in ("logits", "loss", "aux_loss", "z_loss"):
            assert_close(actual[name], expected[name], 1e-9)
        for name in ("hidden_states", "attentions", "router_logits"):
            for pair in zip(actual[name], expected[name], strict=True):
                assert_close(*pair, 1e-9)
        gradients = (torch.autograd.grad(out.loss, list(model.parameters())) for out in (actual, expected))
        for pair in zip(*gradients, strict=True):
            assert_close(*pair, 1e-9)
    assert len(sizes) == 1


def test_new_routes_and_lengths_on_a_cache_compile_nothing():
    model, ids = random_model(mixture({"num_layers": 2})), tokens(3, 60)
    (compiled, sizes), cache, logits = traced(model), model.new_cache(3, 60), []
    for part in ids.split([5, 2, 40, 13], dim=1):
        part = part.clone()
        torch._dynamo.mark_dynamic(part, 1)
        logits.append(compiled(part, cache=cache).logits)
    assert_close(torch.cat(logits, dim=1), model(ids).logits, 1e-9)
    assert len(sizes) == 1


def test_a_traced_call_may_have_more_columns_than_the_cache_has_entries():
    model, batch = random_model(mixture({"num_layers": 2})), mixed_batch()
    ids, mask = (torch.nn.functional.pad(tensor, (12, 0)) for tensor in (batch.input_ids, batch.attention_mask))
    assert_close(traced(model)[0](ids, mask, cache=model.new_cache(3, 6)).logits, model(ids, mask).logits, 1e-9)
