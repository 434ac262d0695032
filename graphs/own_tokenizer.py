"""The tokenizer that travels with a model: the files that it was loaded with, or an object that it was given."""

import hashlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, Self

from blockloom.common.consistent import read_consistently
from blockloom.common.errors import CheckpointError
from blockloom.common.hub import PREVIOUS, fetch
from blockloom.specs.loading import CONFIG

from .tokenizers import TOKENIZER_FILES, Tokenizer, has_tokenizer, load_tokenizer
from .tokenizers.cached import cached_tokenizer
from .tokenizers.files import matching
from .tokenizers.loading import copy_tokenizer


class OwnTokenizer(Protocol):
    @property
    def folder(self) -> str | None:
        """Where it came from, if from a folder."""

    def load(self) -> Tokenizer: ...

    def load_quickly(self) -> Tokenizer:
        """One that encodes and decodes as the one from `load` does at present. It is not for editing or keeping."""

    def write(self, target: Path) -> None:
        """Write its files to an existing folder."""


class _Shared:
    """Copies of a model share its tokenizer, which is slow to copy."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class TokenizerObject(_Shared):
    """A tokenizer in memory."""

    def __init__(self, tokenizer: Tokenizer, folder: str | None = None) -> None:
        self.tokenizer, self.folder = tokenizer, folder

    def load(self) -> Tokenizer:
        return self.tokenizer

    def load_quickly(self) -> Tokenizer:
        return self.tokenizer

    def write(self, target: Path) -> None:
        self.tokenizer.save_pretrained(str(target))


class TokenizerFiles(_Shared):
    """The content of a folder's tokenizer files, read at once, so that it outlives a later change to the folder."""

    def __init__(self, folder: str) -> None:
        self.folder = str(Path(folder).parent) if Path(folder).name == PREVIOUS else folder
        self.files: dict[str, bytes] = {}
        if os.path.isdir(os.path.expanduser(self.folder)):
            self.files = read_consistently(self.folder, self._read)
        self._loaded: Tokenizer | None = None
        self._cached: Tokenizer | None = None
        self._unedited_checksums: dict[str, bytes] | None = None

    def load(self) -> Tokenizer:
        """The same object at every call, so that edits to it last."""
        if self._loaded is None:
            self._loaded = self._load_afresh()
        return self._loaded

    def load_quickly(self) -> Tokenizer:
        if self._loaded is not None or not self.files:  # once `load` has given it out, it may have been edited
            return self.load()
        if self._cached is None:
            self._cached = cached_tokenizer(self.files, self.load)
        return self._cached

    def is_edited(self) -> bool:
        """Whether the object that `load` gave now saves other files than a fresh one does."""
        if self._loaded is None:
            return False
        if self._unedited_checksums is None:
            self._unedited_checksums = _saved_checksums(self._load_afresh)
        return _saved_checksums(self.load) != self._unedited_checksums

    def _load_afresh(self) -> Tokenizer:
        if not self.files:  # a hub id, or a folder that could not be read, for which this gives the reason
            return load_tokenizer(self.folder)
        scratch = TemporaryDirectory()
        try:
            tokenizer = load_tokenizer(self._unpack(Path(scratch.name)))
        except CheckpointError as error:
            scratch.cleanup()
            raise CheckpointError(str(error).replace(scratch.name, self.folder)) from error
        weakref.finalize(tokenizer, scratch.cleanup)  # some tokenizers save by copying the files that they came from
        tokenizer.name_or_path = self.folder  # type: ignore[attr-defined]
        return tokenizer

    def write(self, target: Path) -> None:
        """Write the original files, without any edits."""
        if not self.files:
            self.load().save_pretrained(str(target))
            return
        with TemporaryDirectory() as scratch:
            copy_tokenizer(self._unpack(Path(scratch)), target)

    def _read(self) -> dict[str, bytes]:
        folder = fetch(self.folder, ())
        if not has_tokenizer(folder):
            return {}
        try:  # the model's config is included, since it may choose the tokenizer's class
            return {name: (folder / name).read_bytes() for name in matching(folder, (*TOKENIZER_FILES, CONFIG))}
        except OSError:  # the weights still load, and `load` reports the cause
            return {}

    def _unpack(self, folder: Path) -> Path:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


def _saved_checksums(load: Callable[[], Tokenizer]) -> dict[str, bytes]:
    """A checksum of each file that a tokenizer saves, or nothing if it cannot be saved."""
    try:
        with TemporaryDirectory() as scratch:
            load().save_pretrained(scratch)
            names = matching(Path(scratch), ("*", "*/*"))
            return {name: hashlib.sha256(Path(scratch, name).read_bytes()).digest() for name in names}
    except Exception:  # the tokenizers library raises plain Exception
        return {}
