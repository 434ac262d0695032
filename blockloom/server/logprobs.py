"""Log-probabilities of a prompt's tokens, and the spelling and places of tokens in a response."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLTokenizer
from torch import Tensor

from blockloom.blocks.ops import upcast
from blockloom.engine.prompts import Prompt
from blockloom.engine.sequence import Forward


class ScoredToken(NamedTuple):
    id: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: dict[int, float]  # the likeliest tokens at its position, likeliest first


class PromptScores(Forward):
    """Reads a prompt for `echo`. The prompt's generations then reuse its state."""

    def __init__(self, prompt: Prompt, top: int) -> None:
        super().__init__(prompt)
        length = len(prompt.ids)
        self.is_scored = False
        self._next_ids = np.roll(prompt.ids, -1)  # the last position's entries go unused
        self._logprobs = np.zeros(length, dtype=np.float32)
        self._top_ids = np.zeros((length, top), dtype=np.int64)
        self._top_logprobs = np.zeros((length, top), dtype=np.float32)

    def take(self, runs: Iterable[tuple[int, Tensor]]) -> None:
        """Score runs of logits [tokens, V], each given with its first position."""
        for start, logits in runs:
            span, logprobs = slice(start, start + len(logits)), upcast(logits).log_softmax(-1)
            following = torch.from_numpy(self._next_ids[span]).to(logits.device)
            self._logprobs[span] = logprobs.gather(1, following.unsqueeze(1))[:, 0].cpu().numpy()
            values, ids = logprobs.topk(self._top_ids.shape[1])
            self._top_logprobs[span], self._top_ids[span] = values.cpu().numpy(), ids.cpu().numpy()
        self.is_scored = self.is_complete

    def scored_tokens(self) -> list[ScoredToken]:
        first, *later = self.prompt.ids.tolist()
        rows = zip(later, self._logprobs.tolist(), self._top_ids.tolist(), self._top_logprobs.tolist(), strict=False)
        scored = [ScoredToken(token, own, dict(zip(ids, values, strict=True))) for token, own, ids, values in rows]
        return [ScoredToken(first, None, {}), *scored]


def spell(vocabulary: LLTokenizer, token: int) -> str:
    """A token's text. One that holds part of a character is written as OpenAI writes it: `bytes:\\xe2\\x80`."""
    content = vocabulary.decode_bytes([token])
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


class TextOffsets:
    """Where each token begins in one choice's text. One that is not in it, like a start token, has no width.

    The text comes in pieces, and may lag behind the tokens: a stream holds back what could begin a stop string.
    """

    def __init__(self) -> None:
        self._text = bytearray()
        self._bytes = self._characters = 0  # those of the tokens so far

    def add(self, text: str, tokens: Iterable[bytes]) -> list[int]:
        self._text += text.encode()
        offsets = []
        for token in tokens:
            offsets.append(self._characters)
            spellings = token, token.lstrip(b" "), "\ufffd".encode(), b""  # SentencePiece drops a text's first space
            content = next(filter(self._may_come_next, spellings))
            self._bytes += len(content)
            self._characters += sum(byte & 0xC0 != 0x80 for byte in content)  # all but UTF-8's continuation bytes
        return offsets

    def _may_come_next(self, content: bytes) -> bool:
        return content.startswith(self._text[self._bytes : self._bytes + len(content)])
