"""The command line, as users call it."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from drafts import forced_drafts
from tiny import mixture, random_model

import blockloom as bl
from blockloom.blocks.cpu import ops as kernels
from blockloom.blocks.cpu.target import SUPPORTED
from blockloom.cli import main

TOKENIZER = Path(__file__).parents[1] / "golden" / "tokenizer"
EAGER = "--backend", "eager"


@pytest.fixture
def run(capsys):
    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit.value.code == status, err
        return out if status < 2 else err

    return call


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("モデル 1"), bl.load_tokenizer(TOKENIZER)
    bl.save(random_model(mixture({"vocab_size": len(tokenizer)})).float(), folder, tokenizer=tokenizer)
    return folder


def test_inspect_shows_the_schedule_and_the_costs(run):
    out = run("inspect", "jamba-mini", "--context", 262144)
    for expected in ("....#... ....#...", "51,570,323,328", "12,110,311,296", "4.00 GiB"):
        assert expected in out
    data = json.loads(run("inspect", "jamba-mini", "--set", "num_layers=5", "--set", "blocks.attn.rope=true", "--json"))
    assert data["layers"][4] == {"mixer": "attn", "ffn": "dense"}
    assert data["parameters"] == bl.estimate(bl.load_spec(data["spec"])).parameters


def test_inspect_says_which_formats_fit(run):
    arguments = "inspect", "jamba-7m", "--set", "blocks.attn.window=8"
    assert "jamba-7m can be saved as: blockloom, remote-code\n" in run(*arguments)
    formats = json.loads(run(*arguments, "--json"))["formats"]
    assert formats["remote-code"] == {"fits": True, "problem": None}
    assert not formats["gguf"]["fits"]
    assert "blocks.attn.window is 8" in formats["gguf"]["problem"]


def test_a_name_stays_text(run):
    out = run("inspect", "jamba-7m", "--set", 'name="[bold]\\e[2J"')
    assert out.startswith("[bold]")
    assert "\x1b" not in out


def test_generate_prints_what_the_engine_gives(run, checkpoint, monkeypatch):
    engine = bl.Engine(bl.load(checkpoint), backend="eager")
    expected = engine.generate("は\n", 9, prefix_text="織田", temperature=0.8, seed=1)
    options = "-n", 9, "--prefix", "織田", "--temperature", 0.8, "--seed", 1, *EAGER
    assert run("generate", checkpoint, "は\n", *options) == expected + "\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("は\r\n".encode("utf-8-sig"))))
    assert json.loads(run("generate", checkpoint, "--prompt", "-", "--json", *options))["text"] == expected
    ids = run("generate", checkpoint, "--ids", "1,2", "-n", 4, *EAGER)
    assert list(map(int, ids.split())) == engine.generate([[1, 2]], 4)[0, 2:].tolist()


def test_generate_speculates_if_asked(run, checkpoint):
    arguments = "generate", checkpoint, "--ids", "1,2", "-n", 12, *EAGER
    expected = run(*arguments)
    with forced_drafts([[1, 2]], [list(map(int, expected.split()))]) as offered:
        assert run(*arguments, "--speculate", "lookup") == expected
    assert next(offered) > 1
    assert "the only method is lookup" in run(*arguments, "--speculate", "model", status=2)


def test_generate_takes_a_spout_and_fills_masks(run, checkpoint, tmp_path):
    engine, text = bl.Engine(bl.load(checkpoint), backend="eager"), "あ<|inputmask|>い"
    (tmp_path / "spout.json").write_text(json.dumps([0.5] * 13))
    out = run("generate", checkpoint, text, "--fill-masks", "--spout", tmp_path / "spout.json", *EAGER)
    assert out == engine.fill_masks(text, [0.5] * 13) + "\n"


def test_convert_quantises_and_overrides(run, checkpoint, tmp_path):
    run("convert", checkpoint, tmp_path / "out", "--quantize", "ssm=int8,head=none", "--set", "blocks.moe.top_k=1")
    model = bl.load(tmp_path / "out")
    assert model.spec.blocks["moe"].top_k == 1
    assert model.layers[0]["mixer"].block.in_proj.scale is not None
    assert model.head.out.scale is None
    assert model.tokenizer_folder


@pytest.mark.skipif(not SUPPORTED, reason="this processor runs the portable ops")
def test_verify_passes_and_catches_a_wrong_kernel(run, checkpoint, monkeypatch):
    assert json.loads(run("verify", checkpoint, "--json", *EAGER))["passed"]
    scan = kernels.scan
    monkeypatch.setattr(kernels, "scan", lambda *arguments: scan(*arguments) * 1.01)
    assert "FAILED" in run("verify", checkpoint, *EAGER, status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing.yaml"], "missing.yaml: no such file"),
        (["inspect", "jamba-mimi"], "did you mean jamba-mini"),
        (["inspect", "jamba-7m", "--set", "blocks.attn.num_heads=5"], "num_heads (5) must divide"),
        (["inspect", "jamba-7m", "--set", "oops"], "PATH=VALUE"),
        (["generate", "jamba-7m", "hello", *EAGER], "no tokenizer"),
        (["generate", "jamba-7m", "--ids", "1,2,3", "--max-length", 4, "-n", 2, *EAGER], "max_length is 4"),
        (["generate", "jamba-7m", "--ids", "1,x", *EAGER], "whole numbers"),
        (["generate", "jamba-7m", "--spout", "missing.json"], "missing.json: No such file"),
        (["generate", "jamba-7m", "--device", "cuda:99"], "no cuda:99 device"),
        (["verify", "jamba-7m", "--device", "meta"], "no weights to run"),
        (["generate", "jamba-7m", "--backend", "tensorrt"], "TensorRT"),
        (["generate", "jamba-large", "--set", "num_layers=4096", *EAGER], "GiB"),
        (["bench", "jamba-7m", "--against", "vllm", *EAGER], "the peers are"),
        (["bench", "jamba-7m", "--csv", "no/such/folder.csv"], "cannot write"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(run, arguments, message):
    assert message in run(*arguments, status=2)


def test_without_a_compiler_it_runs_eagerly_and_says_so():
    command = [sys.executable, "-m", "blockloom", "generate", "jamba-7m", "-n", "3", "--json"]
    done = subprocess.run(command, env=os.environ | {"CXX": "/no/compiler"}, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["backend"] == "eager"
    assert "install g++" in done.stderr


def test_ctrl_c_gets_a_message_and_status_130(run, monkeypatch, tmp_path):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("blockloom.training.Trainer.evaluate", interrupt)
    assert "Interrupted" in run("train", "jamba-7m", "mqar", "--output", tmp_path, status=130)
