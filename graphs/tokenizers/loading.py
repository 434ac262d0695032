"""Choosing and loading the tokenizer that a folder holds."""

import json
import os
import weakref
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from blockloom.common.consistent import read_consistently
from blockloom.common.errors import CheckpointError, InputError
from blockloom.common.hub import Source, fetch, is_hub_id, read_json
from blockloom.common.imports import paused_gc
from blockloom.common.reading import is_lfs_pointer
from blockloom.specs.families import OWN_MODEL_TYPE
from blockloom.specs.loading import CONFIG

from .files import (
    SENTENCEPIECE_FILES,
    SETTINGS,
    TEKKEN,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    copy_files,
    has_byte_order_mark,
    has_tokenizer,
    matching,
)
from .gptsan import GPTSanTokenizer
from .protocol import Tokenizer

_READ = (*TOKENIZER_FILES, CONFIG)
# A cached copy may lack the other files: transformers downloads only the vocabulary that its chosen class reads.
_NEEDED_OFFLINE = (SETTINGS, "chat_template.jinja")
_MISTRAL_CLASS = "MistralCommonBackend"
# Arguments of transformers' `from_pretrained` that would have no effect on our download, and what to do instead.
_HUB_OPTIONS = {
    "token": "set HF_TOKEN",
    "cache_dir": "set HF_HUB_CACHE",
    "local_files_only": "set HF_HUB_OFFLINE=1",
    "force_download": "remove the cached copy with `hf cache rm`",
    "subfolder": "download the repository, and give that folder",
}


def load_tokenizer(source: Source, *, revision: str | None = None, **options: Any) -> Tokenizer:
    """The tokenizer of a folder or hub id. `options`, such as `padding_side`, override its saved settings.

    `revision` is a branch, tag or commit of a hub repository.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a tokenizer comes from a folder or a hub id, not a {type(source).__name__}")
    if options.pop("trust_remote_code", False):
        raise InputError("trust_remote_code: Blockloom never runs code that comes with a checkpoint")
    for name, advice in _HUB_OPTIONS.items():
        if options.get(name) and is_hub_id(source):
            raise InputError(f"load_tokenizer does not take {name}: {advice}")
    return read_consistently(source, lambda: _load(source, revision, options))


def _load(source: Source, revision: str | None, options: dict[str, Any]) -> Tokenizer:
    folder = fetch(source, _NEEDED_OFFLINE, revision, optional=_READ)
    if not has_tokenizer(folder):
        raise CheckpointError(f"{source}: no tokenizer here (looked for {', '.join(VOCABULARY_FILES)})")
    if _is_gptsan(folder):
        return GPTSanTokenizer(folder, **options)
    try:
        with paused_gc():  # it imports much of transformers
            tokenizer = _from_transformers(folder, options)
        is_empty = _has_only_added_tokens(tokenizer)
    except Exception as error:  # the tokenizers library raises plain Exception for a damaged file
        raise CheckpointError(f"{source}: cannot load the tokenizer ({_cause(folder, error)})") from error
    if is_empty:
        raise CheckpointError(f"{source}: {type(tokenizer).__name__} finds no vocabulary in the tokenizer files")
    return cast(Tokenizer, tokenizer)


def _has_only_added_tokens(tokenizer: Any) -> bool:
    if type(tokenizer).__name__ == _MISTRAL_CLASS:  # it has no added tokens, and refuses the question
        return False
    return bool(tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys())


def _cause(folder: Path, error: Exception) -> str:
    """Why a tokenizer did not load. transformers reports only the last of the readers that it tried."""
    vocabularies = matching(folder, VOCABULARY_FILES)
    with suppress(OSError):
        if pointer := next((name for name in vocabularies if is_lfs_pointer(folder / name)), None):
            return f"{pointer} is a Git LFS pointer; run `git lfs pull`"
    reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
    if "tokenizer.json" in vocabularies or not (models := matching(folder, SENTENCEPIECE_FILES)):
        return reason
    from transformers.utils import is_protobuf_available, is_sentencepiece_available

    if not is_sentencepiece_available() or not is_protobuf_available():
        return f"reading {models[0]} needs two more packages: pip install sentencepiece protobuf"
    return f"transformers cannot read {models[0]} as a SentencePiece model; {reason}"


def _from_transformers(folder: Path, options: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    options = _mistral_options(folder) | options | {"trust_remote_code": False}
    if _has_own_config(folder):  # it says nothing about the tokenizer, and transformers would warn of its type
        options["config"] = PreTrainedConfig()
    names = matching(folder, _READ)
    if not any(has_byte_order_mark(folder / name) for name in names):
        return AutoTokenizer.from_pretrained(folder, **options)
    clean = TemporaryDirectory()
    copy_files(folder, names, Path(clean.name))
    tokenizer = AutoTokenizer.from_pretrained(clean.name, **options)
    weakref.finalize(tokenizer, clean.cleanup)  # some tokenizers save by copying the files that they came from
    return tokenizer


def _has_own_config(folder: Path) -> bool:
    with suppress(CheckpointError):
        return read_json(folder / CONFIG).get("model_type") == OWN_MODEL_TYPE
    return False


def _mistral_options(folder: Path) -> dict[str, Any]:
    """The options for a folder whose `tekken.json` mistral-common may read."""
    if not (folder / TEKKEN).is_file() or not find_spec("mistral_common"):
        return {}
    options: dict[str, Any] = {}
    # transformers chooses mistral-common only beside a Mistral config, which a folder that we saved may lack.
    if _settings(folder).get("tokenizer_class") == _MISTRAL_CLASS or not (folder / "tokenizer.json").is_file():
        options["mistral_format"] = True
    return options


def copy_tokenizer(source: Path, target: Path) -> None:
    """Copy a tokenizer's files, so that they give the same tokenizer beside another model's config, or none."""
    copy_files(source, matching(source, TOKENIZER_FILES), target)
    with suppress(CheckpointError):  # a damaged tokenizer is no reason to lose the weights
        if (source / CONFIG).is_file() and not _is_gptsan(source):  # transformers lets that config choose the class
            name = type(load_tokenizer(source)).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
            settings = _settings(source)
            if settings.get("tokenizer_class") not in (name, f"{name}Fast"):
                (target / SETTINGS).write_text(json.dumps(settings | {"tokenizer_class": name}, indent=2) + "\n")


def _settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / SETTINGS) if (folder / SETTINGS).exists() else {}


def _is_gptsan(folder: Path) -> bool:
    # A declared class comes first, since GPT-NeoX-Japanese keeps a different scheme in files of the same names.
    declared = _settings(folder).get("tokenizer_class")
    return declared == "GPTSanJapaneseTokenizer" if declared else (folder / "emoji.json").exists()
