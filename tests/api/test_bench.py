"""The benchmark's procedure and outputs. Nothing here depends on how fast anything is."""

import csv
import importlib.util
import json

import pytest
import torch
from tiny import random_model

import blockloom as bl
from blockloom.bench import limits, systems
from blockloom.bench.memory import memory_watch
from blockloom.cli import main

SMALL = {"hidden_size": 32, "num_layers": 5, "vocab_size": 256}
QUICK = {"contexts": [9], "new_tokens": 3, "repeats": 1, "backend": "eager"}
needs_llama_cpp = pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="llama.cpp is not installed")


@pytest.fixture(autouse=True)
def small_probe(monkeypatch):
    monkeypatch.setattr(limits, "_STREAMED_BYTES", 2**20)


def test_a_sweep_gives_json_csv_and_a_plot(tmp_path, capsys):
    table, plot = tmp_path / "r.csv", tmp_path / "r.png"
    sweep = "--batch-size 1,3 --context 4 --context 20 --new-tokens 3 --repeats 2 --backend eager --breakdown --json"
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "jamba-7m", "--set", "name='=1+1'", *sweep.split(), "--csv", str(table), "--plot", str(plot)])
    report = json.loads(capsys.readouterr().out)
    assert not report["compiled"]
    assert {result["setting"] for result in report["results"]} == {"bfloat16, eager"}
    cases = [(result["batch_size"], result["context"], result["phase"]) for result in report["results"]]
    assert cases == [(b, c, phase) for b in (1, 3) for c in (4, 20) for phase in ("prefill", "decode")]
    assert set(report["breakdown"]["decode"]) == {"ssm", "attn", "dense", "experts", "head"}
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [float(row["rate"]) for row in rows] == [result["rate"] for result in report["results"]]
    assert rows[0]["model"] == "'=1+1"
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_decode_reads_each_active_weight_once():
    model = bl.build("jamba-320m", dtype="bfloat16", device="meta")
    cost = bl.estimate(model.spec, context=1)
    weights = 2 * (cost.active_parameters - model.embedding.weight.numel())
    assert limits.decode_bytes(model, 1, 1) == weights + cost.kv_cache_bytes + cost.state_bytes


@pytest.mark.parametrize("peer", ["transformers", pytest.param("llama.cpp", marks=needs_llama_cpp)])
def test_a_peer_runs_the_same_weights(peer, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # so that the peer's compiled setting is found out, and quickly
    model = random_model(bl.load_spec("jamba-7m").replace(SMALL | {"blocks.experts.num_experts": 2}), torch.float32)
    report = bl.benchmark(model, peer, **QUICK)
    assert [result.system for result in report.results] == ["blockloom", peer] * 2
    assert 0 < report.results[1].logit_error < 0.01
    assert ["did not compile" in reason for reason in report.skipped] == [True] * (peer == "transformers")


def test_a_peer_that_disagrees_is_not_timed(monkeypatch):
    monkeypatch.setattr(systems.Ours, "logits", lambda self, ids: self.engine.logits(ids)[:, -2])
    with pytest.raises(bl.BackendError, match="differ from ours"):
        bl.benchmark(random_model(bl.load_spec("jamba-7m").replace(SMALL), torch.float32), "transformers", **QUICK)


def test_the_peak_is_over_all_cards_and_is_first_asked_for_once_cuda_has_started(monkeypatch):
    peaks = {}

    def reset(card):
        peaks[card] -= 5  # as in torch, no card is known before `init`

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", lambda: peaks or peaks.update({0: 6, 1: 7}))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", reset)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", peaks.get)
    with memory_watch(torch.device("cuda:1")) as memory:
        peaks.update({0: 10, 1: 20})
    assert memory == [3, 30]
