"""From a request's body to a job: prompts are tokenised and checked, and OpenAI's fields become engine options."""

import secrets
from collections.abc import Mapping

from pydantic_core import to_json

from blockloom.engine import Engine
from blockloom.engine.options import template_options
from blockloom.engine.prompts import Text, encode, is_one_text
from blockloom.engine.sequence import Generation
from blockloom.graphs.tokenizers import Message
from blockloom.specs import GenerationSettings

from .bodies import Body, ChatBody, ChatMessage, CompletionBody
from .errors import ApiError
from .job import Choice, Job
from .logprobs import PromptScores
from .settings import MAX_LOGPROBS, MAX_PROMPT_BYTES_PER_TOKEN

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat's is all that fits
_LEAST_TOP_P = 1e-9  # OpenAI allows 0, which keeps only the likeliest token


def chat_job(engine: Engine, body: ChatBody) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs: true", "top_logprobs")
    opens_turn = not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
    options = _options(body, engine.model.generation) | {
        "add_generation_prompt": opens_turn,
        "continue_final_message": body.continue_final_message or None,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    messages, top = list(map(_as_message, body.messages)), body.top_logprobs if body.logprobs else None
    default_tokens = engine.max_length if top is None else MAX_LOGPROBS // (body.n * (1 + top))
    generations = _generations(engine, body, messages, options, top, default_tokens)
    _require_few_logprobs(body.n * generations[0].max_new_tokens, top)
    choices = [Choice(index, generation, engine.tokenizer, "", None) for index, generation in enumerate(generations)]
    return Job(choices, body.n, body.stream)


def completion_job(engine: Engine, body: CompletionBody) -> Job:
    tokenizer, choices, scored_tokens = engine.tokenizer, list[Choice](), 0
    for prompt in body.prompt:
        options = _options(body, engine.model.generation)
        generations = _generations(engine, body, prompt, options, body.logprobs, _COMPLETION_TOKENS)
        scored_tokens += body.n * (generations[0].max_new_tokens + (len(generations[0].prompt.ids) if body.echo else 0))
        _require_few_logprobs(scored_tokens, body.logprobs)
        echo, scores = "", None
        if body.echo:
            echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        if body.echo and body.logprobs is not None:
            scores = PromptScores(generations[0].prompt, min(body.logprobs, engine.model.spec.vocab_size))
        for generation in generations:
            choices.append(Choice(len(choices), generation, tokenizer, echo, scores))
    return Job(choices, body.n, body.stream)


def _generations(
    engine: Engine,
    body: Body,
    prompt: Text | list[int],
    options: dict[str, object],
    top_logprobs: int | None,
    default_tokens: int,
) -> list[Generation]:
    """The `n` replies to one prompt."""
    length = _token_count(engine, body, prompt, template_options(options))
    room, limit = engine.max_length - length, body.token_limit
    if limit is None:
        limit = max(1, min(default_tokens, room))
    if limit > room:
        raise _too_long(engine, body, f"the prompt has {length} and the reply needs {limit}")
    generations = engine.new_request([prompt] * body.n, limit, options, top_logprobs).generations
    for generation in generations:
        if generation.stop_strings is not None:
            generation.stop_strings.may_begin_in_prompt = False
        if not body.cache_prompt:
            generation.reusable = 0
    return generations


def _require_few_logprobs(tokens: int, alternatives: int | None) -> None:
    if alternatives is not None and (count := tokens * (1 + alternatives)) > MAX_LOGPROBS:
        raise ApiError(400, f"a request may ask for {MAX_LOGPROBS:,} log-probabilities, not {count:,}", "logprobs")


def _token_count(engine: Engine, body: Body, prompt: Text | list[int], template: Mapping[str, object]) -> int:
    if not is_one_text(prompt):
        return len(prompt)
    size, most = len(to_json([prompt, template])), MAX_PROMPT_BYTES_PER_TOKEN * engine.max_length
    if size > most:
        raise _too_long(engine, body, f"the prompt has {size:,} bytes, and may have {most:,}")
    return len(encode(engine.tokenizer, prompt, None, template).ids)


def _too_long(engine: Engine, body: Body, reason: str) -> ApiError:
    message = f"the model's maximum context length is {engine.max_length} tokens, but {reason}"
    return ApiError(400, message, "messages" if isinstance(body, ChatBody) else "prompt", "context_length_exceeded")


def _options(body: Body, defaults: GenerationSettings) -> dict[str, object]:
    """A setting that the body leaves out is the checkpoint's, or else OpenAI's: sampling among all tokens."""
    schema, top_k = body.response_format.enforced_schema, body.top_k
    if top_k is None and not defaults.samples and "top_k" not in defaults.other:
        top_k = 0
    if schema is not None and body.min_tokens:
        raise ApiError(400, "min_tokens cannot be combined with response_format", "min_tokens")
    return {
        "do_sample": True,
        "temperature": body.temperature,
        "top_k": None if top_k is None else max(top_k, 0),
        "top_p": None if body.top_p is None else max(body.top_p, _LEAST_TOP_P),
        "min_p": body.min_p,
        "seed": secrets.randbits(64) if body.seed is None else body.seed % 2**64,
        "repetition_penalty": body.repetition_penalty,
        "presence_penalty": body.presence_penalty,
        "frequency_penalty": body.frequency_penalty,
        "logit_bias": body.logit_bias,
        "json_schema": schema,
        "stop_strings": [*defaults.stop_strings, *filter(None, body.stop)] or None,
        "ignore_eos": body.ignore_eos,
        "min_new_tokens": None if body.ignore_eos else body.min_tokens,
    }


def _as_message(message: ChatMessage) -> Message:
    """`developer` is OpenAI's newer name for `system`, which chat templates don't know."""
    turn = message.model_dump()
    if turn["role"] == "developer":
        turn["role"] = "system"
    if turn["content"] is None and turn["role"] == "assistant":
        turn["content"] = ""  # or a template might print "None"
    return turn
