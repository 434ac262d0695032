"""The options of `generate`, `stream` and `complete`, and how they combine with the checkpoint's settings."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TypedDict, cast

from pydantic import BaseModel, ValidationError

from blockloom.common.errors import InputError
from blockloom.graphs.tokenizers import Tool
from blockloom.specs import GenerationSettings
from blockloom.specs.families.generation import (
    SAMPLING_DEFAULTS,
    UNIMPLEMENTED,
    UNIMPLEMENTED_SAMPLING,
    unimplemented_settings,
)
from blockloom.specs.model import describe

from .processors import LogitsProcessor
from .prompts import Rows, Vectors


class TemplateOptions(TypedDict, total=False):
    """What goes to a chat template. `chat_template_kwargs` holds any other variable that a template reads."""

    tools: Sequence[Tool] | None
    documents: Sequence[Mapping[str, str]] | None
    enable_thinking: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template: str | None
    chat_template_kwargs: Mapping[str, object] | None


class GenerateOptions(TemplateOptions, total=False):
    """None means the default, which for a setting of `GenerationSettings` is the checkpoint's."""

    # Sampling.
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None

    # Changing the logits.
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    logit_bias: Mapping[int, float] | None
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None
    json_schema: Mapping[str, object] | type[BaseModel] | None

    # Stopping.
    eos_token_id: int | Sequence[int] | None
    ignore_eos: bool
    min_new_tokens: int | None
    min_length: int | None
    stop_strings: str | Sequence[str] | None
    pad_token_id: int | None

    # The prompt.
    chat: bool
    attention_mask: Rows | None
    token_type_ids: Rows | None
    prefix_text: str | Sequence[str] | None
    spout: Vectors | None


_SETTINGS = GenerationSettings.model_fields.keys() - {"other"}
_UNIMPLEMENTED = {*UNIMPLEMENTED, *UNIMPLEMENTED_SAMPLING}
_WITHOUT_EFFECT = {"use_cache"}
_KNOWN = {*GenerateOptions.__annotations__, *_SETTINGS, *_UNIMPLEMENTED, *_WITHOUT_EFFECT}
_HINTS = {"max_length": "give max_new_tokens"} | dict.fromkeys(
    ("logprobs", "output_scores", "output_logits", "return_dict_in_generate"), "use `complete`"
)
_TURNS_ON_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}


def resolve_settings(
    defaults: GenerationSettings, tokenizer_end: int | None, options: Mapping[str, object]
) -> GenerationSettings:
    """A call's settings over the checkpoint's. The tokenizer's end token counts, unless the call names its own."""
    given = {name: value for name, value in options.items() if value is not None}
    if unknown := sorted(given.keys() - _KNOWN):
        hint = _HINTS.get(unknown[0], "a chat template's own options go in chat_template_kwargs")
        raise InputError(f"{unknown[0]}: unknown option of generate; {hint}")
    changes = {name: _as_python(given[name]) for name in given.keys() & _SETTINGS}
    if tokenizer_end is not None and tokenizer_end not in defaults.eos_token_id:
        changes.setdefault("eos_token_id", (*defaults.eos_token_id, tokenizer_end))

    do_sample = given.get("do_sample")
    if not defaults.samples and changes == {"temperature": 0}:
        changes = {}
    elif not defaults.samples and (do_sample or given.keys() & _TURNS_ON_SAMPLING):
        own = defaults.model_dump(include=set(SAMPLING_DEFAULTS), exclude_defaults=True)
        changes = {name: defaults.other.get(name, value) for name, value in SAMPLING_DEFAULTS.items()} | own | changes
    try:
        settings = GenerationSettings.model_validate(dict(defaults) | changes) if changes else defaults
    except ValidationError as error:
        raise InputError(str(describe(error, "generate"))) from None
    if do_sample is not None and not do_sample:
        settings = settings.model_copy(update={"temperature": 0.0})

    asked = {name: _as_python(options[name]) for name in options.keys() & _UNIMPLEMENTED}
    if asked:
        settings = settings.model_copy(update={"other": settings.other | asked})
    for name, off in unimplemented_settings(settings).items():
        cure = "" if name in asked else f", but the checkpoint asks for it; pass {name}={off!r} to do without"
        raise InputError(f"{name}={settings.other[name]!r:.40} would change the output and is not implemented{cure}")
    return settings


def template_options(options: Mapping[str, object]) -> dict[str, object]:
    given = {name: options[name] for name in TemplateOptions.__annotations__ if options.get(name) is not None}
    variables = given.pop("chat_template_kwargs", {})
    if not isinstance(variables, Mapping):
        raise InputError(f"chat_template_kwargs must be a dict, not a {type(variables).__name__}")
    return dict(variables) | given


def checked_logit_bias(logit_bias: object, vocab_size: int) -> dict[int, float]:
    """Ids may be strings of digits, as they are in JSON."""
    if logit_bias is None:
        return {}
    if not isinstance(logit_bias, Mapping):
        raise InputError(f"logit_bias must be a dict from token ids to numbers, not a {type(logit_bias).__name__}")
    for token, bias in logit_bias.items():
        if not str(token).isdecimal() or int(token) >= vocab_size:
            raise InputError(f"logit_bias names {token!r:.40}, which is not a token id in 0..{vocab_size - 1}")
        if not isinstance(bias, Real) or not float(bias) < math.inf:
            raise InputError(f"logit_bias gives token {token} {bias!r:.40}; give a finite number, or -inf to ban it")
    return {int(token): float(bias) for token, bias in logit_bias.items()}


def checked_processors(value: object) -> list[LogitsProcessor]:
    if value is None:
        return []
    processors = list(value) if isinstance(value, Sequence) else [value]
    if not all(map(callable, processors)):
        raise InputError("logits_processor must be a function of (input_ids, scores), or a list of them")
    return cast(list[LogitsProcessor], processors)


def _as_python(value: object) -> object:
    """Tensors, arrays and NumPy's numbers as lists and numbers."""
    if isinstance(value, list | tuple):
        return list(map(_as_python, value))
    return value.tolist() if hasattr(value, "tolist") else value
