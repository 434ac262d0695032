"""One call to `generate`, `stream` or `complete`: its arguments checked, and made into a generation for each prompt."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import SupportsIndex, cast

import torch

from blockloom.common.arguments import require_count
from blockloom.common.errors import BackendError, InputError
from blockloom.graphs.model import Model
from blockloom.graphs.tokenizers import Tokenizer

from . import prompts as prompting
from .options import checked_logit_bias, checked_processors, resolve_settings, template_options
from .prefix_cache import shortest_prefix
from .processors import Processors
from .prompts import Ids, Prompt
from .sequence import Generation
from .stopping import StopStrings


@dataclass
class Request:
    generations: list[Generation]
    given_ids: Ids | None  # [B, T], if the prompts were ids
    pad: int


def make_request(
    model: Model,
    tokenizer: Tokenizer | None,
    given: object,
    max_new_tokens: int,
    options: Mapping[str, object],
    logprobs: int | None,
    finds_branches: bool,
) -> Request:
    """With `finds_branches`, each conversation gets save points where later ones are likely to diverge from it."""
    require_count("max_new_tokens", max_new_tokens, minimum=0)
    spec = model.spec
    settings = resolve_settings(model.generation, None if tokenizer is None else tokenizer.eos_token_id, options)
    mask, types, spout = options.get("attention_mask"), options.get("token_type_ids"), options.get("spout")
    chat, prefix_text, template = bool(options.get("chat")), options.get("prefix_text"), template_options(options)

    if tokenizer is not None and prompting.is_text(given):
        if mask is not None or types is not None:
            raise InputError("attention_mask and token_type_ids go with token ids, not with text")
        texts = prompting.as_texts(given, chat)
        prompts, given_ids = prompting.from_texts(spec, tokenizer, texts, prefix_text, spout, template), None
    else:
        if chat or prefix_text is not None or template:
            raise InputError("chat, prefix_text and a chat template's options go with text, not with token ids")
        rows = prompting.from_ids(spec, given, mask, types, spout, settings.filler)
        texts, prompts, given_ids = [], rows.prompts, rows.given

    stop_strings = None
    if settings.stop_strings:
        if tokenizer is None:
            raise InputError("stop_strings need a tokenizer, and the model has none of its own: give the engine one")
        stop_strings = StopStrings(settings.stop_strings, tokenizer)
    logit_bias = checked_logit_bias(options.get("logit_bias"), spec.vocab_size)
    processors = Processors(settings, spec.vocab_size, logit_bias, checked_processors(options.get("logits_processor")))
    end_tokens = frozenset(() if options.get("ignore_eos") else settings.eos_token_id)
    shared = end_tokens, stop_strings, processors if processors.changes_logits else None, logprobs

    seeds = _seeds(prompts, options.get("seed"), settings.samples)
    generations = [
        Generation(prompt, int(max_new_tokens), settings, seed, *shared)
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    if (schema := options.get("json_schema")) is not None and generations:
        _constrain(generations, schema, processors, tokenizer, spec.vocab_size)
    if any(block.reads_in_prompt for block in spec.blocks.values()):
        for generation in generations:  # its state after a reply is not that after the same tokens in a prompt
            generation.worth_saving = generation.prefill_end
    if finds_branches and tokenizer is not None:
        for index, (generation, text) in enumerate(zip(generations, texts, strict=False)):
            if not isinstance(text, str):
                if index == 0 or text is not texts[index - 1]:  # copies share the first one's points
                    points = prompting.branch_points(tokenizer, text, generation.prompt, template)
                generation.save_points |= {point for point in points if point >= shortest_prefix(generation.prompt)}
    return Request(generations, given_ids, settings.filler)


def _constrain(
    generations: list[Generation], schema: object, processors: Processors, tokenizer: Tokenizer | None, vocab_size: int
) -> None:
    if find_spec("llguidance") is None:
        raise BackendError("json_schema needs llguidance: install Blockloom's `json-schema` extra")
    if tokenizer is None:
        raise InputError("json_schema needs a tokenizer, and the model has none of its own: give the engine one")
    from .json_schema import schema_constraints

    constraints = schema_constraints(schema, tokenizer, vocab_size, generations[0].end_tokens, len(generations))
    for generation, constraint in zip(generations, constraints, strict=True):
        generation.processors = processors.constrained(constraint)


def _seeds(prompts: Sequence[Prompt], seed: object, samples: bool) -> Iterator[bytes]:
    """Each prompt's own seed. It does not depend on the other prompts, except that copies of one prompt all differ."""
    if seed is not None:
        require_count("seed", seed, minimum=0)
    if not samples:
        yield from [b""] * len(prompts)
        return
    number = int(torch.randint(2**62, (), device="cpu")) if seed is None else int(cast(SupportsIndex, seed))
    copies: Counter[bytes] = Counter()
    for prompt in prompts:
        content = hashlib.sha256(prompt.ids.tobytes()).digest()
        yield hashlib.sha256(content + f"{number % 2**64} {copies[content]}".encode()).digest()
        copies[content] += 1
