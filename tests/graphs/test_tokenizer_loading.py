"""Which tokenizer a folder gives."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from blockloom.graphs.tokenizers import TOKENIZER_FILES, has_tokenizer, load_tokenizer
from blockloom.specs.errors import CheckpointError, InputError

SMALL = Path(__file__).parents[1] / "golden" / "tokenizer"


def test_gptsan_needs_neither_torch_nor_transformers():
    code = (
        "import sys; from blockloom.graphs.tokenizers import load_tokenizer; load_tokenizer(sys.argv[1])('a');"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, SMALL], check=True)


def test_other_tokenizers_come_from_transformers(tmp_path):
    core = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="?", chat_template="x").save_pretrained(tmp_path)
    assert all(any(map(path.match, TOKENIZER_FILES)) for path in tmp_path.iterdir())
    tokenizer = load_tokenizer(tmp_path, padding_side="left")
    assert tokenizer(["a b", "b"], padding=True)["input_ids"] == [[1, 2], [0, 2]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"model_type": "jamba"}}, "no tokenizer here"),
        ({"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}, "no tokenizer here"),
        ({"config.json": {"model_type": "llama"}, "vocab.txt": "a"}, "tokenizer"),
        ({"tokenizer.json": {}}, "cannot load the tokenizer"),
        ({"tokenizer_config.json": {"tokenizer_class": "GPTSanJapaneseTokenizer"}, "vocab.txt": "a"}, r"emoji\.json"),
    ],
)
def test_a_folder_without_a_usable_tokenizer_is_refused(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=message):
        load_tokenizer(tmp_path)


def test_has_tokenizer(tmp_path):
    assert has_tokenizer(SMALL)
    assert not has_tokenizer(tmp_path)
    assert not has_tokenizer(tmp_path / "absent")


def test_remote_code_is_refused():
    with pytest.raises(InputError, match="never runs code"):
        load_tokenizer(SMALL, trust_remote_code=True)
