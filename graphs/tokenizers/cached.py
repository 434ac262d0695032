"""A tokenizer as transformers built it, kept on disk, so that a short job need not import transformers.

`tokenizer.json` alone will not do, since transformers' classes change parts of it as they load it. So the first process
loads the tokenizer in full, and saves the result. Later ones use that for plain texts and plain conversations, and load
the full tokenizer for anything else.
"""

import hashlib
import importlib.metadata
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, cast

from blockloom.common.diskcache import cache_folder, read_entry, write_entry

from .encoding import Message, encode_chat, encode_text
from .files import TEKKEN
from .protocol import Tokenizer
from .stream import cleans_spaces

_ATTRIBUTES = ("bos_token", "bos_token_id", "eos_token_id", "pad_token_id", "chat_template", "special_tokens_map")
# A class that overrides one of these does more than its `backend_tokenizer` shows.
_METHODS = ("__call__", "_encode_plus", "_switch_to_input_mode", "decode", "_decode", "apply_chat_template")
_TEMPLATE_VARIABLES = {"add_generation_prompt", "enable_thinking"}
_USUAL_CHAT_OPTIONS = {
    "tokenize": True,
    "return_dict": True,
    "continue_final_message": False,
    "tokenizer_kwargs": {"verbose": False},
}
_SAMPLE = " Two  spaces , a\ttab,\n12345 naïve 日本語 🙂 "


class CachedTokenizer:
    """Answers the engine's usual calls itself, and passes all others to the tokenizer that `load_full` returns."""

    def __init__(self, content: bytes, load_full: Callable[[], Tokenizer]) -> None:
        import tokenizers

        header, _, backend = content.partition(b"\n")
        self._load_full = load_full
        vars(self).update(json.loads(header))
        self.backend_tokenizer = tokenizers.Tokenizer.from_buffer(backend)
        self.backend_tokenizer.no_padding()
        self.backend_tokenizer.no_truncation()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle asks for such names before the object has any attributes
            raise AttributeError(name)
        return getattr(self._load_full(), name)

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def __call__(self, text: object, add_special_tokens: bool = True, **options: object) -> Any:
        if not isinstance(text, str) or options.keys() - {"verbose"}:
            return self._load_full()(text, add_special_tokens=add_special_tokens, **options)
        return {"input_ids": self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids}

    def decode(self, ids: object, skip_special_tokens: bool = False, **options: object) -> str:
        cleans = options.get("clean_up_tokenization_spaces", self.clean_up_tokenization_spaces)
        if not isinstance(ids, list) or cleans is not False or options.keys() - {"clean_up_tokenization_spaces"}:
            return self._load_full().decode(ids, skip_special_tokens=skip_special_tokens, **options)
        return str(self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def apply_chat_template(self, messages: Sequence[Message], **options: object) -> Any:
        variables = {name: value for name, value in options.items() if name in _TEMPLATE_VARIABLES}
        are_usual = all(_USUAL_CHAT_OPTIONS.get(name, ...) == options[name] for name in options.keys() - variables)
        if are_usual and all(map(_is_plain, messages)):
            with suppress(Exception):  # the template needs more than we give it, or transformers has an error to report
                given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": False}
                text = _compiled(self.chat_template)(self.special_tokens_map | given | variables)
                return self(text, add_special_tokens=False)
        return self._load_full().apply_chat_template(messages, **options)


def cached_tokenizer(files: Mapping[str, bytes], load_full: Callable[[], Tokenizer]) -> Tokenizer:
    """A tokenizer for these files. If it is not in the cache, it is the full one, which nobody may have edited yet."""
    if TEKKEN in files:  # how that is read depends on which other packages are installed
        return load_full()
    folder, name = cache_folder("tokenizers"), _key(files)
    for path in folder.glob(f"{name}-*"):
        with suppress(OSError):
            return cast(Tokenizer, CachedTokenizer(read_entry(path), load_full))
    full = load_full()
    with suppress(Exception):  # whatever the cause, it costs the next process some time, and nothing else
        if _is_backend_alone(full):
            content = _serialised(full)
            if _sample_ids(cast(Tokenizer, CachedTokenizer(content, load_full))) == _sample_ids(full):
                write_entry(folder, name, content)
    return full


def _key(files: Mapping[str, bytes]) -> str:
    versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers", "jinja2")]
    own_source = [Path(__file__).with_name(name).read_bytes() for name in ("cached.py", "loading.py")]
    checksums = [(name, hashlib.sha256(content).hexdigest()) for name, content in sorted(files.items())]
    return hashlib.sha256(repr((versions, own_source, checksums)).encode()).hexdigest()[:24]


def _is_backend_alone(tokenizer: Any) -> bool:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    from transformers import PreTrainedTokenizerFast

    if tokenizer.split_special_tokens or getattr(tokenizer, "sanitize_control_tokens", False):
        return False
    return all(
        getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name, None) for name in _METHODS
    )


def _serialised(tokenizer: Any) -> bytes:
    header = {name: getattr(tokenizer, name) for name in _ATTRIBUTES}
    header["clean_up_tokenization_spaces"] = cleans_spaces(tokenizer)
    return f"{json.dumps(header)}\n{tokenizer.backend_tokenizer.to_str()}".encode()


def _sample_ids(tokenizer: Tokenizer) -> list[list[int]]:
    """What both tokenizers must agree on, in case a release of transformers does something that we don't know of."""
    encoded = [encode_text(tokenizer, _SAMPLE)]
    if getattr(tokenizer, "chat_template", None):
        roles = ("user", "assistant", "user")
        encoded.append(encode_chat(tokenizer, [{"role": role, "content": _SAMPLE} for role in roles]))
    return [item.ids for item in encoded]


def _is_plain(message: Message) -> bool:
    return message.keys() == {"role", "content"} and all(type(value) is str for value in message.values())


@cache
def _compiled(template: str) -> Callable[[Mapping[str, object]], str]:
    """A chat template in Jinja's sandbox. What transformers adds to that, or restricts in it, raises an error here."""
    from jinja2 import nodes, utils
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(*arguments: object, **named: object) -> NoReturn:
        raise NotImplementedError

    def namespace(**attributes: object) -> utils.Namespace:
        return refuse() if any(name.startswith("_") for name in attributes) else utils.Namespace(attributes)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = refuse
    sandbox.globals.update(raise_exception=refuse, strftime_now=refuse, dict=refuse, namespace=namespace)
    tree = sandbox.parse(template)
    if any(target.attr.startswith("_") for target in tree.find_all(nodes.NSRef)):
        refuse()
    return sandbox.from_string(tree).render
