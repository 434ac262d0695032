"""`spec`, `validate`, `inspect` on several specs, and the picture of a schedule."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from tiny import wired

import blockloom as bl
from blockloom.cli import main
from blockloom.specs.families import config_from_spec

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = '[b]</text><x a="&\x1b[2J\u202e\nerror: 名'


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return stop.value.code, *capsys.readouterr()

    return run


def test_validate_reports_on_every_source(run, tmp_path):
    (tmp_path / "bad.yaml").write_text("extends: jamba-7m\nblocks:\n  attn: {num_kv_head: 2}\nnum_layers: true\n")
    (tmp_path / "cut.yaml").write_text("extends: jamba-7m\nblocks: {spare: {kind: mamba}}\n")
    sources = "bad.yaml", "missing.yaml", "cut.yaml", "jamba-7m"
    code, out, err = run("validate", *sources)
    assert code == 2
    assert "error: bad.yaml, line 3: blocks.attn.num_kv_head: unknown field; did you mean `num_kv_heads`?\n" in err
    assert "bad.yaml: 2 errors\nerror: missing.yaml: no such file" in err
    assert out.startswith("note: cut.yaml, line 2: blocks.spare: the block is never used")
    assert out.endswith("cut.yaml: valid, with 1 note\njamba-7m: valid\n")

    code, out, err = run("validate", *sources, "--json")
    results = json.loads(out)["results"]
    assert (code, err, [each["valid"] for each in results]) == (2, "", [False, False, True, True])
    assert results[0]["errors"][1] == {
        "file": "bad.yaml",
        "line": 4,
        "field": "num_layers",
        "message": "Input should be a valid integer, not true",
        "fix": "write a whole number",
    }
    assert run("validate", "cut.yaml")[0] == 0


def test_validate_blames_an_override_on_the_option(run):
    code, _, err = run("validate", "jamba-7m", "--set", "blocks.experts.num_experts=1", "--set", "schedule.ffn.5.use=x")
    assert code == 2
    assert "error: --set: blocks.experts: top_k (2) is more than num_experts (1)" in err
    assert "error: --set: cannot set schedule.ffn.5.use" in err


def test_inspect_compares_specs(run):
    names = "jamba-7m", "gptsan-240m"
    rows = [line.split() for line in run("inspect", *names)[1].splitlines()]
    assert list(names) in rows
    assert ["parameters", "7,228,056", "236,738,048"] in rows
    assert ["attention", "1", "8", "layers"] in rows
    together = json.loads(run("inspect", *names, "--json")[1])
    assert together == [json.loads(run("inspect", name, "--json")[1]) for name in names]


def test_inspect_says_that_it_counts_a_quantised_checkpoint_in_full(run, tmp_path):
    bl.save(bl.build("jamba-7m", quantize="int8"), tmp_path)
    assert "holds quantised weights" in run("inspect", tmp_path)[2]
    assert not run("inspect", tmp_path, "--quantize", "int8")[2]


def test_inspect_shows_what_devices_hold(run):
    arguments = "inspect", "jamba-mini", "--devices", 8, "--device-memory", "80GiB"
    assert "--tensor-parallel 8" in run(*arguments)[1]
    assert "--tensor-parallel 8" in run(*arguments[:-2])[1]
    assert json.loads(run(*arguments, "--json")[1])["devices"]["device_memory"] == 80 * 2**30


@pytest.mark.parametrize("layers", [4, 128])
def test_the_picture_has_a_cell_for_each_placed_block(run, tmp_path, layers):
    assert run("inspect", "jamba-7m", "--set", f"num_layers={layers}", "--svg", "a.SVG")[0] == 0
    spec, picture = bl.load_spec("jamba-7m").replace({"num_layers": layers}), (tmp_path / "a.SVG").read_text("utf-8")
    assert picture == spec._repr_svg_()
    cells = [cell for cell in ElementTree.fromstring(picture).iter(f"{SVG}rect") if len(cell)]
    expected = [f"layer {placed.layer}: {placed.name} ({placed.block.kind})" for placed in spec.placements]
    assert sorted(cell[0].text for cell in cells) == sorted(expected)
    assert len({(cell.get("x"), cell.get("y")) for cell in cells}) == len(cells)


def test_inspect_and_its_picture_show_the_wiring(run, tmp_path):
    (tmp_path / "wired.json").write_text(json.dumps(wired().to_dict()))
    rows = [" ".join(line.split()) for line in run("inspect", "wired.json", "--svg", "a.svg")[1].splitlines()]
    texts = [text.text for text in ElementTree.parse(tmp_path / "a.svg").iter(f"{SVG}text")]
    expected = {
        "attn attention A.A..": "beside ssm in 1 of 2 uses; 1 set of weights",
        "local attention .#...": "post_branch norm",
        "reader attention ....#": "beside dense; keys and values from attn",
        "dense mlp ABABA": "beside reader in 1 of 5 uses; 2 sets of weights",
    }
    for start, note in expected.items():
        assert any(row.startswith(start) and row.endswith(note) for row in rows)
        assert note in texts
    assert (texts.count("A"), texts.count("B")) == (5, 2)


def test_a_forgotten_file_name_overwrites_no_spec(run, tmp_path):
    (tmp_path / "a.yaml").write_text("extends: gpt2")
    assert run("inspect", "--svg", "a.yaml", "jamba-7m")[0] == 2
    assert (tmp_path / "a.yaml").read_text() == "extends: gpt2"


def test_names_stay_text(run, tmp_path):
    blocks = {HOSTILE: {"kind": "mamba"}, HOSTILE * 2: {"kind": "mamba"}}
    data = {"extends": "jamba-7m", "name": HOSTILE, "blocks": blocks, "schedule.mixer.0.use": HOSTILE}
    (tmp_path / "a.json").write_text(json.dumps(data))
    (tmp_path / "b.json").write_text(json.dumps(data | {HOSTILE: 1, "schedule.ffn.0.use": HOSTILE[1:]}))
    for arguments in ("inspect", "a.json", "gpt2", "--svg", "a.svg"), ("validate", "a.json"), ("validate", "b.json"):
        text = "".join(run(*arguments)[1:])
        assert r'[b]</text><x a="&\x1b[2J\u202e\nerror: 名' in text
        assert text.replace("\n", "").isprintable()
    root = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert {element.tag.removeprefix(SVG) for element in root.iter()} == {"svg", "rect", "text", "path", "title"}
    assert root.find(f"{SVG}text").text.startswith("[b]</text><x")


def test_commands_on_specs_import_nothing_heavy(tmp_path):
    script = """
