"""Exported files, read as a consumer reads them."""

import json
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from tiny import mixture, noise, random_model, stack, tokens

import blockloom as bl
from blockloom.cli import main
from blockloom.compile.export import programs
from blockloom.compile.export.aot import REDUCTIONS
from blockloom.compile.export.tracing import trace, weights_of
from blockloom.compile.regions import has_compiler
from blockloom.specs import BLOCK_SPECS, GenerationSettings
from blockloom.testing import assert_close

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "run_exported.py")
Exported = runpy.run_path(EXAMPLE)["Exported"]
PROMPTS = [tokens(1, 11)[0].tolist(), [4, 5, 6]]
DENSE = BLOCK_SPECS["mlp"](intermediate_size=17)

ALONE = """
import runpy, sys
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
assert not [name for name in sys.modules if name.partition(".")[0] == "blockloom"]
"""


def run_alone(path, *options):
    """The example's tokens, from a process that never imports Blockloom."""
    prompts = [",".join(map(str, prompt)) for prompt in PROMPTS]
    command = [sys.executable, "-c", ALONE, EXAMPLE, str(path), *prompts, "--max-new-tokens", "9", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def engine_tokens(model, prompt, quantize=None, **options):
    return bl.Engine(model, 1, 21, "eager", quantize).generate([prompt], 9, **options)[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def model():
    """Mamba, attention, a switch block whose capacity the prompts exceed, and experts."""
    model = random_model(mixture({"num_layers": 2}), torch.float32)
    model.generation = GenerationSettings(eos_token_id=engine_tokens(model, PROMPTS[1])[4])
    return model


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.pt2"
    bl.export(model, path, batch_size=3, max_length=21, prefill_chunk=4)
    return path


@pytest.fixture(scope="module")
def loaded(path):
    return Exported(str(path))


def empty_state(loaded):
    return [torch.zeros(s["shape"], dtype=getattr(torch, s["dtype"])) for s in loaded.about["state"]]


def test_torch_alone_gives_the_engines_tokens_with_a_prefix_and_a_spout(model, path):
    spout, prefixes = noise(2, 13, dtype=torch.float32), [4, 2]
    expected = [
        engine_tokens(model, prompt, spout=vector[None], token_type_ids=(torch.arange(len(prompt)) < prefix)[None])
        for prompt, vector, prefix in zip(PROMPTS, spout, prefixes, strict=True)
    ]
    assert run_alone(path, "--prefix-lengths", "4", "2", "--spout", json.dumps(spout.tolist())) == expected


def test_windows_by_head_give_the_engines_tokens(tmp_path):
    block = BLOCK_SPECS["attention"](num_heads=6, num_kv_heads=3, window=3, sink_tokens=1, global_kv_heads=1, rope=True)
    model = random_model(stack(block), torch.float32)
    bl.export(model, tmp_path / "model.pt2", batch_size=2, max_length=21, prefill_chunk=4)
    exported = Exported(str(tmp_path / "model.pt2"))
    assert exported.generate(PROMPTS, 9) == [engine_tokens(model, prompt) for prompt in PROMPTS]


def test_rows_end_at_the_end_token(model, loaded):
    expected = [engine_tokens(model, prompt) for prompt in PROMPTS]
    assert len(expected[1]) <= 5
    assert loaded.generate(PROMPTS, 9) == expected


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")
def test_compiled_programs_give_the_engines_tokens(tmp_path):
    spec = mixture({"num_layers": 2, "spout": None, "schedule.ffn": [{"use": "moe", "layers": [1]}]})
    model = random_model(spec, torch.float32)
    with torch._inductor.config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}):  # it builds sooner
        bl.export(model, tmp_path / "aot.pt2", 2, 21, 2, aot=True)
    assert sum(name.endswith(".so") for name in zipfile.ZipFile(tmp_path / "aot.pt2").namelist()) == 2
    assert run_alone(tmp_path / "aot.pt2") == [engine_tokens(model, prompt) for prompt in PROMPTS]


def test_one_row_is_handed_to_the_compiler_as_sums():
    model = random_model(stack(BLOCK_SPECS["moe"](intermediate_size=19, num_experts=5, bias=True)), torch.float32)
    cache, inputs = model.new_cache(1, 4), (tokens(1, 1), torch.tensor([1]))
    program = trace(programs.decode, model, cache, inputs, REDUCTIONS).graph_module
    assert not {"aten.linear.default", "aten.matmul.default"} & {str(node.target) for node in program.graph.nodes}
    assert_close(program(*inputs, cache.lengths, *weights_of(model).values())[0], model(inputs[0]).logits[:, 0])


