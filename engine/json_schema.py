"""Holding a reply to a JSON schema. llguidance says which tokens may come next."""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from pydantic import BaseModel

from blockloom.common.errors import InputError
from blockloom.graphs.tokenizers import Tokenizer

from .prompts import Ids, common_length
from .vocabulary import vocabulary_of

_STACK_MIB, _SCHEMA_BYTES_PER_STACK_MIB = 16, 1024
_changing_stack_size = threading.Lock()


class SchemaConstraint:
    """The constraint on one reply. Its answers depend only on the tokens that it is given, so a step may be redone."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._start, self._vocab_size, self._end_tokens = matcher, vocab_size, end_tokens
        # A matcher and the tokens that it has read. None while it is changing, so Ctrl-C cannot part the two.
        self._state: tuple[LLMatcher, Ids] | None = None

    def allowed(self, reply: Ids) -> NDArray[np.bool_]:
        """For each token [V], whether it may follow `reply`."""
        matcher = self._after(reply)
        allowed = np.frombuffer(matcher.compute_logit_bias(), dtype=np.uint8)[: self._vocab_size] > 0
        _require_no_error(matcher)
        allowed[self._end_tokens] = matcher.is_accepting()
        return allowed

    def is_finished(self, reply: Sequence[int]) -> bool:
        """Whether `reply` is a whole value that nothing could extend."""
        return self._after(np.array(reply, dtype=np.int64)).is_stopped()

    def _after(self, reply: Ids) -> LLMatcher:
        state, self._state = self._state, None
        if state is None or common_length(state[1], reply) < len(state[1]):
            state = self._start.deep_copy(), reply[:0]
        matcher, known = state
        if len(reply) > len(known):
            matcher.consume_tokens(reply[len(known) :].tolist())
            _require_no_error(matcher)
        self._state = matcher, reply
        return matcher


def schema_constraints(
    schema: object, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int], count: int
) -> list[SchemaConstraint]:
    """One constraint for each of `count` replies."""
    matcher = _compile(_as_json(schema), vocabulary_of(tokenizer, vocab_size))
    ends = [token for token in end_tokens if token < vocab_size]
    return [SchemaConstraint(matcher, vocab_size, ends) for _ in range(count)]


def _as_json(schema: object) -> str:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise InputError(f"json_schema must be a dict or a pydantic model's class, not a {type(schema).__name__}")
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"json_schema is not JSON: {error}") from None


@lru_cache(maxsize=16)
def _compile(schema: str, vocabulary: LLTokenizer) -> LLMatcher:
    """llguidance follows references by recursion, and a long chain of them would overflow an ordinary thread's stack.

    That would end the process, so it compiles in a thread whose stack grows with the schema.
    """
    with ThreadPoolExecutor(1) as pool:
        with _changing_stack_size:
            usual = threading.stack_size((_STACK_MIB + len(schema) // _SCHEMA_BYTES_PER_STACK_MIB) * 2**20)
            try:
                compiled = pool.submit(_new_matcher, schema, vocabulary)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def _new_matcher(schema: str, vocabulary: LLTokenizer) -> LLMatcher:
    try:
        grammar = LLMatcher.grammar_from_json_schema(
            schema,
            # With free whitespace, a small model may write nothing else.
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            overrides={"lenient": False, "coerce_one_of": False},  # either would let a reply break the schema
        )
    except ValueError as error:
        raise InputError(f"json_schema cannot be enforced: {error}") from None
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # this finds a schema that no value satisfies
    _require_no_error(matcher)
    return matcher


def _require_no_error(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
        if reason.startswith("oneOf"):  # its own message suggests an option that is switched off above
            reason = "the alternatives of a oneOf may overlap; use anyOf"
        elif reason.startswith("NoExtension"):
            reason = "no value satisfies it, or the tokenizer cannot spell one"
        raise InputError(f"json_schema cannot be enforced: {reason:.300}")
