"""Loading the model and tokenizer for the commands that generate."""

from typing import TYPE_CHECKING, Any

from blockloom.common.errors import InputError
from blockloom.specs.families.generation import unimplemented_settings
from blockloom.specs.loading import is_checkpoint

from . import options

if TYPE_CHECKING:
    from blockloom.graphs.model import Model
    from blockloom.graphs.tokenizers import Tokenizer


def load_model(
    source: str, sets: list[str] | None, dtype: str | None, quantize: str | None, revision: str | None, **where: Any
) -> "Model":
    """`where` is what `options.placement` gives."""
    from blockloom.models import obtain

    formats = options.quantization(quantize)
    model = obtain(source, options.overrides(sets), dtype, quantize=formats, revision=revision, **where)
    if not is_checkpoint(source):
        options.note(f"{model.spec.name} is a spec with no trained weights, so its output is noise.")
    return model


def tokenizer_for(model: "Model", source: str | None) -> "Tokenizer":
    from blockloom.graphs.tokenizers import load_tokenizer

    if not source and not model.has_tokenizer:
        raise InputError(f"{model.spec.name} has no tokenizer: name one with --tokenizer")
    return load_tokenizer(source) if source else model.own_tokenizer()


def fitting_tokenizer(model: "Model", source: str | None) -> "Tokenizer":
    """For a command that will get any text. Added tokens don't count, since published models often lack a few."""
    tokenizer = tokenizer_for(model, source)
    if source and getattr(tokenizer, "vocab_size", len(tokenizer)) > model.spec.vocab_size:
        raise InputError(
            f"the tokenizer has {len(tokenizer):,} tokens, but {model.spec.name} has only {model.spec.vocab_size:,}: "
            f"name the tokenizer that it was trained with, or for a spec pass --set vocab_size={len(tokenizer)}"
        )
    return tokenizer


def drop_unimplemented(model: "Model", is_allowed: bool, may_sample: bool = False) -> None:
    """Do without the checkpoint's settings that are not implemented, or refuse them if `--plain` was not given."""
    settings = model.generation
    names = unimplemented_settings(settings.model_copy(update={"temperature": 1.0}) if may_sample else settings)
    if names and not is_allowed:
        raise InputError(f"the checkpoint asks for {', '.join(names)}, which is not implemented; try --plain")
    other = {name: value for name, value in settings.other.items() if name not in names}
    model.generation = settings.model_copy(update={"other": other})
