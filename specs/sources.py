"""Finding a checkpoint's files, in a folder or on the Hugging Face hub, and reading its JSON."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .errors import CheckpointError

Source = str | os.PathLike[str]

PREVIOUS = ".blockloom-previous"  # holds the whole checkpoint while a save swaps files, or was killed doing so

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".safetensors", ".gguf", ".bin")


def is_hub_id(source: Source) -> bool:
    """Whether `source` reads as `owner/name` and as no local path, existing or mistyped."""
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        return False
    return not source.lower().endswith(_FILE_SUFFIXES) and not Path(source).exists()


def fetch(source: Source, patterns: Sequence[str]) -> Path:
    """The local folder of `source`. From the hub, the files that match `patterns` are downloaded first."""
    if not is_hub_id(source):
        folder = Path(source).expanduser()
        if not folder.is_dir():
            raise CheckpointError(f"{source}: {'not a' if folder.exists() else 'no such'} folder")
        return folder / PREVIOUS if (folder / PREVIOUS).is_dir() else folder

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(source), allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client lets its HTTP library's own errors through
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{source}: no such folder, and the hub did not serve it ({reason})") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a checkpoint's JSON file. transformers' `{"__float__": "Infinity"}` is read as that number."""
    try:
        data = json.loads(path.read_bytes(), object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o)
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(data, dict):
        raise CheckpointError(f"{path}: expected a JSON object")
    return data
