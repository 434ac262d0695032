"""The tokenizer that a later process gets from the cache does what transformers' does, and is never out of date."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from texts import text_model, text_tokenizer

import blockloom as bl
from blockloom.graphs.own_tokenizer import TokenizerFiles
from blockloom.graphs.tokenizers import encode_chat, encode_text
from blockloom.graphs.tokenizers.cached import CachedTokenizer

CHAT = [{"role": "user", "content": "the end<end> , 12"}]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("blockloom.graphs.tokenizers.cached.cache_folder", lambda name: folder)
        yield (folder := tmp_path_factory.mktemp("tokenizers"))


def saved(folder, **attributes):
    """The folder's tokenizer as a first process gets it, and the files of a second process."""
    tokenizer = text_tokenizer()
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    return TokenizerFiles(str(folder)).load_quickly(), TokenizerFiles(str(folder))


@pytest.fixture(scope="module")
def plain(tmp_path_factory, cache):
    return saved(tmp_path_factory.mktemp("plain"))


@given(text=st.lists(st.text() | st.sampled_from(["<end>", " ,", "the", "{{ 1 }}"])).map("".join), skip=st.booleans())
def test_texts_and_conversations_need_no_transformers(plain, text, skip):
    full, files = plain
    quick, chat = files.load_quickly(), [{"role": "user", "content": text}]
    assert encode_text(quick, text) == (encoded := encode_text(full, text))
    assert encode_chat(quick, chat) == encode_chat(full, chat)
    assert quick.decode(encoded.ids, skip_special_tokens=skip) == full.decode(encoded.ids, skip_special_tokens=skip)
    assert (len(quick), quick.eos_token_id) == (len(full), full.eos_token_id)
    assert files._loaded is None


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (CHAT, {"mood": "!"}),
        ([*CHAT, {"role": "assistant", "content": "the"}], {}),
        ([{"role": "user", "content": [{"type": "text", "text": "the"}]}], {}),
    ],
)
def test_other_requests_get_the_same_answers_too(plain, messages, options):
    full, files = plain
    quick = pickle.loads(pickle.dumps(TokenizerFiles(files.folder).load_quickly()))
    assert isinstance(quick, CachedTokenizer)
    assert encode_chat(quick, messages, **options) == encode_chat(full, messages, **options)


def test_a_template_gets_the_filters_of_transformers(tmp_path):
    full, files = saved(tmp_path, chat_template="{{ messages | tojson }}")
    assert encode_chat(files.load_quickly(), CHAT) == encode_chat(full, CHAT)


@pytest.mark.parametrize("forbidden", ["{{ messages.__class__.__name__ }}", "{% set n = namespace(_x=1) %}"])
def test_a_template_stays_in_the_sandbox(tmp_path, forbidden):
    _, files = saved(tmp_path, chat_template="{% if messages | length == 1 %}" + forbidden + "{% endif %}")
    assert isinstance(files.load_quickly(), CachedTokenizer)
    with pytest.raises(bl.InputError, match="did not apply"):
        encode_chat(files.load_quickly(), CHAT)


def test_an_edit_to_the_files_or_the_object_is_seen(tmp_path):
    _, files = saved(tmp_path)
    assert files.load_quickly().pad_token_id is None
    files.load().add_tokens(["naïve"])
    assert len(encode_text(files.load_quickly(), "naïve").ids) == 1

    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"pad_token": "the"}))
    for _ in range(2):
        assert TokenizerFiles(str(tmp_path)).load_quickly().pad_token_id is not None


def test_a_damaged_entry_is_replaced(plain, cache):
    full, files = plain
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes().replace(b"assistant", b"somebody"))
    for is_cached in (False, True):
        tokenizer = TokenizerFiles(files.folder).load_quickly()
        assert isinstance(tokenizer, CachedTokenizer) == is_cached
        assert encode_chat(tokenizer, CHAT) == encode_chat(full, CHAT)


def test_the_engine_uses_it_but_hands_out_the_full_one(tmp_path):
    bl.save(text_model(), tmp_path)
    first, second = (bl.Engine(bl.load(tmp_path), 1, 64) for _ in range(2))
    assert first.generate(CHAT, 8, stop_strings=["zzz"]) == "".join(second.stream(CHAT, 8, stop_strings=["zzz"]))
    assert second.model.tokenizer_source._loaded is None
    assert type(second.tokenizer) is type(first.tokenizer)
