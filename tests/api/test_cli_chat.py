"""`blockloom chat`, with its messages piped in."""

import io

import pytest
import torch
from texts import text_model

import blockloom as bl
from blockloom.cli import main
from blockloom.cli.chat import Conversation
from blockloom.cli.loading import fitting_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def engine():
    return bl.Engine(text_model(torch.float32), 1, 100, "eager")


@pytest.fixture
def chat(engine, tmp_path, monkeypatch, capsys):
    bl.save(engine.model, tmp_path)

    def call(text, *arguments, status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        with pytest.raises(SystemExit) as exit:
            main(["chat", str(tmp_path), "--backend", "eager", "-n", "5", *arguments])
        assert exit.value.code == status
        return capsys.readouterr()

    return call


def user(text):
    return {"role": "user", "content": text}


def test_each_reply_follows_the_turns_before_it(chat, engine):
    first = engine.generate([SYSTEM, user("one\ntwo")], 5)
    second = engine.generate([SYSTEM, user("one\ntwo"), {"role": "assistant", "content": first}, user("three")], 5)
    third = engine.generate([SYSTEM, user("three")], 5)
    out, _ = chat("one\\\ntwo\n\nthree\n/reset\nthree\n/exit\nfour\n", "--system", SYSTEM["content"])
    assert out == f"{first}\n{second}\n{third}\n"


def test_a_mistyped_command_is_not_sent_to_the_model(chat, monkeypatch):
    lines = iter(["/rest", "/exit"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    monkeypatch.setattr(io, "StringIO", type("Terminal", (io.StringIO,), {"isatty": lambda self: True}))
    out, err = chat("")
    assert (out, err.count("/reset begins again")) == ("", 2)


def test_old_turns_are_forgotten_when_they_no_longer_fit(chat, engine):
    out, err = chat("x" * 30 + "\n" + "y" * 30 + "\n", "--max-length", "64")
    assert out.endswith("\n" + engine.generate([user("y" * 30)], 5) + "\n")
    assert "oldest 2 messages" in err
    assert "max_length is 64" in chat("z" * 64, "--max-length", "64", status=2).err


def test_a_reply_that_is_cut_off_names_its_limit(chat):
    assert "cut off at --max-new-tokens" in chat("one").err
    assert "cut off at --max-length" in chat("x" * 30, "--max-length", "64", "-n", "64").err


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(chat, engine, tmp_path):
    with pytest.raises(bl.InputError, match=f"--set vocab_size={len(engine.tokenizer)}"):
        fitting_tokenizer(bl.build(bl.load_spec("jamba-7m").replace({"vocab_size": 100})), str(tmp_path))


def test_ctrl_c_stops_a_reply_and_keeps_its_beginning(engine, monkeypatch):
    def interrupted(*arguments):
        yield ["It is"]
        raise KeyboardInterrupt

    conversation = Conversation(engine, None, 5, {})
    monkeypatch.setattr(engine, "stream_texts", interrupted)
    conversation.answer("Why?")
    assert conversation.turns == [user("Why?"), {"role": "assistant", "content": "It is"}]


def test_a_checkpoints_beams_are_refused_unless_plain(chat, engine, tmp_path):
    model = bl.load(tmp_path)
    model.generation = model.generation.model_copy(update={"other": {"num_beams": 4}})
    bl.save(model, tmp_path)
    assert "asks for num_beams" in chat("one", status=2).err
    assert chat("one", "--plain").out == engine.generate([user("one")], 5) + "\n"
