"""Joining tokens into text."""

import codecs
from collections.abc import Iterable

from .vocabulary import BYTE_TOKENS, MARKER_TEXT

_BYTES = {token: bytes([value]) for value, token in enumerate(BYTE_TOKENS)}


class Detokenizer:
    """Incremental: any split of the tokens gives the same text, and no piece ends inside a character."""

    def __init__(self, emoji_examples: dict[str, str]) -> None:
        self._texts = MARKER_TEXT | emoji_examples
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._byte_run: list[str] = []  # the text so far of the byte tokens in progress
        self._last = ""  # what <|bagoftoken|> repeats: the last token, or the whole of a run of byte tokens

    def feed(self, tokens: Iterable[str], *, final: bool = False) -> str:
        parts = []
        for token in tokens:
            if token in _BYTES:
                self._byte_run.append(self._utf8.decode(_BYTES[token]))
                parts.append(self._byte_run[-1])
                continue
            if self._byte_run:
                parts.append(self._end_byte_run())
            if token == "<|bagoftoken|>":
                parts.append(self._last * 3)
                continue
            is_control = token.startswith("<|") and token.endswith("|>")
            self._last = self._texts.get(token, "" if is_control else token)
            parts.append(self._last)
        if final and self._byte_run:
            parts.append(self._end_byte_run())
        return "".join(parts)

    def _end_byte_run(self) -> str:
        rest = self._utf8.decode(b"", final=True)
        self._last = "".join(self._byte_run) + rest
        self._byte_run.clear()
        return rest