def test_programs_change_no_argument_and_pads_change_no_state(model, loaded):
    ids, counts, prefix = tokens(3, 4), torch.tensor([4, 2, 3]), torch.zeros(3, 4, dtype=torch.bool)
    empty = empty_state(loaded)
    logits, *state = loaded.programs["prefill"](ids, counts, prefix, *empty, *loaded.weights)
    assert not any(tensor.any() for tensor in empty)
    assert_close(logits, model(ids).logits[torch.arange(3), counts - 1])
    assert [(s.shape, s.dtype, s.stride()) for s in state] == [(s.shape, s.dtype, s.stride()) for s in empty]

    before = [tensor.clone() for tensor in state]
    _, *after = loaded.programs["decode"](ids[:, :1], torch.tensor([1, 0, 1]), *state, *loaded.weights)
    assert all(map(torch.equal, state, before))
    assert all(new[1].equal(old[1]) for new, old in zip(after, before, strict=True))
    assert after[0].tolist() == [5, 2, 4]


def test_decode_copies_each_cache_once(loaded):
    shape = next(s["shape"] for s in loaded.about["state"] if s["name"].endswith("keys"))
    calls = [node for node in loaded.programs["decode"].graph.nodes if node.op == "call_function"]
    whole = [node for node in calls if list(getattr(node.meta.get("val"), "shape", ())) == shape]
    assert len([node for node in whole if not node.target.is_view]) == 2  # the keys and the values


def test_programs_refuse_what_would_corrupt_the_state(loaded):
    def call(name, length, *inputs):
        lengths, *state = empty_state(loaded)
        return loaded.programs[name](*inputs, lengths + length, *state, *loaded.weights)

    ones = torch.ones(3, dtype=torch.int64)
    call("decode", 20, tokens(3, 1), ones)  # an exact fit
    for length, counts in ((21, ones), (0, 2 * ones), (0, -ones)):
        with pytest.raises(RuntimeError, match="counts must fit"):
            call("decode", length, tokens(3, 1), counts)
    with pytest.raises(RuntimeError, match="first chunk"):
        call("prefill", 4, tokens(3, 4), ones, torch.ones(3, 4, dtype=torch.bool))
    with pytest.raises(RuntimeError, match="empty state"):
        call("pour", 1, torch.ones(3, 13))
    with pytest.raises(ValueError, match="prefix of at most 4"):
        loaded.generate(PROMPTS, 1, [5, 0])


def test_the_command_stores_int8_weights_once(tmp_path, capsys):
    model = random_model(stack(DENSE.model_copy(update={"intermediate_size": 4099})), torch.float32)
    bl.save(model, tmp_path / "model")
    path, options = tmp_path / "out.pt2", ["--quantize", "int8", "--batch-size", "2", "--max-length", "21", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "model"), str(path), *options])
    printed, loaded = json.loads(capsys.readouterr().out), Exported(str(path))
    assert printed == loaded.about | {"path": str(path), "bytes": path.stat().st_size}
    assert (printed["version"], printed["prefill_chunk"]) == (1, 21)
    assert b'.py\\", line' not in path.read_bytes()  # no stack trace names a folder of this machine
    assert torch.int8 in {weight.dtype for weight in loaded.weights}
    assert printed["bytes"] < 1.5 * sum(weight.nbytes for weight in loaded.weights)
    assert loaded.generate(PROMPTS, 9) == [engine_tokens(model, prompt, "int8") for prompt in PROMPTS]


def test_a_failed_export_leaves_the_old_file(tmp_path, monkeypatch):
    model, path = random_model(stack(DENSE)), tmp_path / "out.pt2"
    bl.export(model, path, batch_size=1, max_length=4, prefill_chunk=2)
    old = path.read_bytes()
    monkeypatch.setattr(type(model.residuals[0].block), "forward", lambda self, x, *_: x if x.sum() > 0 else -x)
    with pytest.raises(bl.BackendError, match="did not export"):
        bl.export(model, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_bad_requests_are_refused_by_name(model, tmp_path, monkeypatch):
    path = tmp_path / "out.pt2"
    for name in ("batch_size", "max_length", "prefill_chunk"):
        with pytest.raises(bl.InputError, match=name):
            bl.export(model, path, **{name: 0})
    with pytest.raises(bl.InputError, match="not a str"):
        bl.export("jamba-7m", path)
    with pytest.raises(bl.InputError, match="classifier"):
        bl.export(bl.build(stack(DENSE, head={"num_labels": 2})), path)
    with pytest.raises(bl.InputError, match=r"ends in \.pt2"):
        bl.export(model, tmp_path / "out.bin")
    monkeypatch.setattr("blockloom.compile.export.archive.has_compiler", lambda: False)
    with pytest.raises(bl.BackendError, match=r"no C\+\+ compiler"):
        bl.export(model, path, aot=True)
    assert not list(tmp_path.iterdir())
