"""Doing before the first request all that is slow the first time: compiling, loading kernels, reading the tokenizer."""

from contextlib import suppress

import numpy as np

from blockloom.common.errors import InputError
from blockloom.engine import Engine
from blockloom.engine.vocabulary import vocabulary_of

from .bodies import ChatBody, CompletionBody
from .errors import ApiError
from .preparing import chat_job, completion_job
from .settings import MAX_CHOICES

_PROMPT_LENGTHS = (1, 3, 12, 80)  # one token has graphs of its own, and short and long chunks take different routes
_EVERY_BATCH_UP_TO = 16  # on a CPU, each number of rows has a captured step; beyond this, only some are made early
_NEW_TOKENS = 3  # so two decode steps: the first compiles, and the second is captured


def warm_up(engine: Engine) -> None:
    """Run requests of each shape that has code of its own. They also show that the checkpoint's settings are usable."""
    engine.expect_long_job()
    vocab_size, random = engine.model.spec.vocab_size, np.random.default_rng(0)
    vocabulary_of(engine.tokenizer, vocab_size)
    with suppress(InputError, ApiError):  # these prompts need not fit, and a tokenizer need not have a chat template
        completion_job(
            engine, CompletionBody.model_validate({"prompt": "a", "response_format": {"type": "json_object"}})
        )
        chat_job(engine, ChatBody.model_validate({"messages": [{"role": "user", "content": "a"}]}))

    def run(rows: int, length: int, **fields: object) -> None:
        length = max(1, min(length, engine.max_length - _NEW_TOKENS))
        fields["prompt"] = random.integers(vocab_size, size=(rows, length)).tolist()
        fields["max_tokens"] = min(_NEW_TOKENS, engine.max_length - length)
        job = completion_job(engine, CompletionBody.model_validate(fields | {"ignore_eos": True, "seed": 0}))
        arrivals = job.sequences
        while not job.is_done:
            engine.step(arrivals)
            arrivals = []
        if job.error is not None:
            raise job.error
        for scores in job.scores:
            scores.take(engine.read_logits(scores))

    slots = min(engine.max_batch_size, MAX_CHOICES)
    for length in _PROMPT_LENGTHS:
        run(1, length, temperature=0, echo=True, logprobs=1)
        run(1, length, temperature=1, presence_penalty=1)
        run(min(2, slots), length, temperature=0)
    batches = [*range(2, _EVERY_BATCH_UP_TO), *(2**power for power in range(slots.bit_length() + 1))]
    for rows in sorted({min(rows, slots) for rows in batches}):
        for temperature in (0, 1):
            run(rows, 2, temperature=temperature)
    engine.clear_prefixes()