import sys
from blockloom.cli import main
for line in "--help", "validate jamba-mini", "schema", "inspect jamba-mini gpt2 --svg a.svg --device-memory 8GiB":
    try:
        main(line.split())
    except SystemExit as stop:
        assert stop.code == 0, line
heavy = {"torch", "transformers", "optuna", "numba", "numpy", "huggingface_hub"} & set(sys.modules)
assert not heavy, heavy
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_empty_spout_file_is_not_taken_for_no_spout(run, tmp_path):
    (tmp_path / "spout.json").touch()
    status, _, errors = run("generate", "jamba-7m", "--spout", "spout.json", "--backend", "eager", "-n", 1)
    assert status == 2
    assert "spout.json: holds no spout vector" in errors


def test_a_picture_replaces_only_an_earlier_picture(run, tmp_path):
    (tmp_path / "logo.svg").write_text(logo := '<svg xmlns="http://www.w3.org/2000/svg" width="1"/>')
    assert [run("inspect", "jamba-7m", "--svg", name)[0] for name in ("a.svg", "a.svg", "logo.svg")] == [0, 0, 2]
    assert (tmp_path / "logo.svg").read_text() == logo


@pytest.mark.parametrize("preset", bl.presets())
def test_spec_writes_a_config_as_short_yaml_of_the_same_model(run, tmp_path, preset):
    config = config_from_spec(bl.load_spec(preset))
    (tmp_path / "config.json").write_text(json.dumps(config))
    code, out, _ = run("spec", "config.json")
    (tmp_path / "short.yaml").write_text(out)
    written, expected = bl.load_spec(tmp_path / "short.yaml"), bl.load_spec(config)
    assert code == 0
    assert written.layers == expected.layers
    assert written.replace({"schedule": expected.to_dict()["schedule"]}) == expected
    assert all(len(rule.pattern or ()) <= 4 for rule in (*written.schedule.mixer, *written.schedule.ffn))


def test_spec_solves_a_width_and_keeps_an_edited_file(run, tmp_path):
    path = tmp_path / "small.yaml"
    solving = "spec", "qwen3-4b", "--set", "num_layers=4", "--output", path, "--parameters"
    assert run(*solving, "0.6B", "--solve", "blocks.dense.intermediate_size", "--multiple-of", 64)[0] == 0
    assert bl.estimate(bl.load_spec(path)).parameters == pytest.approx(600e6, rel=0.005)
    assert bl.load_spec(path).blocks["dense"].intermediate_size % 64 == 0
    assert run(*solving, "3e8")[0] == 0
    assert bl.estimate(bl.load_spec(path)).parameters == pytest.approx(300e6, rel=0.01)
    assert bl.load_spec(path).blocks == bl.load_spec("qwen3-4b").blocks

    edited = path.read_text().replace("num_layers: 4", "num_layers: 5")
    path.write_text(edited)
    assert run(*solving, "200M")[0] == 2
    assert path.read_text() == edited


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--parameters", "many"], "takes a count"),
        (["--parameters", "inf"], "takes a count"),
        (["--parameters", "0"], "parameters must be"),
        (["--parameters", "1k"], "the nearest count is"),
        (["--parameters", "9M", "--solve", "hiden_size"], "did you mean `hidden_size`"),
        (["--solve", "hidden_size"], "add --parameters"),
        (["--output", "config.json"], "ends in .yaml"),
    ],
)
def test_spec_names_what_is_wrong(run, arguments, message):
    code, out, err = run("spec", "jamba-7m", *arguments)
    assert (code, out) == (2, "")
    assert message in err
