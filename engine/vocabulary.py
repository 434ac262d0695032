"""A tokenizer as llguidance reads it: the bytes that each token adds to a text."""

import re
from contextlib import suppress
from functools import lru_cache

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper

from blockloom.graphs.tokenizers import Tokenizer, encode_text

# llguidance needs an end token. A tokenizer may have none and each call may name its own, so it gets a made-up one.
_END = "<|end of the grammar|>"
_BYTE_TOKEN = re.compile(r"<0x(?P<hex>[0-9A-Fa-f]{2})>|<\|byte(?P<decimal>\d+)\|>")


@lru_cache(maxsize=2)
def vocabulary_of(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    """It has at least the model's `vocab_size` entries. Those that the tokenizer lacks count as special tokens."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        own = tokenizers.Tokenizer.from_str(backend.to_str())
        own.no_padding()
        own.no_truncation()
        own.add_special_tokens([_END])
        size = max(vocab_size, own.get_vocab_size())
        with suppress(ValueError):  # llguidance reads only byte-level and byte-fallback tokenizers
            return LLTokenizer(own.to_str(), n_vocab=size, eos_token=own.token_to_id(_END))
    return LLTokenizer(TokenizerWrapper(_DecodedVocabulary(tokenizer, vocab_size)))


class _DecodedVocabulary:
    """Any other tokenizer, learned by decoding each of its tokens. `TokenizerWrapper` reads the attributes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        contexts = [encode_text(tokenizer, word, add_special_tokens=False).ids[-1] for word in ("a", "0")]
        self.eos_token_id = max(vocab_size, len(tokenizer))
        self.tokens: list[bytes] = []
        self.special_token_ids: list[int] = []
        self._ids: dict[bytes, int] = {}
        for token in range(self.eos_token_id + 1):
            name = tokenizer.convert_ids_to_tokens(token) if token < len(tokenizer) else None
            content = b"" if name is None else _token_bytes(tokenizer, token, name, contexts)
            self.tokens.append(content or (name or f"<[{token}]>").encode())
            if not content:
                self.special_token_ids.append(token)
            elif token < vocab_size:
                self._ids.setdefault(content, token)
        self._longest = max(map(len, self._ids), default=0)

    def __call__(self, text: bytes) -> list[int]:
        """Spell the text with the longest tokens. The tokenizer's own encoding might normalise it."""
        ids = []
        while text:
            length = next((n for n in range(min(len(text), self._longest), 0, -1) if text[:n] in self._ids), 0)
            if not length:
                break
            ids.append(self._ids[text[:length]])
            text = text[length:]
        return ids


def _token_bytes(tokenizer: Tokenizer, token: int, name: str, contexts: list[int]) -> bytes:
    """Empty for a special token, and for one whose text depends on the token before it."""
    if byte := _BYTE_TOKEN.fullmatch(name):
        return bytes([int(byte["hex"], 16) if byte["hex"] else int(byte["decimal"])])

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    text, other = (decode([context, token]).removeprefix(decode([context])) for context in contexts)
    return text.encode() if text == other and "\ufffd" not in text else b""
