"""After bad input or Ctrl-C, and under several threads, an engine still gives right answers."""

import contextlib
import gc
import inspect
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tiny import VOCABULARY, mixture, random_model, stack, tokens

import blockloom as bl
from blockloom.compile import inductor_cache, regions
from blockloom.engine import core, driver
from blockloom.specs.kinds import MambaSpec

SOURCE = tuple(str(Path(module.__file__).parent) for module in (regions, driver))
needs_compiler = pytest.mark.skipif(not regions.has_compiler(), reason="Inductor needs a C++ compiler")
pytestmark = pytest.mark.filterwarnings("error:.*cannot be replayed")

PROMPT = tokens(2, 9)
USES = {
    "generate": lambda engine: engine.generate(PROMPT, 4, temperature=1.0, seed=1),
    "stream": lambda engine: torch.stack(list(engine.stream(PROMPT.flip(1), 4))),
    "score": lambda engine: engine.score([[1, 2, 3], [4, 5, 6]] * 2, PROMPT[[0, 0, 1, 1]]).log_likelihoods,
    "logits": lambda engine: engine.logits(PROMPT, decode_last=1),
}


@pytest.fixture(scope="module")
def model():
    return random_model(mixture({"num_layers": 2}))


@pytest.fixture(scope="module")
def recurrent():
    """One block, so that it compiles quickly; all that it remembers is in state that a stray step would spoil."""
    return random_model(stack(MambaSpec(state_size=3, dt_rank=2)), torch.float32)


def answers(engine, uses=USES):
    return {name: USES[name](engine) for name in uses}


@contextlib.contextmanager
def ctrl_c_at(moment):
    """Raises where a signal could: as the engine enters a function, or comes back from one written in C."""
    seen = [0]

    def watch(frame, event, argument):
        code = frame.f_code
        if code.co_name == "close" or (event == "call" and code.co_flags & inspect.CO_GENERATOR):
            return  # these may be a finaliser's work, in which Python drops any exception
        if event in ("call", "c_return") and code.co_filename.startswith(SOURCE):
            seen[0] += 1
            if seen[0] == moment:
                raise KeyboardInterrupt

    gc.disable()  # or an earlier engine's finaliser could add moments of its own, and swallow the interrupt
    sys.setprofile(watch)
    try:
        yield seen
    finally:
        sys.setprofile(None)
        gc.enable()


def interrupt_throughout(new_engine, use, uses, times, rtol=0):
    """Interrupt `use` at moments spread over it, each time on a new engine with another stream under way."""
    expected = answers(new_engine(), uses)

    def run(moment):
        engine = new_engine()
        waiting = engine.stream(PROMPT.flip(1), 4)
        first = next(waiting)
        with (
            pytest.raises(KeyboardInterrupt) if moment else contextlib.nullcontext() as kept,
            ctrl_c_at(moment) as seen,
        ):
            USES[use](engine)
        assert torch.is_grad_enabled(), kept  # the traceback is still alive, as in a notebook
        assert not torch._C._len_torch_dispatch_stack()
        assert not engine._driver._lock.locked()
        assert torch.equal(torch.stack([first, *waiting]), expected["stream"])
        torch.testing.assert_close(answers(engine, uses), expected, rtol=rtol, atol=0)
        return seen[0]

    moments = run(0)
    assert moments > times
    for moment in range(1, moments, moments // times):
        run(moment)


@pytest.mark.parametrize("use", USES)
def test_ctrl_c_at_any_moment_harms_nothing(model, use):
    saved = 0 if use == "score" else None
    interrupt_throughout(lambda: bl.Engine(model, 2, 20, "eager", prefix_cache_bytes=saved), use, {use, "stream"}, 15)


def test_ctrl_c_while_scoring_spoils_no_saved_prefix(model):
    """A reused prefix cuts a text into other chunks, which may change the last bit of a float64."""
    interrupt_throughout(lambda: bl.Engine(model, 2, 20, "eager"), "score", {"score", "stream"}, 15, rtol=1e-14)


@needs_compiler
@pytest.mark.xdist_group("recurrent")
def test_ctrl_c_while_the_compiler_runs_is_forgotten(recurrent, monkeypatch, tmp_path):
    from torch._inductor import codecache

    def killed(lock, builders, build=codecache._worker_compile_cpp):
        if builders[-1].get_target_file_path().endswith(".so"):  # a kernel, and not the header before it
            raise KeyboardInterrupt
        build(lock, builders)

    engine = bl.Engine(recurrent, 2, 20, "inductor")
    monkeypatch.setattr(inductor_cache, "cache_folder", lambda name: tmp_path)  # empty, so that it must compile
    with monkeypatch.context() as patch:
        patch.setattr(codecache, "_worker_compile_cpp", killed)
        with pytest.raises(KeyboardInterrupt):
            engine.generate(PROMPT, 6)
    assert torch.equal(engine.generate(PROMPT, 6), bl.Engine(recurrent, 2, 20, "eager").generate(PROMPT, 6))


@needs_compiler
@pytest.mark.xdist_group("recurrent")
def test_ctrl_c_while_a_step_is_recorded_or_replayed_harms_nothing(recurrent, monkeypatch):
    def new_engine():
        engine = bl.Engine(recurrent, 2, 20, "inductor")
        engine.stream_interval = math.inf
        return engine

    monkeypatch.setattr(core, "_REPEAT_SECONDS", math.inf)  # or the clock would decide how many moments a run has
    interrupt_throughout(new_engine, "generate", ["generate", "stream"], 40)


@pytest.mark.parametrize(
    ("prompt", "mask", "message"),
    [
        ([[1, -1]], None, "holds -1, outside 0..28"),
        ([[1, VOCABULARY]], None, "holds 29, outside 0..28"),
        ([[1, 2**70]], None, "(?i)overflow"),
        ([[]], None, "is empty"),
        ([[1, 2], [3, 4]], [[1, 1], [0, 0]], "1 .*is empty"),
        ([[1, 2]], [[0, 0]], "0 .*is empty"),
    ],
)
@pytest.mark.parametrize("method", ["generate", "stream", "score", "logits"])
def test_every_entrance_refuses_a_bad_prompt_at_once(model, method, prompt, mask, message):
    engine = bl.Engine(model, 2, 80, "eager")
    expected, waiting = USES["stream"](engine), engine.stream(PROMPT.flip(1), 4)
    first = next(waiting)
    with pytest.raises(bl.InputError, match=message):
        getattr(engine, method)(prompt, attention_mask=mask)
    assert torch.equal(torch.stack([first, *waiting]), expected)


@pytest.mark.xdist_group("recurrent")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=needs_compiler)])
def test_threads_that_generate_stream_and_score_get_right_answers(model, recurrent, backend):
    engine = bl.Engine(model if backend == "eager" else recurrent, 2, 20, backend)
    names = [*USES][: 4 if backend == "eager" else 3] * 8
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]) as pool:
            results = list(pool.map(lambda name: USES[name](engine), names))
    finally:
        sys.setswitchinterval(interval)
    expected = answers(engine, set(names))
    # Tokens are equal. Callers share matrix products, whose order of summation follows their number of rows.
    rounding = 1e-12 if backend == "eager" else 1e-5  # in float64 and float32
    torch.testing.assert_close(results, [expected[name] for name in names], rtol=0, atol=rounding)
