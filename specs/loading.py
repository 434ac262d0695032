"""Reading a spec from wherever a user keeps it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from blockloom.common.errors import CheckpointError, SpecError
from blockloom.common.hub import Source, check_revision, fetch, is_hub_id

from .documents import Document, Place, read_document
from .documents import parse_yaml as parse_yaml
from .extending import extend
from .families import spec_from_config
from .limits import MAX_CONFIG_BYTES, MAX_CONFIG_VALUES, MAX_EXTENDS, Budget, bounded
from .model import ModelSpec, parse_spec
from .other_files import recognize
from .problems import Problem, clip, fault, listed, nearest, problems_of, report, shown

SpecSource = ModelSpec | Mapping[str, Any] | Source

MANIFEST = "blockloom.json"  # in a checkpoint of our own format
CHECKPOINT_VERSION = 2
CONFIG = "config.json"  # in one of transformers'
ADAPTER_CONFIG = "adapter_config.json"  # in one of PEFT's

_PRESETS = Path(__file__).parent / "presets"


@dataclass(frozen=True)
class Description:
    """A checkpoint's manifest or config, and the spec in it."""

    file: str
    """`MANIFEST` or `CONFIG`."""
    data: dict[str, Any]
    spec: ModelSpec


def presets() -> list[str]:
    """The names of the specs that ship with the library."""
    return list(_presets())


def is_checkpoint(source: Source) -> bool:
    """Whether `source` names a folder or hub repository, and not a preset or a spec file."""
    folder = os.path.expanduser(source)
    if source in _presets():  # a folder of the same name wins only if it holds a model
        return any(os.path.isfile(os.path.join(folder, name)) for name in (MANIFEST, CONFIG))
    return os.path.isdir(folder) or is_hub_id(source)


def load_spec(source: SpecSource, *, revision: str | None = None) -> ModelSpec:
    """The spec of a preset, a YAML or JSON file, a dict, a transformers config, a checkpoint folder or a hub id.

    `revision` is a branch, tag or commit of a hub repository.
    """
    check_revision(source, revision)
    return source if isinstance(source, ModelSpec) else spec_of(read_source(source, revision))


def spec_of(document: Document) -> ModelSpec:
    """Validate what `read_source` gave."""
    try:
        spec = parse_spec(document.data, document.files[0])
    except SpecError as error:
        raise _located(document, error) from None
    document.check()
    return spec


def read_source(source: SpecSource, revision: str | None = None) -> Document:
    """A source as a spec's data, not yet validated, with any `extends` applied."""
    check_revision(source, revision)
    if isinstance(source, Mapping):
        return _resolve(_of_data(source, "spec"), Path(), [], Budget())
    if hasattr(source, "to_dict"):  # a spec, or a transformers config object
        return _resolve(_of_data(source.to_dict(), "config"), Path(), [], Budget())
    if not isinstance(source, str | os.PathLike) or not isinstance(os.fspath(source), str):
        raise SpecError(f"a spec comes from a preset's name, a path, a hub id or a dict, not a {type(source).__name__}")
    if is_checkpoint(source):
        return _of_folder(fetch(source, [MANIFEST, CONFIG], revision, optional=[ADAPTER_CONFIG]), str(source))
    path = _PRESETS / f"{source}.yaml" if source in _presets() else Path(os.path.expanduser(source))
    if not os.path.lexists(path):
        raise fault(clip(str(source), 400), "no such file, folder or preset", _other_names(str(source), path))
    return _of_file(path, str(source), [], Budget())


def read_description(folder: Path, origin: str) -> Description:
    """The manifest of a checkpoint's folder, or else its config. `origin` names the folder in errors."""
    name = description_file(folder)
    if name is None:
        raise fault(origin, f"holds neither {MANIFEST} nor {CONFIG}", folder_advice(folder, origin))
    document = _read_json(folder / name, f"{origin}/{name}")
    spec = _spec_of_manifest(document) if name == MANIFEST else _spec_of_config(document)
    return Description(name, document.data, spec)


def description_file(folder: Path) -> str | None:
    """The name of the file that describes the checkpoint in `folder`, if there is one."""
    return next((name for name in (MANIFEST, CONFIG) if os.path.isfile(folder / name)), None)


def folder_advice(folder: Path, origin: str) -> str:
    """What a folder that is no checkpoint seems to hold instead."""
    if os.path.isfile(folder / ADAPTER_CONFIG):
        return f"it holds only a LoRA or other PEFT adapter ({ADAPTER_CONFIG}): merge that into its base model first"
    if files := _spec_files(folder):
        return f"a config must be named {CONFIG}, or be given by its own path, such as {os.path.join(origin, files[0])}"
    return "give a checkpoint's folder, or a spec file"


