"""One request while it runs. The engine's thread advances its sequences, and the HTTP thread reads them."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field

from blockloom.engine.replies import ReplyText
from blockloom.engine.sequence import Forward, Generation
from blockloom.graphs.tokenizers import Tokenizer

from .logprobs import PromptScores, ScoredToken

_READ_AHEAD = 256  # the tokens that a stream may gain on its client before it pauses and can lose its slot


@dataclass
class Piece:
    """A part of one choice, or all of it."""

    index: int
    is_first: bool = False
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # the new tokens; an echoed prompt's are left out
    scored: list[ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None


class Choice:
    """Reads one generation as pieces. With `echo`, the reply follows that text, and its tokens follow `scores`."""

    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer, echo: str, scores: PromptScores | None
    ) -> None:
        self.generation, self.scores = generation, scores
        self.tokens_read, self.is_finished = 0, False
        self._text = ReplyText(generation, tokenizer)
        self._piece = Piece(index, is_first=True, text=echo)  # what has been read but not given out

    def read(self, split: bool) -> Iterator[Piece]:
        """What is new: with `split`, a piece for each token that gives text. The last piece has the finish reason."""
        generation = self.generation
        if self.is_finished or (self.scores is not None and not self.scores.is_scored):
            return
        if self.scores is not None and self._piece.is_first and not self._piece.scored:
            self._piece.scored = self.scores.scored_tokens()
        is_complete = generation.is_complete  # asked before the tokens are read, since more may come meanwhile
        for token in generation.new_tokens[self.tokens_read :]:
            self._add(token)
            if split and self._piece.text:
                yield self._take_piece()
        if is_complete:
            self._piece.text += self._text.flush()
            self._piece.finish_reason, self.is_finished = generation.finish_reason, True
            yield self._take_piece()

    def _add(self, token: int) -> None:
        generation, piece, position = self.generation, self._piece, self.tokens_read
        piece.text += self._text.push(token)
        piece.token_ids.append(token)
        if generation.wanted_logprobs is not None:
            top = generation.top_logprobs[position] if generation.wanted_logprobs else {}
            piece.scored.append(ScoredToken(token, generation.logprobs[position], top))
        self.tokens_read += 1

    def _take_piece(self) -> Piece:
        piece, self._piece = self._piece, Piece(self._piece.index)
        return piece


class Job:
    """`choices` holds the `n` replies to the first prompt, then those to the second, and so on."""

    def __init__(self, choices: list[Choice], n: int, streams: bool) -> None:
        self.choices, self.streams, self._n = choices, streams, n
        self.scores = [choice.scores for choice in choices[::n] if choice.scores is not None]
        self.sequences: list[Forward | Generation] = []
        for index, choice in enumerate(choices):
            if choice.scores is not None and index % n == 0:
                self.sequences.append(choice.scores)
            self.sequences.append(choice.generation)
        self.news = asyncio.Event()  # set when there is something to send, or an error
        self._announced = 0
        if streams:
            self.read_ahead()

    # For the engine's thread.

    @property
    def is_done(self) -> bool:
        return all(sequence.is_done for sequence in self.sequences)

    @property
    def can_advance(self) -> bool:
        return any(not sequence.is_done and not sequence.is_paused for sequence in self.sequences)

    @property
    def has_had_news(self) -> bool:
        return self._announced > 0

    def has_news(self) -> bool:
        """Whether a stream has advanced since this was last asked."""
        if not self.streams:
            return False
        before = self._announced
        self._announced = sum(len(choice.generation.new_tokens) for choice in self.choices)
        self._announced += sum(scores.is_scored for scores in self.scores)
        return self._announced > before

    # For either thread.

    @property
    def error(self) -> Exception | None:
        return next((sequence.error for sequence in self.sequences if sequence.error is not None), None)

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.cancelled = True

    # For the HTTP thread.

    @property
    def is_read(self) -> bool:
        return all(choice.is_finished for choice in self.choices)

    def read(self) -> list[Piece]:
        return [piece for choice in self.choices for piece in choice.read(split=self.streams)]

    def read_ahead(self) -> None:
        """Let the generations go on, now that the client has taken all that was read."""
        for choice in self.choices:
            choice.generation.pause_at = choice.tokens_read + _READ_AHEAD

    def token_counts(self) -> tuple[int, int, int]:
        """The prompts' tokens, those of them that an earlier request had computed, and the new tokens."""
        generations = [choice.generation for choice in self.choices]
        by_prompt = [generations[start : start + self._n] for start in range(0, len(generations), self._n)]
        prompt = sum(len(copies[0].prompt.ids) for copies in by_prompt)
        cached = 0 if self.scores else sum(min(g.cached_tokens for g in copies) for copies in by_prompt)
        return prompt, cached, sum(len(generation.new_tokens) for generation in generations)
