"""Reading a spec from wherever a user keeps it."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.reader import ReaderError

from .errors import CheckpointError, SpecError
from .families import spec_from_config
from .model import ModelSpec, parse_spec
from .sources import Source, fetch, is_hub_id, read_json

SpecSource = ModelSpec | Mapping[str, Any] | Source

MAX_SPEC_BYTES = 2**20
MANIFEST = "blockloom.json"  # in a checkpoint of our own format
CHECKPOINT_VERSION = 1
CONFIG = "config.json"  # in one of transformers'

_PRESETS = Path(__file__).parent / "presets"


def presets() -> list[str]:
    """The names of the specs that ship with the library."""
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def is_checkpoint(source: Source) -> bool:
    """Whether `source` names a folder or hub repository, and not a preset or a spec file."""
    folder = Path(source).expanduser()
    if source in presets():  # a folder of the same name wins only if it holds a model
        return (folder / MANIFEST).is_file() or (folder / CONFIG).is_file()
    return folder.is_dir() or is_hub_id(source)


def load_spec(source: SpecSource) -> ModelSpec:
    """The spec of a preset, a YAML or JSON file, a dict, a transformers config, a checkpoint folder or a hub id."""
    if isinstance(source, ModelSpec):
        return source
    if isinstance(source, Mapping):
        return _from_data(dict(source), "spec")
    if hasattr(source, "to_dict"):  # a transformers config object
        return _from_data(source.to_dict(), "config")
    if not isinstance(source, str) and not hasattr(source, "__fspath__"):
        raise SpecError(f"a spec comes from a preset's name, a path, a hub id or a dict, not a {type(source).__name__}")
    if is_checkpoint(source):
        return _from_folder(fetch(source, [MANIFEST, CONFIG]), str(source))
    path = _PRESETS / f"{source}.yaml" if source in presets() else Path(source).expanduser()
    return _from_data(_read(path), str(source))


def parse_yaml(text: bytes | str, origin: str) -> Any:
    """YAML 1.2 as plain data."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if isinstance(error, ReaderError):
            problem += "; save it as UTF-8 text"
        elif spaces := _odd_spaces(getattr(mark, "buffer", None) or ""):
            problem += f"; line {spaces[0]} has a no-break or wide space, which YAML reads as a letter"
        raise SpecError(f"{where}: not valid YAML ({problem})") from None
    except (RecursionError, ValueError, TypeError) as error:
        raise SpecError(f"{origin}: not valid YAML ({error})") from None


def _odd_spaces(text: str) -> list[int]:
    """The lines that hold the look-alike spaces of text pasted from a web page or typed in Japanese."""
    return [number for number, line in enumerate(text.split("\n"), 1) if {"\u00a0", "\u3000"} & set(line)]


def read_manifest(folder: Path, origin: str) -> dict[str, Any]:
    """The manifest of a checkpoint in our own format, if this release knows its version."""
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{origin}: format_version must be a whole number from 1, not {version!r:.60}")
    if version > CHECKPOINT_VERSION:
        raise CheckpointError(
            f"{origin}: format version {version} is newer than the {CHECKPOINT_VERSION} that this release reads; "
            "upgrade Blockloom"
        )
    return manifest


def _from_data(data: Any, origin: str) -> ModelSpec:
    if not isinstance(data, dict):
        raise SpecError(f"{origin}: a spec is a mapping of fields, such as `hidden_size: 512`")
    return spec_from_config(data, origin) if "model_type" in data else parse_spec(data, origin)


def _from_folder(folder: Path, origin: str) -> ModelSpec:
    if (folder / MANIFEST).is_file():
        origin = f"{origin}/{MANIFEST}"
        return parse_spec(read_manifest(folder, origin).get("spec"), origin)
    if (folder / CONFIG).is_file():
        return spec_from_config(read_json(folder / CONFIG), origin)
    raise SpecError(f"{origin}: holds neither {MANIFEST} nor {CONFIG}")


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
    except FileNotFoundError:
        near = difflib.get_close_matches(str(path), presets(), n=1)
        hint = f"did you mean {near[0]}?" if near else f"the presets are: {', '.join(presets())}"
        raise SpecError(f"{path}: no such file, folder or preset; {hint}") from None
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_SPEC_BYTES:
        raise SpecError(f"{path}: a spec file is at most {MAX_SPEC_BYTES >> 20} MiB; for a checkpoint, give its folder")
    if path.suffix.lower() != ".json":
        return parse_yaml(content, str(path))
    try:
        return json.loads(content, object_pairs_hook=_unique_keys)
    except UnicodeDecodeError as error:
        raise SpecError(f"{path}: not valid JSON ({error}; save it as UTF-8 text)") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path}: not valid JSON ({error})") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f"duplicate key {key!r}")
        data[key] = value
    return data
