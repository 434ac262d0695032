"""Queueing, prefix reuse and speculation on a GPU, against the same requests one at a time on a CPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from drafts import forced_drafts
from tiny import mixture, random_model, runner_of, tokens

import blockloom as bl

pytestmark = pytest.mark.filterwarnings("error:.*cannot be replayed", "error:a CUDA graph could not")

SHARED = tokens(1, 20)[0].tolist()
PROMPTS = [SHARED * (seed % 2) + tokens(1, 3 + 4 * seed, seed)[0].tolist() for seed in range(1, 10)]
OPTIONS = {"max_new_tokens": 19, "temperature": 0}


@pytest.fixture(scope="module")
def model():
    changes = {"num_layers": 2, "schedule.ffn": [{"pattern": ["moe", "dense"]}], "prefix_lm": False}
    return random_model(mixture(changes | {"blocks.attn.window": 24, "blocks.attn.sink_tokens": 2}), torch.float32)


@pytest.fixture(scope="module")
def replies(model):
    engine = bl.Engine(copy.deepcopy(model).double(), 1, 80, "eager", prefix_cache_bytes=0)
    return [result.token_ids for result in engine.complete(PROMPTS, **OPTIONS)]


def engine_on(cuda, model, **options):
    return bl.Engine(copy.deepcopy(model).to(cuda), 3, 80, prefill_chunk=32, **options)


def captured_kinds(engine):
    return {key[0] for key, step in runner_of(engine).steps.items() if step.captured}


def test_requests_queue_and_share_a_prefix(cuda, model, replies):
    engine = engine_on(cuda, model)
    for _ in range(2):
        results = engine.complete(PROMPTS, **OPTIONS)
        assert [result.token_ids for result in results] == replies
        assert any(result.cached_tokens for result in results)
    assert captured_kinds(engine) == {"prefill", "choose", "decode"}


def test_threads_share_an_engine(cuda, model, replies):
    engine = engine_on(cuda, model)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: engine.complete([prompt], **OPTIONS)[0].token_ids, PROMPTS)) == replies


def test_speculation(cuda, model, replies):
    engine = engine_on(cuda, model, speculate="lookup")
    with forced_drafts(PROMPTS, replies, wrong_every=3):
        assert [result.token_ids for result in engine.complete(PROMPTS, **OPTIONS)] == replies
    assert captured_kinds(engine) >= {"verify", "undo"}


def test_graphs_outlive_another_engines(cuda, model, replies):
    kept, dropped = engine_on(cuda, model, prefix_cache_bytes=0), engine_on(cuda, model)
    for engine in (kept, dropped):
        engine.complete(PROMPTS, **OPTIONS)
    runner_of(dropped).close()
    torch.cuda.empty_cache()
    filler = torch.full((2**24,), torch.nan, device=cuda)  # it takes whatever memory was freed
    assert [result.token_ids for result in kept.complete(PROMPTS, **OPTIONS)] == replies
    assert filler.isnan().all()
