"""Prompts and spouts as editors save them."""

import io
import sys
from pathlib import Path

import pytest
from tiny import mixture, random_model

import blockloom as bl
from blockloom.cli import main


@pytest.mark.parametrize("spout", ["[\n" + ",\n".join(["0.5", "-2"] * 6) + ",\n1]\n", "- 0.5\n- -2\n" * 6 + "- 1\n"])
def test_a_bom_and_crlf_change_nothing(spout, tmp_path, monkeypatch, capsys):
    tokenizer = bl.load_tokenizer(Path(__file__).parents[1] / "golden" / "tokenizer")
    bl.save(random_model(mixture({"vocab_size": len(tokenizer)})), tmp_path / "model", tokenizer=tokenizer)

    def generate(encode):
        (path := tmp_path / "向き 1.JSON").write_bytes(encode(spout))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(encode("こんにちは\n世界\n"))))
        with pytest.raises(SystemExit) as exit:
            main(["generate", f"{tmp_path}/model", "-", "--spout", str(path), "-n", "6", "--backend=eager", "--json"])
        assert exit.value.code == 0
        return capsys.readouterr().out

    assert generate(lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")) == generate(str.encode)
