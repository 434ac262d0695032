"""Loading: every layout of files, and every way for them to be wrong."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import blockloom as bl
from blockloom.compile.quantize import inference_copy
from blockloom.graphs.checkpoints import mappings, reading
from blockloom.testing import assert_close, randomize

CONFIG = {"model_type": "jamba", "vocab_size": 37, "hidden_size": 16, "intermediate_size": 10, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 3, "mamba_d_state": 5}
CONFIG |= {"attn_layer_period": 2, "attn_layer_offset": 1, "tie_word_embeddings": True}
EMBEDDING, A_LOG = "model.embed_tokens.weight", "model.layers.0.mamba.A_log"
VERSION_1 = Path(__file__).parents[1] / "golden" / "version-1"


@pytest.fixture
def model(tmp_path):
    """Also saved in `tmp_path`."""
    model = randomize(bl.build(CONFIG))
    bl.save(model, tmp_path, format="transformers")
    return model


def assert_same(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def shard(folder, stem="model", suffix="safetensors", write=save_file):
    tensors = take_tensors(folder)
    places = {name: f"{stem}-0000{1 + index % 2}-of-00002.{suffix}" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        write({name: tensor for name, tensor in tensors.items() if places[name] == file}, folder / file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))


LAYOUTS = {
    "whole": lambda folder: None,
    "sharded": shard,
    "bin": lambda folder: torch.save(take_tensors(folder), folder / "pytorch_model.bin"),
    "sharded-bin": lambda folder: shard(folder, "pytorch_model", "bin", torch.save),
    "old-bin": lambda f: torch.save(take_tensors(f), f / "pytorch_model.bin", _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tensor_equals_the_file(model, layout, tmp_path, monkeypatch):
    LAYOUTS[layout](tmp_path)
    monkeypatch.setattr(mappings, "PIECE", 50)
    state = torch.get_rng_state()
    loaded = bl.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert not loaded.training
    assert loaded.tokenizer_folder is None
    assert_same(loaded, model)
    assert_same(bl.load(tmp_path, dtype="bfloat16"), model.bfloat16())


@pytest.mark.parametrize("layout", ["sharded", "sharded-bin", "ours"])
def test_files_as_windows_saves_them_under_an_awkward_path(model, layout, tmp_path):
    folder = tmp_path / "私の モデル [1]"
    model.generation = model.generation.model_copy(update={"temperature": 0.5})
    bl.save(model, folder, format="blockloom" if layout == "ours" else "transformers")
    LAYOUTS.get(layout, LAYOUTS["whole"])(folder)
    spec = bl.load_spec(folder)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent="\t"), encoding="utf-8-sig", newline="\r\n")
    loaded = bl.load(folder)
    assert_same(loaded, model)
    assert (loaded.spec, bl.load_spec(folder), loaded.generation) == (spec, spec, model.generation)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kept", [0, 0.02, 0.99])
def test_a_truncated_file_is_named(model, layout, kept, tmp_path):
    LAYOUTS[layout](tmp_path)
    path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(bl.CheckpointError, match=f"{path.name}: (truncated|damaged)"):
        bl.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({A_LOG: None}, f"missing: {A_LOG}"),
        ({"model.extra": torch.ones(1)}, "not part of the model: model.extra"),
        ({A_LOG: torch.ones(5, 32)}, rf"{A_LOG} is \[5, 32\], not \[32, 5\]"),
        ({EMBEDDING: torch.ones(37, 16, dtype=torch.int8)}, f"{EMBEDDING} is torch.int8"),
        ({"model.layers.0.mamba.in_proj.weight_scale": torch.ones(1)}, "the weights are quantised"),
    ],
)
def test_a_wrong_tensor_is_named_before_allocation(model, change, message, tmp_path, monkeypatch):
    tensors = take_tensors(tmp_path) | change
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, tmp_path / "model.safetensors")
    monkeypatch.delattr(reading, "allocate")
    with pytest.raises(bl.CheckpointError, match=message):
        bl.load(tmp_path)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", EMBEDDING]])
def test_a_tied_matrix_loads_under_either_name(model, names, tmp_path):
    tensors = take_tensors(tmp_path)
    matrix = tensors.pop(EMBEDDING)
    torch.save(tensors | dict.fromkeys(names, matrix), tmp_path / "pytorch_model.bin")
    assert_same(bl.load(tmp_path), model)


@pytest.mark.parametrize(
    ("place", "message"),
    [("gone.safetensors", "missing shards.*gone"), ("../x.safetensors", "outside"), ("/x.safetensors", "outside")],
)
def test_a_bad_index(model, place, message, tmp_path):
    shard(tmp_path)
    edit(tmp_path / "model.safetensors.index.json", weight_map={EMBEDDING: place})
    with pytest.raises(bl.CheckpointError, match=message):
        bl.load(tmp_path)


def test_a_config_far_larger_than_its_files(model, tmp_path):
    edit(tmp_path / "config.json", num_experts=2**26)
    with pytest.raises(bl.CheckpointError, match="its files hold only"):
        bl.load(tmp_path)


def test_a_checkpoint_never_runs_code(model, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(take_tensors(tmp_path) | {"payload": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(bl.CheckpointError, match="holds code"):
        bl.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_what_is_no_checkpoint(model, tmp_path):
    take_tensors(tmp_path)
    (tmp_path / "empty").mkdir()
    for source, message in [
        (tmp_path, "no weights"),
        (tmp_path / "empty", "neither"),
        (tmp_path / "gone", "no such folder"),
        (tmp_path / "config.json", "not a folder"),
        ("jamba-7m", "preset"),
    ]:
        with pytest.raises(bl.CheckpointError, match=message):
            bl.load(source)


@pytest.mark.parametrize(
    ("declared", "dtype"),
    [({"dtype": "float16"}, torch.float16), ({"torch_dtype": "float32"}, torch.float32), ({}, torch.bfloat16)],
)
def test_dtype_is_the_configs_or_else_the_tensors(model, declared, dtype, tmp_path):
    bl.save(model.bfloat16(), tmp_path, format="transformers")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | declared))
    assert bl.load(tmp_path).dtype == dtype


def test_generation_settings_come_from_their_own_file_first(model, tmp_path):
    edit(tmp_path / "config.json", eos_token_id=[3, 4], do_sample=True, top_k=7)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6], "repetition_penalty": 1.2}')
    settings = bl.load(tmp_path).generation
    assert (settings.eos_token_id, settings.temperature, settings.repetition_penalty) == ((5, 6), 0, 1.2)
    (tmp_path / "generation_config.json").unlink()
    settings = bl.load(tmp_path).generation
    assert (settings.eos_token_id, settings.temperature, settings.top_k) == ((3, 4), 1, 7)


def test_quantising_while_loading_equals_quantising_afterwards(model, tmp_path, monkeypatch):
    monkeypatch.setattr(mappings, "PIECE", 50)
    assert_same(bl.load(tmp_path, quantize="int8-all"), inference_copy(model, "int8-all"))


def test_a_head_that_differs_overrules_the_tied_flag(model, tmp_path):
    head = torch.ones(37, 16)
    save_file(take_tensors(tmp_path) | {"lm_head.weight": head}, tmp_path / "model.safetensors")
    loaded = bl.load(tmp_path)
    assert not loaded.spec.head.tied
    assert loaded.head.out.weight.equal(head)
    assert loaded.embedding.weight.equal(model.embedding.weight)


def test_tensors_saved_without_a_head_load(model, tmp_path):
    tensors = {name.removeprefix("model."): tensor for name, tensor in take_tensors(tmp_path).items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same(bl.load(tmp_path), model)


def test_fsdp_in_the_architectures_name_changes_nothing(model, tmp_path):
    edit(tmp_path / "config.json", architectures=["FSDPJambaForCausalLM"])
    assert_same(bl.load(tmp_path), model)


def test_nemotrons_embedding_loads_under_either_name(tmp_path):
    config = {"model_type": "nemotron_h", "vocab_size": 37, "hidden_size": 16, "intermediate_size": 10}
    model = randomize(bl.build(config | {"hybrid_override_pattern": "-"}))
    bl.save(model, tmp_path, format="transformers")
    tensors = take_tensors(tmp_path)
    tensors["backbone.embedding.weight"] = tensors.pop("backbone.embeddings.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same(bl.load(tmp_path), model)


def test_an_adapter_is_refused_by_name(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(bl.CheckpointError, match=r"LoRA.*adapter_config\.json.*does not apply"):
        bl.load(tmp_path)
    (tmp_path / "config.json").unlink()
    for read in (bl.load, bl.load_spec):
        with pytest.raises(bl.BlockloomError, match="only a LoRA"):
            read(tmp_path)


@pytest.mark.parametrize("name", [EMBEDDING, A_LOG, "model.final_layernorm.weight"])
def test_a_cast_that_overflows_is_refused(model, name, tmp_path):
    tensors = take_tensors(tmp_path)
    tensors[name].view(-1)[3] = -1e5
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(bl.InputError, match=f"{name} overflows float16: it holds 100000"):
        bl.load(tmp_path, dtype="float16")
    assert all(tensor.isfinite().all() for tensor in bl.load(tmp_path, dtype="bfloat16").parameters())


@pytest.mark.parametrize("layout", ["whole", "bin"])
@pytest.mark.parametrize("step", ["open_weights", "allocate"])
def test_a_load_during_a_save_gets_the_old_checkpoint_or_the_new(model, layout, step, tmp_path, monkeypatch):
    if (layout, step) == ("bin", "allocate") and sys.platform != "linux":
        pytest.skip("torch reopens the file by its path")
    LAYOUTS[layout](tmp_path)
    new = bl.build(CONFIG | {"rms_norm_eps": 0.5}, seed=1)
    original = getattr(reading, step)

    def save_first(*arguments):
        monkeypatch.setattr(reading, step, original)
        bl.save(new, tmp_path, format="transformers")
        return original(*arguments)

    monkeypatch.setattr(reading, step, save_first)
    loaded, expected = bl.load(tmp_path), new if step == "open_weights" else model
    assert_same(loaded, expected)
    assert loaded.spec.norm == expected.spec.norm


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_git_lfs_pointer_is_named(model, name, tmp_path):
    take_tensors(tmp_path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with pytest.raises(bl.CheckpointError, match="git lfs pull"):
        bl.load(tmp_path)


def test_a_fault_in_a_config_has_its_line_as_in_load_spec(model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": "16"}, indent=1))
    for read in (bl.load, bl.load_spec):
        with pytest.raises(bl.SpecError, match=r"config\.json, line 4: hidden_size"):
            read(tmp_path)


def test_an_unrelated_model_file_is_no_tokenizer(model, tmp_path):
    (tmp_path / "classifier.model").write_text("mine")
    assert bl.load(tmp_path).tokenizer_folder is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_one_copy_of_the_weights(tmp_path):
    model = bl.build(CONFIG | {"hidden_size": 512, "intermediate_size": 4096, "vocab_size": 16384})
    bl.save(model, tmp_path, format="transformers")
    code = (
        "import re, sys, blockloom as bl\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]) * 1024\n"
        "bl.load(sys.argv[1]); before = peak(); bl.load(sys.argv[2]); print(peak() - before)"
    )
    growth = int(subprocess.check_output([sys.executable, "-c", code, VERSION_1, tmp_path]))
    assert growth < 1.1 * sum(tensor.nbytes for tensor in model.parameters())


def test_version_1_keeps_opening():
    """The files are never regenerated: if this fails, the format needs a new version and a reader for the old."""
    model, expected = bl.load(VERSION_1), load_file(VERSION_1 / "expected.safetensors")
    assert model.embedding.weight.dtype == torch.int8
    assert (model.generation.temperature, model.generation.eos_token_id) == (0.5, (1, 2))
    assert_close(model(expected["input_ids"], spout=expected["spout"]).logits, expected["logits"])


def test_a_newer_version_is_refused(model, tmp_path):
    bl.save(model, tmp_path)
    edit(tmp_path / "blockloom.json", format_version=3, spec={"new": True})
    with pytest.raises(bl.CheckpointError, match=r"version 3 is newer.*upgrade"):
        bl.load(tmp_path)
