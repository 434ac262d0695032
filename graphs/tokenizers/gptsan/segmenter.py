"""Cutting text into the vocabulary's spellings."""

from functools import lru_cache

from .cleaning import clean_text
from .emoji import EmojiReplacer
from .vocabulary import BYTE_TOKENS, Vocabulary

_RESPELLINGS = {
    "\r\n": "<BR>",
    "\r": "<BR>",
    "\n": "<BR>",
    "\t": "<TAB>",
    " ": "<SP>",
    "\u3000": "<SP>",
    "\u2014": "ー",
    "\u2212": "ー",
}
_SYMBOLS = (range(0xA1, 0xC0), range(0x1C0, 0x1C4), range(0x2B9, 0x363))


class Segmenter:
    """Takes the longest marker (`<...>`) at each position, or else the smallest id among one to three characters."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        ids = vocabulary.ids
        self._replace_emoji = EmojiReplacer(vocabulary.emoji_classes)
        self._markers = {word for word in ids if word[0] == "<" and len(word) > 2}
        self._marker_sizes: dict[str, list[int]] = {}  # by first three characters, longest first
        for head, size in sorted({(marker[:3], len(marker)) for marker in self._markers}, reverse=True):
            self._marker_sizes.setdefault(head, []).append(size)

        # Every match at a position is a prefix of the longest, so the longest alone decides the winner.
        self._winners: dict[str, str] = {}
        for word in sorted((word for word in ids if len(word) <= 3), key=len):
            rival = self._winners.get(word[:-1]) or self._winners.get(word[0])
            self._winners[word] = rival if rival and ids[rival] < ids[word] else word
        openers = {word[0] for word in self._winners if len(word) > 1} | {"<"}
        self._loners = {word for word in self._winners if len(word) == 1} - openers

    def __call__(self, text: str, clean: bool) -> list[str]:
        for old, new in _RESPELLINGS.items():
            text = text.replace(old, new)
        text = self._replace_emoji(text)
        if clean:
            text = clean_text(text)

        winner, loners = self._winners.get, self._loners
        tokens: list[str] = []
        position, length = 0, len(text)
        while position < length:
            char = text[position]
            if char in loners:
                tokens.append(char)
                position += 1
            elif token := (
                (char == "<" and self._marker(text, position))
                or winner(text[position : position + 3])
                or winner(text[position : position + 2])
                or winner(char)
            ):
                tokens.append(token)
                position += len(token)
            else:
                tokens += _spell_unknown(char)
                position += 1
        return tokens

    def _marker(self, text: str, position: int) -> str | None:
        for size in self._marker_sizes.get(text[position : position + 3], ()):
            if (word := text[position : position + size]) in self._markers:
                return word
        return None


@lru_cache(maxsize=1 << 14)
def _spell_unknown(char: str) -> tuple[str, ...]:
    code = ord(char)
    if 0x2000 <= code <= 0x2BFF:
        return ("<U2000U2BFF>",)
    if any(code in symbols for symbols in _SYMBOLS):
        return ("<KIGOU>",)
    return tuple(BYTE_TOKENS[value] for value in char.encode())
