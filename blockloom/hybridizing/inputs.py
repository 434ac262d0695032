"""The teacher, the context and the three parts of the text, each refused at once if `hybridize` cannot use it."""

import os
import re
from dataclasses import dataclass

from torch import nn

from blockloom.common.errors import InputError
from blockloom.common.hub import Source, check_revision
from blockloom.common.progress import Progress
from blockloom.compile.quantize import inference_copy
from blockloom.data import Corpus, Data, read_corpus
from blockloom.graphs.devices import Device, Dtype
from blockloom.graphs.model import Model
from blockloom.graphs.tokenizers import Tokenizer
from blockloom.models import load
from blockloom.specs.loading import is_checkpoint, load_spec

from .settings import Settings

_CONTEXT = 8192
_OVERLAP_TOKENS = 1024
_HELD_OUT_SHARE = 0.25  # at most, for each of the two parts that are held out
_VALIDATION_CONTEXTS = 16  # the most text that is held out to compare designs


@dataclass(frozen=True)
class Texts:
    tokenizer: Tokenizer | None  # None stands for bytes
    training: Corpus  # scores the candidates, and teaches
    validation: Corpus  # decides among whole designs
    test: Corpus  # chooses nothing


def open_teacher(
    source: Model | Source, revision: str | None, dtype: Dtype | None, device: Device | None, will_distil: bool
) -> Model:
    """The source, frozen and in eval mode. A caller's own model is left as it is, and shares its tensors."""
    if isinstance(source, Model):
        check_revision(source, revision)
        if dtype is not None or device is not None:
            raise InputError("dtype and device go with a checkpoint, not with a model that is already loaded")
        if source.device.type == "meta" or source.is_divided:
            raise InputError("hybridize takes a model that is whole, with its weights, and on one device")
        teacher = inference_copy(source, None)
    elif isinstance(source, str | os.PathLike) and is_checkpoint(source):
        teacher = load(source, dtype, device, revision=revision).requires_grad_(False)
    elif isinstance(source, nn.Module):
        raise InputError(
            f"hybridize takes a checkpoint's folder or hub id, or a Blockloom model such as a wrapper's `.model`, not a"
            f" {type(source).__name__}"
        )
    else:
        name = load_spec(source, revision=revision).name  # which names the cause, if it is no spec either
        raise InputError(f"{name} is a spec, which has no trained weights; give a checkpoint's folder or hub id")
    if teacher.spec.head.num_labels is not None:
        raise InputError(f"{teacher.spec.name} is a classifier, and hybridize needs a language model")
    if will_distil and not all(parameter.is_floating_point() for parameter in teacher.parameters()):
        raise InputError(
            "quantised weights cannot be distilled: start from a checkpoint that is not quantised, or use steps 0"
        )
    return teacher


def context_for(teacher: Model, settings: Settings) -> int:
    """Beyond the teacher's own length its predictions mean nothing, and neither would a comparison with them."""
    longest = teacher.spec.learned_positions or teacher.context_length
    context = settings.context or min(_CONTEXT, longest or _CONTEXT)
    if longest and context > longest:
        raise InputError(f"{teacher.spec.name} reads at most {longest:,} tokens, too few for a context of {context:,}")
    if settings.length and settings.length > context:
        raise InputError(f"length ({settings.length:,}) must not exceed the context ({context:,})")
    if settings.eval_tokens < context:
        raise InputError(f"eval_tokens ({settings.eval_tokens:,}) must be at least the context ({context:,})")
    return context


def read_texts(
    teacher: Model,
    data: Data | Corpus,
    eval_data: Data | Corpus | None,
    text_field: str | None,
    context: int,
    settings: Settings,
    progress: Progress,
) -> Texts:
    """Without `eval_data`, the test part is held out of `data` too."""
    tokenizer = teacher.own_tokenizer() if teacher.has_tokenizer else None
    whole = read_corpus(data, tokenizer, text_field=text_field, progress=progress)
    _require_tokens(whole, 8 * context, context)
    if eval_data is None:
        # The split must not depend on `eval_tokens`, or a change to that would be another run.
        training, test = whole.split(_HELD_OUT_SHARE, settings.seed, max(2**18, 4 * context))
    else:
        training, test = (
            whole,
            read_corpus(eval_data, tokenizer, text_field=text_field, max_tokens=settings.eval_tokens),
        )
    training, validation = training.split(_HELD_OUT_SHARE, settings.seed, _VALIDATION_CONTEXTS * context)
    for part in (training, validation, test):
        _require_tokens(part, context, context)
        if (largest := max(part.max_token_id, 255 if tokenizer is None else 0)) >= teacher.spec.vocab_size:
            raise InputError(
                f"{teacher.spec.name} has a vocab_size of {teacher.spec.vocab_size:,}, but the text has the token id"
                f" {largest:,}; save the model with the tokenizer that it was trained with"
            )
    if eval_data is not None and _overlaps(test, whole):
        raise InputError(f"{test.name}: its text is in {whole.name} too; give another source, or leave out eval_data")
    return Texts(tokenizer, training, validation, test.as_text())  # a short conversation would fill no window


def _overlaps(test: Corpus, data: Corpus) -> bool:
    """Whether a long run of tokens from the middle of `test` stands in `data`."""
    run = test.tokens[test.num_tokens // 2 :][:_OVERLAP_TOKENS]
    return re.search(re.escape(run.tobytes()), data.tokens.data.cast("B")) is not None


def _require_tokens(corpus: Corpus, needed: int, context: int) -> None:
    if corpus.num_tokens < needed:
        raise InputError(
            f"{corpus.name}: gives {corpus.num_tokens:,} tokens where a context of {context:,} needs {needed:,};"
            " give more text, or a shorter context"
        )
