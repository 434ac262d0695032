"""Quantising a model, with or without text that shows which rounding errors matter.

With text, each int4 matrix is fitted in the order that the model runs. Its inputs come from the layers before it,
already quantised, and its targets from the original model, so that it also makes up for some of their errors.
Matrices that several layers share are fitted first, to their inputs in all of those layers.
"""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from .blocks import Context, Linear, State
from .blocks.contract import Record
from .blocks.gptq import Moments, fit_int4
from .blocks.weight_formats import INT4, WeightFormat
from .common.arguments import Length, as_length, require_count
from .common.errors import InputError
from .common.progress import Progress, silent
from .compile.quantize import Quantize, inference_copy, round_to_nearest, targets
from .data import Corpus, Data, read_corpus
from .graphs.layers import Layer
from .graphs.model import PLAIN_CALLS, Calls, Model
from .graphs.modules import linear_layers
from .graphs.tokenizers import Tokenizer, load_tokenizer

CALIBRATION_TOKENS = 16_384
_ROW_LENGTH = 512
_MOST_REPEATED = 0.9  # the share of the text that one token may be
_READ_FACTOR = 64  # the rows are drawn from at most this many times their tokens, at the start of the data
_SHARED_PASSES = 8  # each runs both models, and fits some of the shared matrices

_Inputs = tuple[Tensor, Tensor | None]  # of a linear layer: x, and the chosen experts
_Expert = int | None  # None where the linear layer is one matrix


def quantize(
    model: Model,
    quantize: Quantize = "int4",
    calibration: Data | Corpus | None = None,
    *,
    calibration_tokens: Length = CALIBRATION_TOKENS,
    text_field: str | None = None,
    tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Model:
    """A quantised copy of the model. It shares the tensors that are not quantised.

    `calibration` is whatever training reads. It is read with `tokenizer`, or the model's, or else as UTF-8 bytes.
    """
    if not isinstance(model, Model):
        raise InputError(f"quantize takes a model, not a {type(model).__name__}: use `load` first")
    if calibration is None:
        return inference_copy(model, quantize)
    calibration_tokens = as_length("calibration_tokens", calibration_tokens, minimum=2)
    require_count("seed", seed, minimum=0)
    if model.is_divided:
        raise InputError("calibration needs the whole model on one device")
    original, result = inference_copy(model, None), inference_copy(model, None)
    chosen = targets(result, quantize)
    if INT4 not in chosen.values():
        raise InputError(
            "calibration improves only int4 weights, and none would be made: "
            "quantise to int4, from weights that are not quantised"
        )
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer)
    elif tokenizer is None and model.has_tokenizer:
        tokenizer = model.own_tokenizer()
    most = _READ_FACTOR * calibration_tokens
    corpus = read_corpus(calibration, tokenizer, text_field=text_field, max_tokens=most, progress=progress)
    _calibrate(original, result, chosen, _rows(corpus, model, calibration_tokens, seed), progress)
    return result


