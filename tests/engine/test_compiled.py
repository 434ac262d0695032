"""The compiled engine: it equals the eager one, compiles a bounded number of graphs, and replays its steps."""

import gc
import math
import os
import subprocess
import sys
import weakref

import pytest
import torch
from drafts import assert_drafts_change_nothing
from tiny import mixed_batch, mixture, random_model, runner_of, stack, tokens
from torch._dynamo.utils import counters

import blockloom as bl
from blockloom.blocks.cpu.target import SUPPORTED
from blockloom.compile import regions
from blockloom.specs.kinds import AttentionSpec, MLPSpec
from blockloom.testing import assert_close

pytestmark = [
    pytest.mark.skipif(not regions.has_compiler(), reason="Inductor needs a C++ compiler"),
    pytest.mark.filterwarnings("error:.*cannot be replayed"),
]


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.fixture(scope="module")
def model():
    return random_model(mixture(), torch.float32)


@pytest.mark.xdist_group("mixture")
class TestOneMixture:
    """These share their graphs."""

    def test_no_request_compiles_more_than_four_graphs_a_region(self, model):
        compiled, eager = (bl.Engine(model, 5, 80, backend, prefill_chunk=70) for backend in ("inductor", "eager"))
        runner_of(compiled).multi_step = 3
        for rows in (1, 2):
            compiled.generate(tokens(rows, 20, seed=100 + rows), 2)
        before = graphs()
        for seed, rows in enumerate([1, 2, 3, 5, 4, 1, 3] * 2):
            runner_of(compiled).rounds_rows = seed >= 7
            for length in (1, 2, 4, 5, 15, 16, 17, 24, 33, 64, 65, 72):
                options = {"temperature": length % 2 * 0.9, "top_k": length % 7, "top_p": 1 - length / 99, "seed": seed}
                prompt = tokens(rows, length, seed)
                assert torch.equal(compiled.generate(prompt, 4, **options), eager.generate(prompt, 4, **options))
        bl.Engine(model, 7, 33, "inductor").generate(tokens(6, 9), 3)
        assert graphs() == before

    def test_the_first_call_and_every_replay_agree(self, model):
        engine, batch = bl.Engine(model, 3, 80, "inductor"), mixed_batch()
        expected = bl.Engine(model, 3, 80, "eager").generate(**batch.inputs(), max_new_tokens=9)
        for _ in range(3):
            assert torch.equal(engine.generate(**batch.inputs(), max_new_tokens=9), expected)
            engine.generate(tokens(3, 11), 20)

    def test_replayed_steps_verify_drafts_and_undo_them(self, model):
        eager, engine = bl.Engine(model, 3, 80, "eager"), bl.Engine(model, 3, 80, "inductor", speculate="lookup")
        assert_drafts_change_nothing(eager, engine, tokens(1, 5).tolist(), 50, widths=(4, 1, 8), wrong_every=4)
        runner = runner_of(engine)
        assert runner.capture is None or runner.steps["undo", 1, 8].captured is not None

    def test_results_outlive_later_replays(self, model):
        engine, prompt = bl.Engine(model, 2, 80, "inductor"), tokens(2, 5)
        kept, steps = engine.logits(prompt, decode_last=5), list(engine.stream(prompt, 5))
        expected = engine.generate(prompt, 5)[:, 5:]
        engine.generate(tokens(2, 9, seed=1), 9)
        assert_close(kept, model(prompt).logits)
        assert torch.equal(torch.stack(steps, dim=1), expected)

    @pytest.mark.skipif(not SUPPORTED, reason="this processor runs the portable ops")
    def test_a_decode_step_is_one_call(self, model):
        engine = bl.Engine(model, 2, 80, "inductor")
        engine.generate(tokens(2, 5), 4)
        assert len(runner_of(engine).steps["decode", 2, True].captured.steps) == 1

    @pytest.mark.skipif(not SUPPORTED, reason="only replayed steps run ahead")
    def test_a_stream_runs_ahead_for_its_interval(self, model):
        engine, prompt = bl.Engine(model, 2, 80, "inductor"), tokens(2, 5)
        expected = engine.generate(prompt, 12)[:, 5:]
        for interval, computed in [(0, 2), (math.inf, 9)]:
            engine.stream_interval = interval
            stream = engine.stream(prompt, 12)
            steps = [next(stream), next(stream)]
            assert len(engine._core.sequences[-1].new_tokens) == computed
            assert torch.equal(torch.stack([*steps, *stream], dim=1), expected)
        for interval in (-1, math.nan, "1", None):
            with pytest.raises(bl.InputError, match="stream_interval must be a number of seconds"):
                engine.stream_interval = interval

    def test_the_callers_modes_compile_nothing_and_stay_as_they_were(self, model):
        engine, environment = bl.Engine(model, 2, 80, "inductor"), dict(os.environ)
        expected, before = engine.generate(tokens(2, 5), 4), graphs()
        with torch.inference_mode(), torch.autocast("cpu"):
            assert torch.equal(bl.Engine(model, 2, 80, "inductor").generate(tokens(2, 5), 4), expected)
        for _ in engine.stream(tokens(2, 5), 2):
            assert torch.is_grad_enabled()
        assert graphs() == before
        assert os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (
            environment.get("TORCHINDUCTOR_CACHE_DIR"),
            torch._inductor.runtime.cache_dir_utils.default_cache_dir(),
        )

    def test_weights_that_change_or_move_are_followed(self):
        model, prompt = random_model(mixture(), torch.float32), tokens(2, 5)
        engine = bl.Engine(model, 2, 80, "inductor")
        first = engine.generate(prompt, 9)
        with torch.no_grad():
            model.share_memory().embedding.weight.neg_()
        expected = bl.Engine(model, 2, 80, "eager").generate(prompt, 9)
        assert torch.equal(engine.generate(prompt, 9), expected)
        assert not torch.equal(first, expected)

    def test_a_deleted_engine_frees_its_cache_at_once(self, model):
        bl.Engine(model, 2, 80, "inductor").generate(tokens(2, 5), 4)  # what compiling holds on to is not under test
        engine = bl.Engine(model, 2, 80, "inductor")
        engine.generate(tokens(2, 5), 4)
        cache = weakref.ref(runner_of(engine).cache)
        gc.disable()
        try:
            del engine
            assert cache() is None
        finally:
            gc.enable()

    def test_every_graph_runs_from_its_stored_form(self, model, monkeypatch):
        expected = bl.Engine(model, 2, 80, "inductor").generate(tokens(2, 5), 4)
        monkeypatch.setattr(regions, "_shared_graph", regions._shared_graph.__wrapped__)  # as in a new process
        engine = bl.Engine(model, 4, 50)
        assert torch.equal(engine.generate(tokens(2, 5), 4), expected)
        assert runner_of(engine).compiler.uncompiled_calls == 0

    def test_depth_adds_no_graphs_for_blocks(self, model):
        bl.Engine(model, 2, 80, "inductor").generate(tokens(2, 5), 2)
        deep, compiled = random_model(mixture({"num_layers": 8}), torch.float32), []
        bl.Engine(deep, 2, 80, "inductor", progress=compiled.append).generate(tokens(2, 5), 2)
        assert compiled == []


