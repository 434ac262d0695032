"""Loading from a mock of the Hugging Face hub, which these tests serve on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save
from tokenizers import Tokenizer, models

import blockloom as bl
from blockloom.models import obtain

REPOSITORY, OLD, NEW = "owner/name", "a" * 40, "b" * 40
CONFIG = {"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 2}
INDEX = "model.safetensors.index.json"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs, self.downloads = {}, {"main": NEW, "v1": OLD}, []
        self.gated = False
        self.move_main_to = None  # as soon as the first file has been downloaded


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if not path.removeprefix("/api/models").startswith(f"/{REPOSITORY}"):
            return self.reply(401, error="RepoNotFound")
        _, action, revision, *name = path.partition(REPOSITORY)[2].split("/", 3)
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, error="RevisionNotFound")
        files = hub.commits[commit]
        if action == "revision":
            info = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.reply(200, json.dumps(info).encode())
        if action == "tree":
            tree = [{"type": "file", "path": f, "size": len(data), "oid": digest(data)} for f, data in files.items()]
            return self.reply(200, json.dumps(tree).encode())
        if hub.gated:
            return self.reply(401, error="GatedRepo")
        if name[0] not in files:
            return self.reply(404, commit=commit, error="EntryNotFound")
        if self.command == "GET":
            hub.downloads.append(name[0])
            hub.refs["main"] = hub.move_main_to or hub.refs["main"]
        return self.reply(200, files[name[0]], commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", commit="", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": commit, "X-Error-Code": error}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def encoded(document):
    return json.dumps(document).encode()


def published(folder, version):
    """A sharded checkpoint whose config, weights and tokenizer each show its `version`."""
    model = bl.build(CONFIG | {"rms_norm_eps": float(version)})
    model.embedding.weight.data.fill_(version)
    bl.save(model, folder, format="transformers")
    tensors = load_file(folder / "model.safetensors")
    shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    size = sum(tensor.nbytes for tensor in tensors.values())
    return {
        **{file: save({n: t for n, t in tensors.items() if shards[n] == file}) for file in set(shards.values())},
        **{name: (folder / name).read_bytes() for name in ("config.json", "generation_config.json")},
        INDEX: encoded({"metadata": {"total_size": size}, "weight_map": shards}),
        "tokenizer.json": Tokenizer(models.WordLevel({"?": 0, f"v{version}": 1}, "?")).to_str().encode(),
        "tokenizer_config.json": encoded({"tokenizer_class": "PreTrainedTokenizerFast"}),
        "vocab.json": b"{}",
        "chat_template.jinja": b"default",
        "additional_chat_templates/tool_use.jinja": b"with tools",
    }


def versions(model):
    token = model.own_tokenizer().convert_ids_to_tokens(1)
    return {model.spec.norm.eps, model.embedding.weight[0, 0].item(), int(token.removeprefix("v"))}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        server.commits = {OLD: published(tmp_path / "old", 1), NEW: published(tmp_path / "new", 2)}
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_auto_class_follows_the_hubs_options(hub, tmp_path):
    import transformers

    model = bl.build(CONFIG)
    bl.save(model, tmp_path / "remote", format="remote-code")
    hub.commits[OLD] = {path.name: path.read_bytes() for path in (tmp_path / "remote").iterdir()}
    bl.to_transformers(model)  # registers the classes, so that no code is copied to transformers' cache of modules
    options = {"revision": "v1", "cache_dir": tmp_path / "elsewhere", "trust_remote_code": True}
    for offline in (False, True):
        opened = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, local_files_only=offline, **options)
        assert opened.model.embedding.weight.equal(model.embedding.weight)
    assert len(list((tmp_path / "elsewhere").rglob("model.safetensors"))) == 1
    assert bl.load(REPOSITORY, revision="v1").embedding.weight.equal(model.embedding.weight)


def test_only_the_needed_files_are_downloaded(hub):
    needed = set(hub.commits[NEW])
    unneeded = ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "original/tokenizer.model", "my.model")
    hub.commits[NEW] |= {name: name.encode() for name in unneeded}
    assert versions(bl.load(REPOSITORY)) == {2}
    assert set(hub.downloads) == needed


@pytest.mark.parametrize("revision", ["v1", OLD])
def test_every_reader_honours_a_revision(hub, revision):
    assert bl.load_spec(REPOSITORY, revision=revision).norm.eps == 1
    assert bl.load_tokenizer(REPOSITORY, revision=revision).convert_ids_to_tokens(1) == "v1"
    assert versions(bl.load(REPOSITORY, revision=revision)) == {1}
    assert versions(obtain(REPOSITORY, None, None, None, None, revision=revision)) == {1}


def test_a_push_during_a_load_does_not_mix_commits(hub):
    hub.move_main_to = OLD
    assert versions(bl.load(REPOSITORY)) == {2}
    assert hub.refs["main"] == OLD


def test_additional_chat_templates_are_used(hub):
    tokenizer, messages = bl.load_tokenizer(REPOSITORY), [{"role": "user", "content": "?"}]
    assert tokenizer.apply_chat_template(messages, tools=[{"name": "f"}], tokenize=False) == "with tools"


@pytest.mark.parametrize("read", [bl.load, bl.load_spec, bl.load_tokenizer])
def test_a_refusal_gives_its_cause(hub, read, tmp_path):
    with pytest.raises(bl.CheckpointError, match="no branch, tag or commit named 'v9'"):
        read(REPOSITORY, revision="v9")
    with pytest.raises(bl.CheckpointError, match="no such repository; for a private one, log in"):
        read("owner/other")
    with pytest.raises(bl.InputError, match="needs a hub id"):
        read(tmp_path / "old", revision="v1")
    hub.gated = True
    with pytest.raises(bl.CheckpointError, match=r"is gated.*hf auth login"):
        read(REPOSITORY)


@pytest.mark.parametrize("revision", [None, NEW])
def test_offline_a_copy_without_the_files_that_transformers_skips_loads(hub, revision, monkeypatch):
    snapshot_download(REPOSITORY, ignore_patterns=["vocab.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert versions(bl.load(REPOSITORY, revision=revision)) == {2}
    assert bl.load_tokenizer(REPOSITORY, revision=revision).convert_ids_to_tokens(1) == "v2"
    assert "vocab.json" not in hub.downloads


@pytest.mark.parametrize("absent", ["generation_config.json", "model-00002-of-00002.safetensors"])
def test_offline_a_copy_that_lacks_a_needed_file_is_refused(hub, absent, monkeypatch):
    snapshot_download(REPOSITORY, ignore_patterns=[absent])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(bl.CheckpointError, match="the hub did not serve it"):
        bl.load(REPOSITORY)


@pytest.mark.parametrize(
    ("files", "tensor", "message"),
    [
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}, None, r"quantised \(FP8\)"),
        ({"adapter_config.json": {"peft_type": "LORA"}}, None, "LoRA"),
        ({"config.json": {"model_type": "zamba2"}}, None, "'zamba2'.*not supported"),
        ({}, "model.layers.0.mlp.up_proj.weight_scale", "quantised, as the tensor"),
        ({}, "vision_tower.weight", "not part of the model: vision_tower"),
    ],
)
def test_what_cannot_load_is_refused_before_any_weights_are_downloaded(hub, files, tensor, message):
    index = json.loads(hub.commits[NEW][INDEX])
    if tensor:
        index["weight_map"][tensor] = "model-00001-of-00002.safetensors"
    hub.commits[NEW] |= {name: encoded(document) for name, document in (files | {INDEX: index}).items()}
    with pytest.raises(bl.BlockloomError, match=message):
        bl.load(REPOSITORY)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_an_option_that_the_download_would_ignore_is_refused(hub):
    with pytest.raises(bl.InputError, match="cache_dir: set HF_HUB_CACHE"):
        bl.load_tokenizer(REPOSITORY, cache_dir="elsewhere")
