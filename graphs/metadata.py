"""What travels with a model besides its spec and weights."""

import os
from contextlib import suppress
from typing import Any

from blockloom.common.errors import CheckpointError, InputError
from blockloom.common.hub import Source
from blockloom.specs import GenerationSettings, ModelSpec

from .own_tokenizer import OwnTokenizer, TokenizerFiles, TokenizerObject
from .tokenizers import Tokenizer


class Metadata:
    """The part of `Model` that a checkpoint supplies, for the engine and for `save`. No logit depends on it."""

    spec: ModelSpec

    def __init__(self) -> None:
        self.generation = GenerationSettings()
        self.tokenizer_source: OwnTokenizer | None = None
        self.context_length: int | None = None  # as the checkpoint declared it
        # The transformers config that the model came with. A save writes the fields that still hold for the spec.
        self.source_config: dict[str, Any] = {}

    @property
    def tokenizer_folder(self) -> str | None:
        """The folder that the model's tokenizer came from. Setting it reads that folder's tokenizer files at once."""
        return None if self.tokenizer_source is None else self.tokenizer_source.folder

    @tokenizer_folder.setter
    def tokenizer_folder(self, folder: Source | None) -> None:
        self.tokenizer_source = None if folder is None else TokenizerFiles(os.fspath(folder))

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer_source is not None

    def own_tokenizer(self) -> Tokenizer:
        """The tokenizer that the model was loaded or trained with, even if its folder has changed since.

        Every call gives the same object, so the engine and `save` see any edits to it.
        """
        if self.tokenizer_source is None:
            raise InputError("the model has no tokenizer of its own: name one, or give token ids in place of text")
        return self.tokenizer_source.load()

    def quick_tokenizer(self) -> Tokenizer:
        """`own_tokenizer` for one request of the engine, without importing transformers where that can be avoided."""
        return self.own_tokenizer() if self.tokenizer_source is None else self.tokenizer_source.load_quickly()

    def set_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Make `tokenizer` the model's own, for the engine and for `save`. Its end token joins those in `generation`.

        A start, end or pad token of the previous tokenizer is dropped if its id means another token in this one.
        """
        require_tokenizer(tokenizer)
        previous = None
        if self.tokenizer_source is not None:
            with suppress(CheckpointError):  # a damaged tokenizer cannot be compared, and is simply replaced
                previous = self.own_tokenizer()
        if tokenizer is not previous:
            require_fitting_vocabulary(tokenizer, self.spec.vocab_size)
            folder = None
            if previous is not None:
                old, new = previous.get_vocab(), tokenizer.get_vocab()
                changed = {index for token, index in old.items() if new.get(token) != index}
                self.generation = _without_ids(self.generation, changed)
                folder = self.tokenizer_folder if old == new else None
            self.tokenizer_source = TokenizerObject(tokenizer, folder)
        self.generation = with_special_tokens(self.generation, tokenizer, self.spec.vocab_size)

    def keep_context_length(self, length: object, declared_for: ModelSpec) -> None:
        """Keep a declared `length`, unless positions are learned, or the rotary positions are no longer the same."""
        holds = not self.spec.learned_positions and _ropes(self.spec) == _ropes(declared_for)
        self.context_length = length if holds and type(length) is int and 0 < length < 2**32 else None

    def copy_metadata_from(self, other: "Metadata") -> None:
        """Take over the metadata of `other`, which may have another spec."""
        self.generation = other.generation
        self.tokenizer_source = other.tokenizer_source
        self.source_config = other.source_config
        self.keep_context_length(other.context_length, other.spec)


def require_tokenizer(tokenizer: object) -> None:
    if not hasattr(tokenizer, "save_pretrained") or not hasattr(tokenizer, "eos_token_id"):
        raise InputError(f"tokenizer must come from `load_tokenizer`, not be a {type(tokenizer).__name__}")


def base_vocabulary_size(tokenizer: Tokenizer) -> int:
    """The number of tokens, not counting added ones. Published models have a few of those past their embedding."""
    return getattr(tokenizer, "vocab_size", None) or len(tokenizer.get_vocab())


def require_fitting_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> None:
    if (size := base_vocabulary_size(tokenizer)) > vocab_size:
        raise InputError(
            f"the tokenizer has {size:,} tokens, not counting added ones, "
            f"but the model has a vocab_size of only {vocab_size:,}"
        )


def with_special_tokens(settings: GenerationSettings, tokenizer: Tokenizer, vocab_size: int) -> GenerationSettings:
    """`settings` with the tokenizer's end token added, and with its start and pad tokens where they have none."""
    changes: dict[str, Any] = {}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        index = getattr(tokenizer, name, None)
        if index is None or index >= vocab_size:
            continue
        if name == "eos_token_id":
            changes[name] = tuple(dict.fromkeys((*settings.eos_token_id, index)))
        elif getattr(settings, name) is None:
            changes[name] = index
    return settings.model_copy(update=changes)


def _without_ids(settings: GenerationSettings, ids: set[int]) -> GenerationSettings:
    changes: dict[str, Any] = {
        name: None for name in ("bos_token_id", "pad_token_id") if getattr(settings, name) in ids
    }
    changes["eos_token_id"] = tuple(index for index in settings.eos_token_id if index not in ids)
    return settings.model_copy(update=changes)


def _ropes(spec: ModelSpec) -> set[object]:
    return {getattr(spec.blocks[name], "rope", None) for name in spec.uses} - {None}