@pytest.mark.slow
@pytest.mark.skipif(not SUPPORTED, reason="this processor runs the portable ops")
def test_windows_by_head_compile_and_decode_in_one_call():
    block = AttentionSpec(num_heads=6, num_kv_heads=3, window=5, sink_tokens=2, global_kv_heads=1, rope=True)
    model, ids = random_model(stack(block), torch.float32), tokens(1, 30)
    engine = bl.Engine(model, 1, 40, "inductor", prefill_chunk=9)
    assert_close(engine.logits(ids, decode_last=12), model(ids).logits)
    assert len(runner_of(engine).steps["decode", 1, True].captured.steps) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "quantize", "ffn"),
    [
        ("bfloat16", "int8", ["switch", "moe"]),
        pytest.param("float16", None, ["moe", None], marks=pytest.mark.exhaustive),
    ],
)
def test_narrow_weights_pass_verification(dtype, quantize, ffn):
    spec = mixture({"num_layers": 2, "blocks.switch.intermediate_size": 40, "schedule.ffn.0.pattern": ffn})
    model = bl.Engine(random_model(spec, getattr(torch, dtype)), backend="eager", quantize=quantize).model
    assert all(check.passed for check in bl.verify(model))


@pytest.mark.slow
def test_a_dozen_specs_all_stay_compiled():
    for size in range(1, 13):
        model, before = random_model(stack(MLPSpec(intermediate_size=size, gated=False), size), torch.float32), graphs()
        assert_close(bl.Engine(model, 1, 8, "inductor").logits(tokens(1, 3), decode_last=3), model(tokens(1, 3)).logits)
        assert graphs() > before


def test_an_uncompiled_run_is_never_passed_off_as_compiled():
    model = random_model(stack(MLPSpec(intermediate_size=99)), torch.float32)
    with torch.compiler.set_stance("force_eager"), pytest.raises(bl.BackendError, match="switched off"):
        bl.Engine(model, backend="inductor").generate(tokens(1, 3), 2)


@pytest.mark.slow
def test_a_second_process_reuses_the_cache(tmp_path):
    program = """
import sys
import blockloom as bl
blocks, schedule = {"f": {"kind": "mlp", "intermediate_size": 9}}, {"ffn": [{"use": "f"}]}
model = bl.build({"vocab_size": 50, "hidden_size": 8, "num_layers": 1, "blocks": blocks, "schedule": schedule})
engine = bl.Engine(model, backend=sys.argv[1])
total = engine.logits([[1, 2, 3]], decode_last=3).sum().item()
print(total, engine.is_compiled, any(name in sys.modules for name in ("torch._dynamo", "torch._inductor", "numba")))
"""

    def run(backend):
        environment = os.environ | {"BLOCKLOOM_CACHE_DIR": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", program, backend], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    result, is_compiled, used_a_compiler = run("inductor")
    assert (is_compiled, used_a_compiler) == ("True", "True")
    assert run("auto") == [result, "True", "False"]


@pytest.mark.slow
def test_a_graph_that_was_cached_for_one_thread_is_not_run_by_two():
    """Each of them would add the counts to the lengths."""
    model, before = (
        random_model(stack(MLPSpec(intermediate_size=1, gated=False)), torch.float32),
        torch.get_num_threads(),
    )
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            engine = bl.Engine(model, 1, 16, "inductor")
            with torch.no_grad():
                runner_of(engine).prefill(0, [tokens(1, 3)[0].numpy()], [None])
            assert runner_of(engine).cache.lengths.tolist() == [3]
    finally:
        torch.set_num_threads(before)
