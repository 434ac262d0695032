"""The engine as it runs on a GPU, with CUDA graphs from a stand-in: the scheduler, prefix reuse and speculation.

Warnings are errors here, so a step that reads a value on the host, and so cannot be captured, fails its test.
"""

import weakref
from functools import partial

import pytest
import torch
from drafts import forced_drafts
from fake_cuda import FakeCuda
from tiny import mixture, random_model, runner_of, tokens

import blockloom as bl
from blockloom.compile.cuda_graph import CudaGraph
from blockloom.compile.regions import Compiler
from blockloom.engine import runner
from blockloom.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SHARED = tokens(1, 12)[0].tolist()
PROMPTS = [SHARED * (seed % 2) + tokens(1, 3 + 2 * seed, seed)[0].tolist() for seed in range(1, 8)]
OPTIONS = {"max_new_tokens": 11, "temperature": 2.0, "top_k": 9, "seed": 0}


@pytest.fixture(scope="module")
def model():
    changes = {"num_layers": 2, "schedule.ffn": [{"pattern": ["moe", "dense"]}], "blocks.moe.num_experts": 3}
    return random_model(mixture(changes | {"blocks.attn.window": 6, "prefix_lm": False}))


@pytest.fixture(scope="module")
def replies(model):
    return [result.token_ids for result in bl.Engine(model, 3, 64, "eager").complete(PROMPTS, **OPTIONS)]


class AsIfCompiled(Compiler):
    """Only compiled steps are captured, and compiling them here would take minutes."""

    uncompiled_calls = property(lambda self: 0, lambda self, count: None)


def engine_as_on_a_gpu(model, **options):
    engine = bl.Engine(model, 3, 64, "eager", **options)
    own = runner_of(engine)
    own.compiler.__class__ = AsIfCompiled
    own.capture = partial(CudaGraph, device=torch.device("cuda"), others=weakref.WeakSet())
    own.rounds_rows, own.multi_step = True, runner._MULTI_STEP
    return engine


def captured(engine, kind):
    return [key[1:] for key, step in runner_of(engine).steps.items() if key[0] == kind and step.captured]


def test_requests_that_queue_and_share_a_prefix(model, replies):
    engine = engine_as_on_a_gpu(model)
    with FakeCuda().installed() as cuda:
        results = engine.complete(PROMPTS, **OPTIONS)
    assert [result.token_ids for result in results] == replies
    assert any(result.cached_tokens for result in results)
    assert captured(engine, "prefill")
    assert captured(engine, "decode")
    assert len(cuda.graphs) == cuda.captures  # none was destroyed


@torch.no_grad()
def test_a_captured_prefill_fills_its_own_rows(model):
    own, plain = runner_of(engine_as_on_a_gpu(model)), runner_of(bl.Engine(model, 3, 64, "eager"))
    with FakeCuda().installed():
        for length in (5, 9, 3, 16):  # a plain run, a capture, and two replays
            chunks = list(tokens(2, length, length).numpy())
            assert_close(own.prefill(1, chunks, [None] * 2)[:, :length], plain.prefill(1, chunks, [None] * 2))
    assert own.steps["prefill", 1, 2, 16].captured
    assert own.cache.lengths.tolist() == [0, 33, 33]


def test_speculation(model, replies):
    engine = engine_as_on_a_gpu(model, speculate="lookup")
    with FakeCuda().installed() as cuda, forced_drafts(PROMPTS, replies, widths=(4, 2), wrong_every=3):
        results = engine.complete(PROMPTS[:3], **OPTIONS)
    assert [result.token_ids for result in results] == replies[:3]
    assert captured(engine, "verify")
    assert captured(engine, "undo")
    assert len(cuda.graphs) == cuda.captures


def test_compiling_is_never_deferred_on_a_gpu(model):
    """A step that ran uncompiled is not captured, since the graph would keep it so."""
    compiler = Compiler("auto", print)
    assert compiler.adapt_to(bl.build(model.spec, device="meta")) == "inductor"
    assert compiler.payback is None

    engine = engine_as_on_a_gpu(model)
    runner_of(engine).compiler.__class__ = Compiler
    with FakeCuda().installed() as cuda:
        engine.generate(tokens(1, 3), 4)
    assert cuda.captures == 0


def test_prompts_of_any_length_share_a_bounded_number_of_graphs(model, monkeypatch):
    own = runner_of(engine_as_on_a_gpu(model))
    monkeypatch.setattr(own.cache, "max_length", 4096)
    widths = {length: own._captured_width(0, 1, length) for length in range(1, 1100)}
    assert all(length <= widths[length] < max(17, 2 * length) for length in range(1, 1025))
    assert set(widths.values()) == {*runner._GPU_WIDTHS, None}

    monkeypatch.setattr(runner, "_GPU_CHUNK_GRAPHS", 1)
    engine = engine_as_on_a_gpu(model, prefix_cache_bytes=0)
    with FakeCuda().installed():
        for length in (3, 9, 20, 30, 12):
            engine.generate(tokens(1, length), 1)
    assert captured(engine, "prefill") == [(0, 1, 16)]