def _rows(corpus: Corpus, model: Model, tokens: int, seed: int) -> Tensor:
    """Windows [rows, length] of the text, spread over it at random. None overlap."""
    if corpus.max_token_id >= model.spec.vocab_size:
        raise InputError(
            f"{corpus.name}: holds token {corpus.max_token_id}, but the model has only {model.spec.vocab_size} tokens"
        )
    length = min(_ROW_LENGTH, tokens, corpus.num_tokens, model.spec.learned_positions or _ROW_LENGTH)
    whole = [ids for ids, _ in corpus.as_text().windows(max(2, length)) if len(ids) == length]
    if not whole:
        raise InputError(f"{corpus.name}: too short to calibrate with")
    picked = np.random.default_rng(seed).permutation(len(whole))[: tokens // length]
    rows = torch.stack([whole[index] for index in picked])
    if rows.flatten().bincount().max() > _MOST_REPEATED * rows.numel():
        raise InputError(f"{corpus.name}: is nearly all one token, which is worse than no calibration")
    return rows.to(model.device)


@torch.no_grad()
def _calibrate(
    original: Model, model: Model, chosen: dict[Linear, WeightFormat], tokens: Tensor, progress: Progress
) -> None:
    """Quantise the chosen layers of `model`, a copy of `original`, in place."""
    for linear, format in chosen.items():
        if format is not INT4 or linear is model.embedding:  # a lookup has no inputs to learn from
            round_to_nearest(linear, format)
    waiting = {linear for linear in chosen if linear.format is None}
    _fit_shared(original, model, waiting, tokens, progress)

    def fit(linear: Linear, inputs: _Inputs, original_inputs: _Inputs) -> None:
        waiting.remove(linear)
        _fit(linear, _moments(linear, inputs, original_inputs))

    x, original_x = _PairedCalls(original, model, waiting, fit, progress).run(tokens)
    if model.head.out is not None and model.head.out in waiting:
        fit(model.head.out, (model.head(x), None), (original.head(original_x), None))
    for linear in waiting:  # no hook saw their inputs
        round_to_nearest(linear, INT4)


def _fit_shared(original: Model, model: Model, waiting: set[Linear], tokens: Tensor, progress: Progress) -> None:
    """Fit those of `waiting` that layers share, and remove them. Each pass sees the errors of the passes before it."""
    again = [block for block, use in zip(model.branches, model.spec.branches, strict=True) if not use.owns_weights]
    shared = list(dict.fromkeys(each for block in again for each in linear_layers(block).values() if each in waiting))
    sums: dict[Linear, dict[_Expert, Moments]] = defaultdict(dict)

    def add(linear: Linear, inputs: _Inputs, original_inputs: _Inputs) -> None:
        weight = 1 / calls.original_x.float().square().mean()  # an error matters more where the stream is small
        for expert, moments in _moments(linear, inputs, original_inputs):
            own, earlier = moments.weighted(weight), sums[linear].get(expert)
            sums[linear][expert] = own if earlier is None else earlier.joined(own)

    passes = min(_SHARED_PASSES, len(shared))
    for number in range(passes):
        progress(f"calibrating: shared weights, pass {number + 1} of {passes}")
        group = shared[number * len(shared) // passes : (number + 1) * len(shared) // passes]
        calls = _PairedCalls(original, model, set(group), add, silent)
        calls.run(tokens)
        for linear in list(sums):
            waiting.remove(linear)
            _fit(linear, sums.pop(linear).items())


class _PairedCalls(Calls):
    """Runs each layer of the original, and then the copy's.

    Before a `watched` linear layer of the copy runs, `on_call` gets it, its inputs, and those in the original.
    """

    def __init__(
        self,
        original: Model,
        model: Model,
        watched: Collection[Linear],
        on_call: Callable[[Linear, _Inputs, _Inputs], None],
        progress: Progress,
    ) -> None:
        self.original, self.model, self.progress = original, model, progress
        self.watched, self.on_call = watched, on_call
        self.counterparts = dict(zip(model.modules(), original.modules(), strict=True))
        self.record, self.layers_done = Record(), 0

    def run(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What the last layer of the copy gives, and that of the original."""
        counts = torch.full((len(tokens),), tokens.shape[1], device=tokens.device)
        x, _ = self.model.step(tokens, counts, self.model.new_cache(*tokens.shape), advances=False, calls=self)
        return x, self.original_x

    def embed(
        self,
        model: Model,
        tokens: Tensor,
        counts: Tensor,
        lengths: Tensor,
        max_length: int | Tensor,
        prefix: Tensor | None,
        generated: bool | Tensor,
        positions: Tensor | None,
    ) -> tuple[Tensor, Context]:
        x, context = PLAIN_CALLS.embed(model, tokens, counts, lengths, max_length, prefix, generated, positions)
        self.original_x = self.original.embed(tokens, context)
        return x, context

    def layer(self, model: Model, layer: Layer, x: Tensor, states: Sequence[State], context: Context) -> Tensor:
        self.layers_done += 1
        self.progress(f"calibrating: layer {self.layers_done} of {len(model.layers)}")
        own = {linear for linear in linear_layers(layer).values() if linear in self.watched}
        original_inputs: dict[nn.Module, deque[_Inputs]] = {self.counterparts[linear]: deque() for linear in own}

        def before_call(linear: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            if linear in original_inputs:
                original_inputs[linear].append(_inputs(arguments))
            elif linear in self.watched:
                earlier = original_inputs[self.counterparts[linear]].popleft()
                self.on_call(cast(Linear, linear), _inputs(arguments), earlier)

        with ExitStack() as hooks:
            for linear in own:  # a copy shares its hooks with the original, so this one sees both
                hooks.enter_context(linear.register_forward_pre_hook(before_call))
            copies = [{name: tensor.clone() for name, tensor in state.items()} for state in states]
            self.original_x = self.counterparts[layer](self.original_x, copies, replace(context, record=self.record))
            return layer(x, states, context)


def _inputs(arguments: tuple[Tensor, ...]) -> _Inputs:
    return arguments[0], arguments[1] if len(arguments) > 1 else None


def _moments(linear: Linear, inputs: _Inputs, original_inputs: _Inputs) -> Iterator[tuple[_Expert, Moments]]:
    (x, choices), (original_x, original_choices) = inputs, original_inputs
    if not (x.isfinite().all() and original_x.isfinite().all()):
        raise InputError("the model's activations on the calibration text are not finite; check its weights and dtype")
    if choices is None or original_choices is None:
        yield None, Moments.of(x.flatten(0, -2), original_x.flatten(0, -2))
        return
    x, original_x = (each.expand(*choices.shape, -1) for each in (x, original_x))
    for expert in range(len(linear.weight)):
        own = choices == expert
        same_route = choices.eq(original_choices)[own].unsqueeze(-1)  # otherwise the original's input says nothing
        yield expert, Moments.of(x[own], torch.where(same_route, original_x[own], x[own]))


def _fit(linear: Linear, by_expert: Iterable[tuple[_Expert, Moments]]) -> None:
    values = linear.values()
    linear.use_format(INT4)
    assert linear.scale is not None
    for expert, moments in by_expert:
        matrix = slice(None) if expert is None else expert
        linear.weight[matrix], linear.scale[matrix] = fit_int4(values[matrix], moments)
