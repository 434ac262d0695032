"""`evaluate`: load the models, check that they can be compared, and measure them on the same tokens."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from blockloom.common.arguments import Length, as_length, require_count
from blockloom.common.errors import InputError
from blockloom.common.progress import Progress, silent
from blockloom.compile.quantize import Quantize
from blockloom.data import Corpus, Data, read_corpus
from blockloom.engine.engine import Engine
from blockloom.graphs.devices import Device, Dtype
from blockloom.graphs.model import Model
from blockloom.graphs.tokenizers import Tokenizer, load_tokenizer
from blockloom.models import obtain
from blockloom.specs import estimate
from blockloom.specs.loading import SpecSource, is_checkpoint

from .estimates import mean_per_token
from .predictions import WindowSums, score_window
from .recall import Answer, ask, make_passages, recall_by_distance
from .report import Evaluation
from .results import ModelResult

ModelSource: TypeAlias = Model | SpecSource

_DEFAULT_LENGTH = 2048


@dataclass
class _Candidate:
    name: str
    model: Model
    quantize: Quantize = None  # what is left for the engine to do


def evaluate(
    source: ModelSource | Sequence[ModelSource],
    data: Data | Corpus,
    *,
    against: ModelSource | None = None,
    length: Length | None = None,
    max_tokens: Length | None = 50_000,
    recall_passages: int = 16,
    text_field: str | None = None,
    tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
    seed: int = 0,
    revision: str | None = None,
    dtype: Dtype | None = None,
    device: Device | None = None,
    quantize: Quantize = None,
    backend: str = "auto",
    progress: Progress = silent,
) -> Evaluation:
    """Measure a model, or a list of them, on the first `max_tokens` tokens of `data`.

    `against` is a teacher to compare each with. `length` is that of a window and of a recall passage: by default 2,048,
    or fewer if a model has fewer learned positions. `dtype` and `device` apply to the models that are loaded here;
    `revision` and `quantize` to every model but the teacher. `recall_passages=0` skips the recall test.
    """
    length = None if length is None else as_length("length", length, minimum=2)
    max_tokens = None if max_tokens is None else as_length("max_tokens", max_tokens, minimum=2)
    require_count("recall_passages", recall_passages, minimum=0)
    require_count("seed", seed, minimum=0)
    sources = list(source) if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not sources:
        raise InputError("the list of models to evaluate is empty")

    candidates = [_load(item, revision, dtype, device, quantize, progress) for item in sources]
    if against is not None:
        candidates.insert(0, _load(against, None, dtype, device, None, progress))
    _number_equal_names(candidates)
    length = _window_length(candidates, length)
    shared_tokenizer = _shared_tokenizer(candidates, tokenizer)
    corpus = read_corpus(data, shared_tokenizer, text_field=text_field, max_tokens=max_tokens, progress=progress)
    passages = make_passages(corpus, shared_tokenizer, length, recall_passages, seed) if recall_passages else []
    _require_vocabulary(candidates, max([corpus.max_token_id, *(max(passage.ids) for passage in passages)]))
    engines = [Engine(c.model, 1, length, backend, c.quantize, progress=progress) for c in candidates]

    windows: list[list[WindowSums]] = []
    done, total = 0, min(corpus.num_tokens, max_tokens or corpus.num_tokens)
    for ids, labels in corpus.windows(length, max_tokens):
        progress(f"predicting: {done:,} of {total:,} tokens")
        windows.append(score_window(engines, ids, labels, has_teacher=against is not None))
        done += len(ids)
    if not windows:
        raise InputError(
            f"{corpus.name}: nothing to predict; a text needs two tokens, and a reply must begin within {length} tokens"
        )

    answers: list[list[Answer]] = [[] for _ in engines]
    for number, passage in enumerate(passages, start=1):
        progress(f"recall: passage {number} of {len(passages)}")
        for engine, given in zip(engines, answers, strict=True):
            given += ask(engine, passage)

    by_model = list(zip(*windows, strict=True))
    results = [_result(*parts, length) for parts in zip(candidates, by_model, answers, strict=True)]
    teacher = None
    if against is not None:
        teacher = results[0]
        results = [_compared(result, sums, by_model[0]) for result, sums in zip(results[1:], by_model[1:], strict=True)]
    tokens = sum(window.tokens for window in by_model[0])
    return Evaluation(results, teacher, corpus.name, int(length), tokens, len(windows), len(passages), int(seed))


def _load(
    source: ModelSource,
    revision: str | None,
    dtype: Dtype | None,
    device: Device | None,
    quantize: Quantize,
    progress: Progress,
) -> _Candidate:
    if isinstance(source, Model):
        if revision is not None:
            raise InputError("revision goes with a hub id, not with a model that is already loaded")
        candidate = _Candidate(source.spec.name, source, quantize)
    elif isinstance(source, str | os.PathLike) and is_checkpoint(source):
        progress(f"loading {source}")
        name = str(source) if revision is None else f"{source}@{revision}"
        candidate = _Candidate(name, obtain(source, None, dtype, device, quantize, revision=revision))
    else:
        model = obtain(source, None, dtype, device, quantize, revision=revision)
        candidate = _Candidate(f"{model.spec.name} (random weights)", model)
    if candidate.model.spec.head.num_labels is not None:
        raise InputError(f"{candidate.name} is a classifier, and predicts no tokens")
    if quantize is not None:
        candidate.name += f" ({quantize if isinstance(quantize, str) else 'quantised'})"
    return candidate


def _number_equal_names(candidates: list[_Candidate]) -> None:
    names = [candidate.name for candidate in candidates]
    for index, candidate in enumerate(candidates):
        if earlier := names[:index].count(candidate.name):
            candidate.name += f" #{earlier + 1}"


def _window_length(candidates: list[_Candidate], length: int | None) -> int:
    limits = {c.name: limit for c in candidates if (limit := c.model.spec.learned_positions)}
    if length is None:
        return min([_DEFAULT_LENGTH, *limits.values()])
    for name, limit in limits.items():
        if length > limit:
            raise InputError(f"{name} has {limit} learned positions, too few for a length of {length}")
    return length


def _shared_tokenizer(
    candidates: list[_Candidate], given: Tokenizer | str | os.PathLike[str] | None
) -> Tokenizer | None:
    """The tokenizer for all the models: the one given, or else the first that a model has.

    Figures for each token compare only if an id means the same to every model. Models with equal tokenizers may differ
    in `vocab_size`, which is often padded; a model without a tokenizer is known only by its `vocab_size`.
    """
    own = [(c, c.model.own_tokenizer()) for c in candidates if c.model.has_tokenizer]
    reference = own[0][0] if own else candidates[0]
    for candidate, tokenizer in own[1:]:
        if tokenizer.get_vocab() != own[0][1].get_vocab():
            raise InputError(
                f"{reference.name} and {candidate.name} have different vocabularies, so their figures for each token"
                " can't be compared; evaluate each on its own"
            )
    for candidate in candidates:
        sizes = reference.model.spec.vocab_size, candidate.model.spec.vocab_size
        if not candidate.model.has_tokenizer and sizes[0] != sizes[1]:
            raise InputError(
                f"{reference.name} and {candidate.name} have different vocabularies, of {sizes[0]:,} and {sizes[1]:,}"
                " tokens; evaluate each on its own"
            )
    if given is not None:
        return load_tokenizer(given) if isinstance(given, str | os.PathLike) else given
    return own[0][1] if own else None


def _require_vocabulary(candidates: list[_Candidate], max_token_id: int) -> None:
    for candidate in candidates:
        if max_token_id >= (size := candidate.model.spec.vocab_size):
            raise InputError(
                f"{candidate.name} has a vocab_size of {size:,}, but the text has the token id {max_token_id:,};"
                " name the tokenizer that the model was trained with"
            )


def _result(candidate: _Candidate, windows: Sequence[WindowSums], answers: list[Answer], length: int) -> ModelResult:
    cost = estimate(candidate.model.spec, length, 1, candidate.model.dtype)
    loss = mean_per_token([window.loss for window in windows], [window.tokens for window in windows])
    perplexity = loss.clip(0, np.inf).exp()
    return ModelResult(candidate.name, cost.kv_cache_bytes + cost.state_bytes, perplexity, recall_by_distance(answers))


def _compared(result: ModelResult, windows: Sequence[WindowSums], teacher: Sequence[WindowSums]) -> ModelResult:
    tokens = [window.tokens for window in windows]
    extra_loss = [own.loss - taught.loss for own, taught in zip(windows, teacher, strict=True)]
    return replace(
        result,
        perplexity_ratio=mean_per_token(extra_loss, tokens).exp(),
        kl=mean_per_token([window.kl for window in windows], tokens).clip(0, np.inf),
        agreement=mean_per_token([window.agreements for window in windows], tokens).clip(0, 1),
    )