def _read_json(path: Path, origin: str) -> Document:
    """A checkpoint's manifest or config. If a key is repeated, the last value wins, as in transformers."""
    try:
        document = read_document(path, origin, Budget(MAX_CONFIG_BYTES, MAX_CONFIG_VALUES))
    except SpecError as error:
        raise CheckpointError(str(error)) from None
    if not isinstance(document.data, dict):
        raise CheckpointError(f"{origin}: expected a JSON object")
    document.problems.clear()
    return document


def check_version(version: object, newest: int, origin: str, field: str, format: str) -> None:
    """Refuse a stored version that this release cannot read."""
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{origin}: {field} must be a whole number from 1, not {version!r:.60}")
    if version > newest:
        raise CheckpointError(
            f"{origin}: {format} version {version} is newer than the {newest} that this release reads; "
            "upgrade Blockloom"
        )


def _spec_of_manifest(manifest: Document) -> ModelSpec:
    check_version(
        manifest.data.get("format_version"), CHECKPOINT_VERSION, manifest.files[0], "format_version", "format"
    )
    return spec_of(Document(manifest.data.get("spec"), manifest.place.entry("spec"), manifest.files))


def _spec_of_config(config: Document) -> ModelSpec:
    _refuse_other_file(config)
    try:
        return spec_from_config(config.data, config.files[0])
    except SpecError as error:
        raise _located(config, error) from None


def _refuse_other_file(document: Document) -> None:
    if other := recognize(document.data):
        raise fault(document.files[0], f"this is {other.name}, not a spec or a transformers config", other.advice, 1)


@cache
def _presets() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _PRESETS.glob("*.yaml")))


def _spec_files(folder: Path) -> list[str]:
    """The names in `folder` that a spec or a config may have."""
    with suppress(OSError, ValueError):
        return sorted(file for file in os.listdir(folder) if file.lower().endswith((".yaml", ".yml", ".json")))
    return []


def _other_names(name: str, path: Path) -> str:
    """A suggestion for a name that was not found: a preset, or a file beside `path`."""
    near = nearest(path.name, _spec_files(path.parent))
    near = nearest(name, _presets()) if near is None else os.path.join(os.path.dirname(name), near)
    return f"did you mean {near}?" if near else f"the presets are: {listed(_presets())}"


def _located(document: Document, error: SpecError) -> SpecError:
    problems = [*document.problems, *(problems_of(error) or [Problem((), str(error))])]
    return report(document.locate(problems), document.files[0])


def _of_data(data: Any, origin: str) -> Document:
    data = bounded(data, origin)
    return Document(data, Place.of(data, origin), [origin])


def _of_file(path: Path, origin: str, chain: list[str], budget: Budget) -> Document:
    return _resolve(read_document(path, origin, budget), path.parent, [*chain, os.path.realpath(path)], budget)


def _of_folder(folder: Path, origin: str) -> Document:
    """A checkpoint stands alone: nothing in it can extend another file."""
    description = read_description(folder, origin)
    return _of_spec(description.spec, f"{origin}/{description.file}")


def _of_spec(spec: ModelSpec, origin: str) -> Document:
    return Document(spec.to_dict(), Place(origin), [origin])


def _resolve(document: Document, folder: Path, chain: list[str], budget: Budget) -> Document:
    """Translate a transformers config or a manifest, or apply `extends`. `chain` holds the files that led here."""
    data, origin = document.data, document.files[0]
    if not isinstance(data, dict):
        raise fault(origin, "a spec is a mapping of fields", "start with one, such as `hidden_size: 512`", 1)
    if "model_type" in data or "architectures" in data:
        document.problems.clear()  # the last of a repeated key wins, as in transformers
        return _of_spec(_spec_of_config(document), origin)
    if "format_version" in data and "spec" in data:
        return _of_spec(_spec_of_manifest(document), origin)
    _refuse_other_file(document)
    document.data = data = bounded(data, origin)  # or changing one alias of a block would change the others
    data.pop("$schema", None)  # for editors
    if "extends" not in data:
        return document

    def refused(message: str, fix: str) -> SpecError:
        return report(document.locate([*document.problems, Problem(("extends",), message, fix)]), origin)

    name = data.pop("extends")
    if not isinstance(name, str) or not name:
        raise refused(f"Input should be a preset's name or a path, not {shown(name)}", "name one base")
    path = _PRESETS / f"{name}.yaml" if name in _presets() else folder / os.path.expanduser(name)
    if not os.path.exists(path):
        raise refused(f"no such file or preset: {clip(str(path), 400)}", _other_names(name, path))
    if (real := os.path.realpath(path)) in chain:
        cycle = " -> ".join(os.path.basename(file) for file in [*chain[chain.index(real) :], real])
        raise refused(f"a cycle: {cycle}", "remove one of these links")
    if len(chain) >= MAX_EXTENDS:
        raise refused(f"more than {MAX_EXTENDS} files extend one another", "merge some of them")
    if os.path.isdir(path):
        return extend(_of_folder(path, str(path)), document)
    return extend(_of_file(path, name if name in _presets() else str(path), chain, budget), document)
