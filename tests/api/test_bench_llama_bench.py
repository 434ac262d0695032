"""`llama-bench` programs as peers, played by a script that notes its arguments and prints fixed times."""

import json
import shlex

import pytest
import torch

import blockloom as bl
from blockloom.bench import limits
from blockloom.cli import main

QUICK = {"contexts": [9], "new_tokens": 5, "repeats": 1, "backend": "eager", "overrides": {"vocab_size": 256}}
SCRIPT = """#!/bin/sh
echo "$*" >> "$0.log"
case "$*" in
  --help) echo "{usage}";;
  *broken*) echo "llama_model_load: error: unknown model architecture" >&2; echo "failed to load" >&2; exit 1;;
  *) head -c 4 "$2" | grep -q GGUF && echo 'Repacked [{{"samples_ns": [ 9, 2000000000 ]}}]';;
esac
"""


@pytest.fixture(autouse=True)
def small_probe(monkeypatch):
    monkeypatch.setattr(limits, "_STREAMED_BYTES", 2**20)


def program(folder, usage="-d, --n-depth <n>"):
    path = folder / "my build" / "llama-bench"
    path.parent.mkdir()
    path.write_text(SCRIPT.format(usage=usage))
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(("usage", "decode"), [("--n-depth", "-p 0 -n 4 -d 9"), ("-gp <pp,tg>", "-p 0 -n 0 -gp 9,4")])
def test_the_program_is_given_our_work_and_is_reported_as_unchecked(tmp_path, usage, decode):
    path = program(tmp_path, usage)
    command = f"{shlex.quote(str(path))} -fa 1 '$(date)'"
    report = bl.benchmark("jamba-7m", batch_sizes=[1, 2], llama_bench=command, peer_formats="Q8_0", **QUICK)
    theirs = [(r.system, r.phase, r.batch_size, r.rate, r.logit_error) for r in report.results if r.speedup != 1]
    assert theirs == [(f"{path} Q8_0", "prefill", 1, 9 / 2, None), (f"{path} Q8_0", "decode", 1, 4 / 2, None)]
    assert ["batch size 1" in reason for reason in report.skipped] == [True]
    report.write_csv(table := tmp_path / "results.csv")
    assert f"'{path} Q8_0,'-fa 1 " in table.read_text()  # a spreadsheet would take `-fa 1` for a formula
    calls = path.with_suffix(".log").read_text().splitlines()[-2:]
    for call, test in zip(calls, ["-p 9 -n 0", decode], strict=True):
        assert call.endswith(f"q8_0.gguf -t {torch.get_num_threads()} -o json -ngl 0 {test} -r 2 -fa 1 $(date)")


def test_what_a_program_cannot_run_is_left_out_with_the_reason(tmp_path, capsys):
    command = f"{shlex.quote(str(program(tmp_path)))} broken"
    quick = "--set vocab_size=256 --context 4 --new-tokens 2 --repeats 1 --backend eager --peer-format F16,Q6_K --json"
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "jamba-7m", "--llama-bench", command, *quick.split()])
    report = json.loads(capsys.readouterr().out)
    assert {result["system"] for result in report["results"]} == {"blockloom"}
    assert "cannot run jamba-7m in F16: llama_model_load: error: unknown model architecture" in report["skipped"][0]
    assert "no llama-quantize" in report["skipped"][1]


@pytest.mark.parametrize(
    ("command", "formats", "message"),
    [
        ("{} -t 64", (), "leave out -t"),
        ("{}-missing", (), "no such program"),
        ("{} 'open", (), "not a path"),
        ("", (), "not a path"),
        ("{}", ["../f16"], "not the name of a GGUF format"),
    ],
)
def test_bad_commands_are_refused(tmp_path, command, formats, message):
    command = command.format(shlex.quote(str(program(tmp_path))))
    with pytest.raises(bl.InputError, match=message):
        bl.benchmark("jamba-7m", llama_bench=command, peer_formats=formats)
