"""When the default backend compiles, and when a stored graph may stand in for tracing."""

import pytest
import torch
from tiny import random_model, runner_of, stack, tokens

import blockloom as bl
from blockloom.blocks import norm, ops
from blockloom.compile import payback, regions, stored_graphs
from blockloom.specs.kinds import MLPSpec
from blockloom.testing import assert_close

needs_compiler = pytest.mark.skipif(not regions.has_compiler(), reason="Inductor needs a C++ compiler")
SPEC = stack(MLPSpec(intermediate_size=23), 2)
PROMPT = tokens(1, 1)


def decode(model, backend="auto"):
    """The logits of decode steps, and how many regions ran uncompiled."""
    engine = bl.Engine(model, 1, 8, backend)
    return engine.logits(tokens(1, 3), decode_last=3), runner_of(engine).compiler.uncompiled_calls


def test_more_distinct_blocks_take_longer_to_repay_their_compilation():
    def calls_until_due(blocks):
        account = payback.Payback()
        return next(call for call in range(10**6) if account.is_due("decode", f"block {call % blocks}", 1))

    assert 60 * 200 < calls_until_due(2) < calls_until_due(10) < 60 * 2000  # a model of 30 layers makes 60 for a token


@pytest.mark.parametrize("failure", ["no compiler", "switched off"])
def test_the_default_backend_goes_on_where_it_cannot_compile(monkeypatch, recwarn, failure):
    model = random_model(stack(MLPSpec(intermediate_size=29)), torch.float32)
    monkeypatch.setattr(payback.Payback, "is_due", lambda *_: True)
    monkeypatch.setattr(regions, "has_compiler", lambda: failure != "no compiler")
    with torch.compiler.set_stance("force_eager"):
        assert_close(decode(model)[0], model(tokens(1, 3)).logits)
    assert sum("goes on uncompiled" in str(warning.message) for warning in recwarn) == (failure == "no compiler")


@needs_compiler
@pytest.mark.xdist_group("stored graphs")
class TestStoredGraphs:
    """The first test compiles three small graphs, and the others find them on disk, as a new process would."""

    @pytest.fixture(autouse=True)
    def nothing_in_memory(self, monkeypatch):
        monkeypatch.setattr(regions, "_shared_graph", regions._shared_graph.__wrapped__)

    @pytest.fixture
    def model(self):
        model = random_model(SPEC, torch.float32)
        decode(model, "inductor")
        return model

    def test_a_short_job_compiles_nothing_and_a_long_one_changes_over_midway(self, monkeypatch):
        model, compiled = random_model(SPEC, torch.float32), []
        engine = bl.Engine(model, 1, 40, progress=compiled.append)
        options = {"temperature": 1.0, "seed": 3}
        expected = engine.generate(PROMPT, 30, **options)
        assert (compiled, engine.is_compiled) == ([], False)

        engine = bl.Engine(model, 1, 40, progress=compiled.append)
        steps = engine.stream(PROMPT, 30, **options)
        first = [next(steps) for _ in range(5)]
        monkeypatch.setattr(payback, "_CALL_SECONDS", 100.0)
        assert torch.equal(torch.stack([*first, *steps], dim=1), expected[:, 1:])
        assert len(compiled) == 3
        assert engine.is_compiled
        assert runner_of(engine).steps["decode", 1, False].captured

    def test_other_weights_use_them(self, model):
        with torch.no_grad():
            model.embedding.weight.neg_()
        logits, uncompiled_calls = decode(model)
        assert_close(logits, model(tokens(1, 3)).logits)
        assert uncompiled_calls == 0

    @pytest.mark.parametrize("change", ["attribute", "function", "mode", "source"])
    def test_they_are_not_used_once_what_was_traced_has_changed(self, model, monkeypatch, change):
        if change == "attribute":
            model.residuals[1].norm.eps = 3.0
        elif change == "function":
            monkeypatch.setattr(norm, "rms_norm", lambda x, weight, eps: x * weight)
        elif change == "mode":
            monkeypatch.setattr(ops.dispatch._mode, "reference", True)
        else:
            monkeypatch.setattr(stored_graphs, "_fingerprint", lambda: "another release")
        logits, uncompiled_calls = decode(model)
        assert_close(logits, model(tokens(1, 3)).logits)
        assert uncompiled_calls > 0

    @pytest.mark.parametrize("suffix", ["", ".so"])
    def test_damaged_files_are_passed_over(self, model, monkeypatch, tmp_path, suffix):
        for path in stored_graphs.cache_folder("graphs").iterdir():
            (tmp_path / path.name).write_bytes(path.read_bytes()[: 100 if path.suffix == suffix else None])
        monkeypatch.setattr(stored_graphs, "cache_folder", lambda name: tmp_path)
        logits, uncompiled_calls = decode(model)
        assert_close(logits, model(tokens(1, 3)).logits)
        assert uncompiled_calls > 0
