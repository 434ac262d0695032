"""Choosing and loading the tokenizer that a folder holds."""

from pathlib import Path
from typing import Any, cast

from blockloom.specs.errors import CheckpointError, InputError
from blockloom.specs.sources import Source, fetch, read_json

from .gptsan import GPTSanTokenizer
from .protocol import Tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    "merges.txt",
    "emoji.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def has_tokenizer(folder: Path) -> bool:
    """Whether `folder` holds a vocabulary. From settings alone, transformers would make an empty tokenizer."""
    return any(path.is_file() for pattern in _VOCABULARY_FILES for path in folder.glob(pattern))


def load_tokenizer(source: Source, **options: Any) -> Tokenizer:
    """The tokenizer of a folder or hub id. `options`, such as `padding_side`, override its saved settings."""
    if options.pop("trust_remote_code", False):
        raise InputError("trust_remote_code: Blockloom never runs code that comes with a checkpoint")
    folder = fetch(source, (*TOKENIZER_FILES, "config.json"))
    if not has_tokenizer(folder):
        raise CheckpointError(f"{source}: no tokenizer here (looked for {', '.join(_VOCABULARY_FILES)})")
    if _is_gptsan(folder):
        return GPTSanTokenizer(folder, **options)

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:  # the tokenizers library raises plain Exception for a damaged file
        reason = " ".join(str(error).split())
        raise CheckpointError(f"{source}: cannot load the tokenizer ({type(error).__name__}: {reason})") from error
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():
        raise CheckpointError(f"{source}: {type(tokenizer).__name__} finds no vocabulary in the tokenizer files")
    return cast(Tokenizer, tokenizer)


def _is_gptsan(folder: Path) -> bool:
    # A declared class comes first, since GPT-NeoX-Japanese keeps a different scheme in files of the same names.
    config = folder / "tokenizer_config.json"
    declared = read_json(config).get("tokenizer_class") if config.exists() else None
    return declared == "GPTSanJapaneseTokenizer" if declared else (folder / "emoji.json").exists()
