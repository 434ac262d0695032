"""An engine runs the model as it is now, or says why it can't. Numbers that mean nothing are errors."""

import gc
import os
import signal
import threading
import weakref

import pytest
import torch
from tiny import mixture, random_model, tokens
from torch.nn.utils import prune

import blockloom as bl
from blockloom.compile.regions import has_compiler

SPEC = mixture({"num_layers": 2, "schedule.ffn": [{"use": "dense"}]})
PROMPT = tokens(1, 12)


def other_weights():
    return {name: tensor.flip(0) for name, tensor in random_model(SPEC, torch.float32).state_dict().items()}


def train(model):
    model(PROMPT, labels=PROMPT).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def replace_a_block(model):
    model.layers[0].ffn.block = model.layers[1].ffn.block


def train_some_embeddings(model):
    model(PROMPT, labels=PROMPT).loss.backward()
    model.embedding.weight.grad[:2] = 0
    torch.optim.AdamW([model.embedding.weight], lr=0.1, weight_decay=0, fused=True).step()


CHANGES = {
    "sparse training": train_some_embeddings,
    "attribute": lambda model: setattr(model.head.norm, "eps", 1.0),
    "forward": lambda model: setattr(model.layers[0].ffn.block, "forward", lambda x, state, context: 0 * x),
    "prune": lambda model: prune.l1_unstructured(model.layers[0].ffn.norm, "weight", 0.5),
    "training": train,
    "load_state_dict": lambda model: model.load_state_dict(other_weights()),
    "assign": lambda model: model.load_state_dict(other_weights(), assign=True),
    "to": lambda model: model.to(torch.bfloat16),
    "share_memory": lambda model: model.share_memory().head.norm.weight.data.neg_(),
    "data": lambda model: model.layers[0].ffn.norm.weight.data.mul_(3),
    "module": replace_a_block,
    "hook": lambda model: model.layers[0].register_forward_hook(lambda module, given, output: output * 2),
}


def logprobs(engine):
    return engine.complete(PROMPT, 4)[0].logprobs


@pytest.fixture
def model():
    return random_model(SPEC, torch.float32)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_runs_the_changed_model(model, change, quantize):
    engine = bl.Engine(model, 1, 20, "eager", quantize)
    before = logprobs(engine)
    CHANGES[change](model)
    assert logprobs(engine) == logprobs(bl.Engine(model, 1, 20, "eager", quantize)) != before


def test_an_int8_engine_follows_a_model_whose_writes_torch_never_counts():
    with torch.inference_mode():
        model = random_model(SPEC, torch.float32)
        engine = bl.Engine(model, 1, 20, "eager", "int8")
        before = logprobs(engine)
        model.embedding.weight[PROMPT[0, 3], -1] += 1
        assert logprobs(engine) == logprobs(bl.Engine(model, 1, 20, "eager", "int8")) != before


def test_a_model_that_has_lost_a_layer_is_refused(model):
    del model.layers[1]
    with pytest.raises(bl.InputError, match="has 2 blocks, but its spec has 4"):
        bl.Engine(model, backend="eager")


def test_one_edited_value_drops_the_saved_prefixes(model):
    engine = bl.Engine(model, 1, 20, "eager")
    before = logprobs(engine)
    model.embedding.weight.data[PROMPT[0, 3], -1] += 1  # torch doesn't count this write
    assert logprobs(engine) == logprobs(bl.Engine(model, 1, 20, "eager")) != before


@pytest.mark.parametrize(
    "change", ["sparse training", "data", "load_state_dict", "assign", "to", "share_memory", "hook"]
)
def test_a_stream_refuses_to_mix_two_models(model, change):
    engine = bl.Engine(model, 1, 30, "eager")
    stream = engine.stream(PROMPT, 9)
    next(stream)
    CHANGES[change](model)
    with pytest.raises(bl.InputError, match="changed while this request was under way"):
        next(stream)
    assert logprobs(engine) == logprobs(bl.Engine(model, 1, 20, "eager"))


def test_an_engine_that_quantises_lets_the_full_weights_go():
    model = random_model(SPEC, torch.float32)
    engine, weight = bl.Engine(model, 1, 20, "eager", "int8"), weakref.ref(model.embedding.weight.untyped_storage())
    expected = logprobs(engine)
    del model
    gc.collect()
    assert weight() is None
    assert logprobs(engine) == expected


@pytest.mark.slow
@pytest.mark.skipif(not has_compiler(), reason="Inductor needs a C++ compiler")
def test_a_replaying_engine_follows_hooks_and_moved_memory(model):
    class Recorder:
        def __init__(self):
            self.tokens = 0

        def hook(self, module, given, output):
            self.tokens += output.shape[1]

    engine, recorder = bl.Engine(model, 1, 30, "inductor"), Recorder()
    expected = engine.generate(PROMPT, 9)
    handle = model.layers[1].ffn.block.register_forward_hook(recorder.hook)
    for calls in (1, 2):
        assert torch.equal(engine.generate(PROMPT, 9), expected)
        assert recorder.tokens == calls * (12 + 8)
    handle.remove()
    stream = engine.stream(PROMPT, 18)
    assert [int(next(stream)) for _ in range(5)] == expected[0, 12:17].tolist()
    model.share_memory()
    with pytest.raises(bl.InputError, match="changed"):
        list(stream)
    assert torch.equal(engine.generate(PROMPT, 9), expected)


