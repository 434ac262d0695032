"""Writing a job's pieces as OpenAI's JSON: one whole response, or server-sent events."""

import secrets
import time
from dataclasses import replace
from typing import ClassVar

from llguidance import LLTokenizer
from pydantic_core import to_json

from .bodies import Body
from .job import Job, Piece
from .logprobs import TextOffsets, spell

Fields = dict[str, object]

DONE = b"data: [DONE]\n\n"


def event(data: object) -> bytes:
    # As ASCII, since some clients split lines at U+2028 and the like.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"


class Writer:
    """For one response. The two routes differ in how they write a piece's text and log-probabilities."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, body: Body, model_name: str, vocabulary: LLTokenizer) -> None:
        self._job, self._body, self._vocabulary = job, body, vocabulary
        self._head: Fields = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self) -> bytes:
        return to_json(self._head | {"choices": list(map(self._choice, self._job.read())), "usage": self._usage()})

    def events(self) -> bytes:
        """An event for each piece that is ready. After the last piece come the usage, if asked for, and the end."""
        wants_usage = self._body.stream_options.include_usage
        head = self._head | {"usage": None} if wants_usage else self._head
        events = [event(head | {"choices": [self._choice(piece)]}) for piece in self._new_pieces()]
        if self._job.is_read:
            if wants_usage:
                events.append(event(self._head | {"choices": [], "usage": self._usage()}))
            events.append(DONE)
        return b"".join(events)

    def _new_pieces(self) -> list[Piece]:
        return self._job.read()

    def _choice(self, piece: Piece) -> Fields:
        choice: Fields = {"index": piece.index, **self._text(piece)}
        choice["logprobs"] = self._logprobs(piece) if piece.scored else None
        choice["finish_reason"] = piece.finish_reason
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _usage(self) -> Fields:
        prompt, cached, new = self._job.token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _text(self, piece: Piece) -> Fields:
        raise NotImplementedError

    def _logprobs(self, piece: Piece) -> Fields:
        raise NotImplementedError


class ChatWriter(Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _has_begun = False

    def _new_pieces(self) -> list[Piece]:
        """The role comes with the first text, since clients time the first token by the first chunk.

        With several choices, that write begins with a chunk for each role. OpenAI's client needs them in order of
        index, and would count twice any log-probabilities in them.
        """
        pieces, count = self._job.read(), len(self._job.choices)
        if count == 1 or not pieces:
            return pieces
        roles = [] if self._has_begun else [Piece(index, is_first=True) for index in range(count)]
        self._has_begun = True
        return roles + [replace(piece, is_first=False) for piece in pieces]

    def _text(self, piece: Piece) -> Fields:
        if piece.is_first:
            return {"delta" if self._body.stream else "message": {"role": "assistant", "content": piece.text}}
        return {"delta": {"content": piece.text} if piece.text else {}}

    def _logprobs(self, piece: Piece) -> Fields:
        content = [
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*top) for top in token.top.items()]}
            for token in piece.scored
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Fields:
        content = list(self._vocabulary.decode_bytes([token]))
        return {"token": spell(self._vocabulary, token), "logprob": logprob, "bytes": content}


class CompletionWriter(Writer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, body: Body, model_name: str, vocabulary: LLTokenizer) -> None:
        super().__init__(job, body, model_name, vocabulary)
        self._offsets = [TextOffsets() for _ in job.choices]

    def _text(self, piece: Piece) -> Fields:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Fields:
        tops: list[dict[str, float] | None] = []
        for token in piece.scored:
            if token.logprob is None:
                tops.append(None)
                continue
            top: dict[str, float] = {}
            for other, logprob in [*token.top.items(), (token.id, token.logprob)]:  # OpenAI adds the token itself
                top.setdefault(spell(self._vocabulary, other), logprob)  # of two with one spelling, the likelier
            tops.append(top)
        contents = [self._vocabulary.decode_bytes([token.id]) for token in piece.scored]
        return {
            "tokens": [spell(self._vocabulary, token.id) for token in piece.scored],
            "token_logprobs": [token.logprob for token in piece.scored],
            "top_logprobs": tops,
            "text_offset": self._offsets[piece.index].add(piece.text, contents),
        }
