"""A short job does without the kernels that are not compiled yet, and leaves them for a process in the background."""

import os
import subprocess
import sys
from collections import defaultdict
from functools import cache

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tiny import KINDS, random_model, stack, tokens

import blockloom as bl
from blockloom.blocks import ops
from blockloom.blocks.cpu import background, deferral, kernel_cache, runtime, target
from blockloom.blocks.ops import projection
from blockloom.compile import regions, stored_graphs
from blockloom.compile.regions import Compiler
from blockloom.engine.weights import Checksum
from blockloom.specs.kinds import MLPSpec, MoESpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import block_specs

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")

SCORES = torch.arange(5.0)[None]


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """As in a new process with an empty cache. Lists the kernels that it then waits for."""
    kernels = []

    def object_code(kernel, types):
        kernels.append(kernel)
        return kernel_cache.object_code(kernel, types)

    monkeypatch.setattr(runtime, "object_code", object_code)
    monkeypatch.setattr(runtime, "_loaded", {})
    monkeypatch.setattr(stored_graphs, "cache_folder", lambda name: tmp_path)  # or another test's graph would run
    monkeypatch.setattr(regions, "_shared_graph", cache(regions._shared_graph.__wrapped__))
    monkeypatch.setattr(deferral, "is_cached", lambda kernel, types: False)
    monkeypatch.setattr(deferral, "_accounts", defaultdict(deferral._Account))
    monkeypatch.setattr(deferral, "_missing", set())
    monkeypatch.setattr(deferral, "compile_in_background", lambda signatures: None)
    return kernels


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3, phases=[Phase.generate])
@given(data=st.data())
def test_a_short_job_waits_for_no_kernel(compiled, kind, data):
    model = random_model(stack(data.draw(block_specs(kind)), 2), torch.float32)
    engine, ids = bl.Engine(model, 2, 16), tokens(2, 7)
    with ops.reference_ops():
        expected = model(ids).logits
    assert_close(engine.logits(ids, decode_last=3), expected)
    engine.generate(ids, 3, temperature=1.0)
    assert compiled == []


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_products_of_any_format_are_done_in_pieces(compiled, monkeypatch, quantize):
    monkeypatch.setattr(projection, "_PIECE", 200)
    spec = stack(MoESpec(intermediate_size=32, num_experts=4), hidden_size=64)
    model, ids = bl.build(spec, dtype="bfloat16", quantize=quantize), tokens(2, 5)
    with torch.no_grad():
        with deferral.deferring_kernels(True):
            logits = model(ids).logits
        with ops.reference_ops():
            assert_close(logits, model(ids).logits)
    engine = bl.Engine(model, 2, 8)
    engine.generate(ids, 2)
    assert compiled == []
    engine.logits(ids)
    assert bool(compiled) == bool(quantize)  # its scores must show how the kernels round the activations


def test_an_op_compiles_its_kernel_once_doing_without_has_taken_long_enough(compiled):
    with deferral.deferring_kernels(True):
        assert (ops.top_k(SCORES, 3).tolist(), compiled) == ([[4, 3, 2]], [])
        (account,) = deferral._accounts.values()
        account.seconds *= 1e9
        assert (ops.top_k(SCORES, 3).tolist(), compiled) == ([[4, 3, 2]], [".top_k:select"])


def test_the_other_backends_never_do_without_a_kernel(compiled):
    bl.Engine(random_model(stack(MLPSpec(intermediate_size=8)), torch.float32), 1, 8, "eager").generate(tokens(1, 1), 1)
    assert compiled
    assert not deferral._missing


def test_changing_over_to_the_kernel_leaves_the_checksum_as_it_was(compiled):
    model, compiler = torch.nn.Linear(301, 500), Compiler("auto", print)
    checksum, compiler.defers_kernels = Checksum(model, compiler), True
    assert (checksum.is_unchanged(), compiled) == (False, [])
    compiler.defers_kernels = False
    assert checksum.is_unchanged()
    assert compiled


@pytest.mark.slow
def test_the_next_process_finds_the_kernels_that_the_first_did_without(tmp_path):
    import fcntl

    program = """
import sys, torch
from blockloom.blocks import ops
from blockloom.blocks.cpu import deferral
with deferral.deferring_kernels(True):
    print(ops.top_k(torch.arange(5.0)[None], 3).tolist(), len(deferral._missing), "numba" in sys.modules)
"""
    cache = tmp_path / "Ann's files é"
    (tmp_path / "json.py").write_text("raise SystemExit")  # the working folder is no place to find modules
    environment = os.environ | {"BLOCKLOOM_CACHE_DIR": cache.name}
    for missing in (1, 0):
        done = subprocess.run([sys.executable, "-Pc", program], cwd=tmp_path, env=environment, capture_output=True)
        assert done.stdout.decode().strip() == f"[[4, 3, 2]] {missing} False", done.stderr
        with open(cache / "kernels" / background.LOCK) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