def test_a_hook_that_could_not_fire_is_refused(model):
    engine = bl.Engine(model, 1, 20, "eager")
    expected = logprobs(engine)
    with model.register_forward_hook(lambda *arguments: None), pytest.raises(bl.InputError, match="whole model"):
        logprobs(engine)
    assert logprobs(engine) == expected


@pytest.mark.parametrize(
    "use",
    [
        lambda engine: engine.generate(PROMPT, 3),
        lambda engine: list(engine.stream(PROMPT, 3, temperature=0.7, top_k=5)),
        lambda engine: engine.score(PROMPT),
        lambda engine: engine.logits(PROMPT),
    ],
)
def test_nan_logits_name_the_weight(model, use):
    model.layers[1].mixer.norm.weight.data[0] = torch.nan
    with pytest.raises(bl.BlockloomError, match=r"NaN or infinite, because its weight layers\.1\.mixer\.norm\.weight"):
        use(bl.Engine(model, 1, 20, "eager"))


def test_nan_in_one_request_reaches_no_other(model):
    model = random_model(SPEC.replace({"head.tied": False}), torch.float32)
    model.embedding.weight.data[28] = torch.nan
    engine, options = bl.Engine(model, 2, 30, "eager"), {"suppress_tokens": [28]}
    expected, stream = engine.generate([[1, 2]], 9, **options), engine.stream([[1, 2]], 9, **options)
    first = next(stream)
    with pytest.raises(bl.BlockloomError, match="NaN"):
        engine.generate([[28] * 12], 3)
    assert torch.cat([first, *stream]).tolist() == expected[0, 2:].tolist()
    assert torch.equal(engine.generate([[1, 2], [1, 2]], 9, **options), expected.repeat(2, 1))


def test_float16_overflow_is_named():
    model = random_model(SPEC, torch.float16)
    model.layers[1].mixer.norm.weight.data.fill_(6e4)
    with pytest.raises(bl.BlockloomError, match="float16's limit"):
        bl.Engine(model, 1, 20, "eager").generate(PROMPT, 3)


def test_the_callers_default_device_does_not_matter(model):
    engine = bl.Engine(model, 1, 20, "eager")
    expected, scores = engine.generate(PROMPT, 3, seed=1, top_k=5), engine.score(PROMPT)
    engine.clear_prefixes()
    with torch.device("meta"):
        assert engine.generate(PROMPT, 3, seed=1, top_k=5).tolist() == expected.tolist()
        engine.clear_prefixes()
        assert engine.score(PROMPT).perplexity == scores.perplexity


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("busy", "threads", "status"), [(False, 1, 0), (True, 1, 7), (False, 2, 0)])
def test_a_forked_child_works_or_is_told_why_not(model, busy, threads, status):
    engine, inside, leave = bl.Engine(model, 1, 20, "eager"), threading.Event(), threading.Event()
    expected, before = engine.generate(PROMPT, 3), torch.get_num_threads()

    def hold(input_ids, scores):
        inside.set()
        leave.wait()
        return scores

    thread = threading.Thread(target=lambda: busy and engine.generate(PROMPT, 1, logits_processor=hold))
    torch.set_num_threads(threads)
    try:
        thread.start()
        inside.wait(30 if busy else 0)
        if not (child := os.fork()):
            signal.alarm(60)
            try:
                os._exit(0 if torch.equal(engine.generate(PROMPT, 3), expected) else 1)
            except bl.BackendError:
                os._exit(7)
            finally:
                os._exit(2)
    finally:
        leave.set()
        thread.join()
        torch.set_num_threads(before)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status


@pytest.mark.parametrize("habit", ["a closed stream", "an edit that is undone", "swapped rows"])
def test_no_saved_state_outlives_an_edit_through_data(model, habit):
    engine, rows = bl.Engine(model, 1, 30, "eager"), model.embedding.weight.data
    edited = PROMPT[PROMPT > 1].unique()[:2]  # the first values of a tensor are watched more closely
    engine.generate(tokens(1, 12, seed=1), 2)
    if habit == "a closed stream":
        next(engine.stream(PROMPT, 9))
        rows[edited] = 0
    elif habit == "an edit that is undone":
        original, rows[edited] = rows[edited], 0
        logprobs(engine)
        rows[edited] = original
    else:
        logprobs(engine)
        rows[edited] = rows[edited.flip(0)]
    assert logprobs(engine) == logprobs(bl.Engine(model, 1, 30, "eager"))
