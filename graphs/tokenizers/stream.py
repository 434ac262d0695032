"""Decoding generated tokens as they arrive."""

import codecs
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

from blockloom.common.errors import InputError

from .gptsan import GPTSanTokenizer
from .ids import as_ids
from .protocol import Tokenizer
from .spacing import SpaceCleaner

_CONTEXT = 5  # earlier tokens that are decoded again with a new one: more than the four bytes of a character
_FALLBACK_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class TextStream:
    """The text of the tokens that follow the prompt ids `context`, piece by piece, without special tokens.

    Text that a later token could change is held back, so a piece may be empty. Call `flush` after the last token.
    `keep_spaces` overrules a tokenizer that would remove spaces before punctuation.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = (), keep_spaces: bool = False) -> None:
        self._decoder = (
            _GPTSanDecoder(tokenizer, as_ids(context))
            if isinstance(tokenizer, GPTSanTokenizer)
            else _WindowDecoder(tokenizer, as_ids(context))
        )
        self._spaces = SpaceCleaner() if not keep_spaces and cleans_spaces(tokenizer) else None

    def push(self, token_id: int) -> str:
        """The text that `token_id` completes."""
        if type(token_id) is int:
            text = self._decoder.push(token_id)
        else:  # an element of an array or a tensor
            text = "".join(map(self._decoder.push, as_ids(token_id)))
        return self._spaces.feed(text) if self._spaces else text

    def flush(self) -> str:
        """The text still held back. An unfinished character comes out as U+FFFD, as it does from `decode`."""
        text = self._decoder.flush()
        return self._spaces.feed(text, final=True) if self._spaces else text


def cleans_spaces(tokenizer: Tokenizer) -> bool:
    if not getattr(tokenizer, "clean_up_tokenization_spaces", False):
        return False
    if isinstance(tokenizer, GPTSanTokenizer):
        return True
    # transformers overrules the setting for some kinds of tokenizer, so try it on a sample.
    ids = tokenizer("a . b", add_special_tokens=False)["input_ids"]
    return tokenizer.decode(ids) != tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class _GPTSanDecoder:
    """GPTSAN needs a decoder with state, since `<|bagoftoken|>` can repeat text from any distance."""

    def __init__(self, tokenizer: GPTSanTokenizer, context: list[int]) -> None:
        self._tokenizer = tokenizer
        self._text = tokenizer.detokenizer()
        self._text.feed(tokenizer.convert_ids_to_tokens(context, skip_special_tokens=True))

    def push(self, token_id: int) -> str:
        return self._text.feed(self._tokenizer.convert_ids_to_tokens([token_id], skip_special_tokens=True))

    def flush(self) -> str:
        return self._text.feed((), final=True)


class _WindowDecoder:
    """Decodes the last few tokens again at each step, and returns the text that is new.

    The tokenizers library's `DecodeStream` works in this way too, but it cannot flush, it raises an error when an
    invalid byte changes text that it has already returned, and its window grows while the text ends in U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer, context: list[int]) -> None:
        self._decode: Callable[..., str]
        self._token: Callable[[int], str | None]
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:  # faster than through transformers
            self._decode, self._token = backend.decode, backend.id_to_token
        else:
            self._decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            self._token = partial(_token_or_none, tokenizer, len(tokenizer))
        self._window: list[int] = []
        for token_id in reversed(context):
            if not self._is_silent(token_id):
                self._window.append(token_id)
                if len(self._window) >= _CONTEXT and not self._is_fallback_byte(token_id):
                    break
        self._window.reverse()
        self._shown = self._decode(self._window[: len(self._window) - self._unfinished_bytes()])

    def push(self, token_id: int) -> str:
        if self._is_silent(token_id):  # these would crowd the visible tokens out of the window
            return ""
        self._window.append(token_id)
        if self._is_fallback_byte(token_id):  # one bad byte turns its whole run into U+FFFD, so wait for the run's end
            return ""
        text = self._decode(self._window)
        piece = self._show(text.removesuffix("\ufffd"))
        if len(self._window) > 2 * _CONTEXT:
            held = max(len(text) - len(self._shown), 0)
            del self._window[:-_CONTEXT]
            text = self._decode(self._window)
            self._shown = text[: len(text) - held]
        return piece

    def flush(self) -> str:
        return self._show(self._decode(self._window))

    def _show(self, text: str) -> str:
        start = len(self._shown)
        if not text.startswith(self._shown):  # the prompt ended inside a character
            start = next((index for index, char in enumerate(text) if char != self._shown[index]), len(text))
        piece = text[start:]
        if piece:
            self._shown = text
        return piece

    def _is_silent(self, token_id: int) -> bool:
        """Whether the id is special, or one of the spare rows that pad a model's embedding."""
        if not 0 <= token_id < 2**32:
            raise InputError(f"token id {token_id} is out of range")
        if self._token(token_id) is None:
            return True
        return not self._decode([token_id]) and bool(self._decode([token_id], skip_special_tokens=False))

    def _unfinished_bytes(self) -> int:
        """How many fallback bytes at the window's end begin a character without completing it."""
        ids = list(takewhile(self._is_fallback_byte, reversed(self._window[-3:])))[::-1]
        tail = bytes(int(str(self._token(token_id))[1:-1], 16) for token_id in ids)
        return len(tail) - codecs.utf_8_decode(tail, "replace", False)[1]

    def _is_fallback_byte(self, token_id: int) -> bool:
        return bool(_FALLBACK_BYTE.fullmatch(self._token(token_id) or ""))


def _token_or_none(tokenizer: Tokenizer, vocab_size: int, token_id: int) -> str | None:
    return tokenizer.convert_ids_to_tokens(token_id) if token_id < vocab_size else None
