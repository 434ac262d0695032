"""Reading a generation's tokens as text, and what `complete` returns."""

from dataclasses import dataclass
from typing import Literal

from blockloom.graphs.tokenizers import TextStream, Tokenizer

from .sequence import Generation
from .stopping import StopFilter


@dataclass(frozen=True)
class Completion:
    """The reply to one prompt."""

    text: str | None
    """Without the end token or the stop string. None if the engine has no tokenizer."""
    token_ids: list[int]
    """The new tokens, up to and including the one that ended the reply."""
    logprobs: list[float] | None
    """The model's log-probability of each of those, before any penalty or temperature."""
    top_logprobs: list[dict[int, float]] | None
    """For each of them, the likeliest ids with their log-probabilities, likeliest first."""
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt's tokens whose state was reused."""
    drafted_tokens: int = 0
    """The tokens that speculation proposed."""
    accepted_tokens: int = 0
    """Those of them that the reply kept."""

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)


class ReplyText:
    """Turns one generation's tokens into pieces of text."""

    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        self._end_tokens = generation.end_tokens
        has_schema = generation.processors is not None and generation.processors.constraint is not None
        self._stream = TextStream(tokenizer, generation.prompt.ids.tolist(), keep_spaces=has_schema)
        self._filter = StopFilter(generation.settings.stop_strings)

    def push(self, token: int | None) -> str:
        if token is None or token in self._end_tokens:
            return ""
        return self._filter.feed(self._stream.push(token))

    def flush(self) -> str:
        return self._filter.feed(self._stream.flush(), final=True)


def whole_text(generation: Generation, tokenizer: Tokenizer) -> str:
    text = ReplyText(generation, tokenizer)
    return "".join(map(text.push, generation.new_tokens)) + text.flush()


def completion(generation: Generation, tokenizer: Tokenizer | None) -> Completion:
    return Completion(
        text=None if tokenizer is None else whole_text(generation, tokenizer),
        token_ids=generation.new_tokens,
        logprobs=None if generation.wanted_logprobs is None else generation.logprobs,
        top_logprobs=generation.top_logprobs if generation.wanted_logprobs else None,
        finish_reason=generation.finish_reason,
        prompt_tokens=len(generation.prompt.ids),
        cached_tokens=generation.cached_tokens,
        drafted_tokens=generation.drafted_tokens,
        accepted_tokens=generation.accepted_tokens,
    )
