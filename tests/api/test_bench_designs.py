"""Several designs in one benchmark. Nothing here depends on how fast anything is."""

import csv
import json
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
from tiny import random_model, stack

import blockloom as bl
from blockloom.bench import limits, load, systems
from blockloom.cli import main
from blockloom.specs.kinds import AttentionSpec, MLPSpec

FULL, WINDOW = (stack(AttentionSpec(num_heads=2, window=w, sink_tokens=2 * bool(w))) for w in (None, 6))
QUICK = {"new_tokens": 4, "repeats": 2, "backend": "eager"}


@pytest.fixture(autouse=True)
def no_probes(monkeypatch):
    monkeypatch.setattr(limits.Probes, "__init__", lambda *_: None)
    monkeypatch.setattr(limits.Probes, "measure", lambda self: limits.Limits(1e10, 1e11))


@pytest.fixture
def calls(monkeypatch):
    """Our engines' runs: the window of the design, the prompts' shape and the number of new tokens."""
    seen, times = [], systems.Ours.times

    def noted(self, ids, count):
        seen.append((self.engine.model.spec.blocks["only"].window, tuple(ids.shape), count))
        return times(self, ids, count)

    monkeypatch.setattr(systems.Ours, "times", noted)
    return seen


def test_designs_take_turns_and_each_case_has_its_own_cache(calls):
    reports = bl.compare({"full": FULL, "window": WINDOW}, (), [1, 3], [5, 20], **QUICK).reports
    cases = [(rows, context) for rows in (1, 3) for context in (5, 20)]
    assert [call[:2] for call in calls if call[2] == 4] == [(w, case) for case in cases for w in (None, 6, None, 6)]
    for report, spec in zip(reports, (FULL, WINDOW), strict=True):
        assert [(result.batch_size, result.context) for result in report.results[::2]] == cases
        for result in report.results:
            cost = bl.estimate(spec, result.context + 4, result.batch_size, "bfloat16")
            assert result.cache_bytes == cost.kv_cache_bytes + cost.state_bytes
            assert result.peak_bytes >= report.weight_bytes + result.cache_bytes


def test_peak_memory_counts_a_cases_activations_and_no_other_design():
    wide, narrow = (stack(MLPSpec(intermediate_size=size)) for size in (2**14, 8))
    large, small = bl.compare([wide, narrow], contexts=[8, 512], **QUICK | {"repeats": 1}).reports
    activations = 512 * 2**14 * 4
    assert large.results[-1].peak_bytes > activations > 4 * large.results[0].peak_bytes
    assert small.results[-1].peak_bytes < activations / 4
    assert [large.model, small.model] == [f"{wide.name} (1)", f"{wide.name} (2)"]


def test_the_command_gives_a_table_a_csv_and_a_plot_with_loads(tmp_path, capsys):
    files = [tmp_path / "full.yaml", tmp_path / "window.yaml"]
    for path, spec in zip(files, (FULL, WINDOW), strict=True):
        path.write_text(json.dumps(spec.to_dict()))
    table, plot, names = tmp_path / "r.csv", tmp_path / "r.svg", ["_$a^$ <b>", "=window"]
    sweep = "--context 4,12 --concurrency 1,3 --new-tokens 4 --repeats 2 --backend eager"
    arguments = [*files, "--name", names[0], "--name", names[1], *sweep.split(), "--csv", table, "--plot", plot]
    with matplotlib.rc_context({"svg.fonttype": "none"}), pytest.raises(SystemExit, match="0"):
        main(["bench", *map(str, arguments)])
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("1 × 12") and names[1] in line for line in lines) == 2  # alone, and as one client
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert {row["model"] for row in rows} == {f"'{name}" for name in names}
    loads = [row for row in rows if row["phase"] == "load"]
    assert [(row["batch_size"], row["requests"]) for row in loads] == ([("1", "4")] * 2 + [("3", "12")] * 2) * 2
    assert all(0 < float(row["next_token_p50"]) <= float(row["next_token_p99"]) for row in loads)
    assert {*names, "Cache (MiB)"} <= set(ElementTree.parse(plot).getroot().itertext())


def test_percentiles_are_over_all_rounds():
    rounds = [load.Round(2.0, [[1.0, 1.5, 2.0]]), load.Round(1.0, [[3.0, 4.0], [2.0, 2.5]])]
    result = load.summarise_load("", 2, 9, rounds)
    assert (result.requests, result.rate, result.slowest, result.fastest) == (3, 2.75, 1.5, 4.0)
    assert result.first_token == pytest.approx({50: 2.0, 90: 2.8, 99: 2.98})
    assert result.next_token == pytest.approx({50: 0.5, 90: 0.85, 99: 0.985})


def test_what_a_peer_cannot_run_is_known_before_anything_warms_up(calls, monkeypatch):
    class Echo(systems.Ours):
        name, close = "transformers", lambda self: None

        def times(self, ids, count):
            return [1.0 + step for step in range(count)]

    def start_peers(name, model, *arguments):
        if model.spec.blocks["only"].window:
            raise bl.CheckpointError("no family has sink tokens")
        yield Echo(bl.Engine(model, backend="eager"))

    monkeypatch.setattr("blockloom.bench.design.start_peers", start_peers)
    models, told = [random_model(spec, torch.float32) for spec in (FULL, WINDOW)], []
    result = bl.compare(models, "transformers", contexts=[5], on_skip=lambda why: told.append([why, *calls]), **QUICK)
    assert told == [[f"transformers cannot run {WINDOW.name} (2): no family has sink tokens"]]
    assert [len(report.results) for report in result.reports] == [4, 2]


def test_a_peer_that_can_run_no_design_is_an_error_at_once(calls):
    with pytest.raises(bl.BackendError, match="transformers cannot run"):
        bl.benchmark(WINDOW, "transformers", **QUICK)
    assert calls == []


def test_a_context_beyond_a_designs_positions_is_left_out():
    short = FULL.replace({"learned_positions": 12})
    result = bl.compare({"short": short, "long": FULL}, contexts=[8, 9], **QUICK)
    assert [[r.context for r in report.results[::2]] for report in result.reports] == [[8], [8, 9]]
    assert result.reports[0].skipped == ["short has learned 12 positions, too few to reply after 9 tokens"]
    with pytest.raises(bl.InputError, match="has learned 12 positions"):
        bl.benchmark(short, contexts=[9], **QUICK)


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ("jamba-7m", {}, "takes a list of sources"),
        ([], {}, "takes a list of sources"),
        ([FULL], {"concurrency": 4}, "concurrency must be a list"),
        ([FULL], {"concurrency": [0]}, "concurrency"),
        ([FULL], {"clients": [2]}, "clients: unknown option"),
    ],
)
def test_bad_arguments_are_refused(sources, options, message):
    with pytest.raises(bl.InputError, match=message):
        bl.compare(sources, **options)
