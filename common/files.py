"""The one rule for every write and delete: replace or remove a file only if Blockloom wrote it.

The caller passes `is_ours`, a test that recognises its own kind of file:

    CSV                 write_file(path, csv_text(rows), csv_starting_with("model", "system"))
    JSON                write_file(path, text, json_with_keys("format_version", "run"))
    YAML, HTML or SVG   write_file(path, with_mark(text, path.suffix), has_mark)
    a matplotlib plot   save_plot(figure, path)
    anything else       with replacing_file(path, is_ours) as draft: ...

Before a long job, call `require_replaceable` with the same test, so that a refusal comes before the work.
A checkpoint is several files, which `graphs/checkpoints/atomic.py` replaces together.
"""

import csv
import hashlib
import io
import json
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import BackendError, CheckpointError, InputError
from .hub import read_json
from .reading import read_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

IsOurs = Callable[[Path], bool]
"""Says whether Blockloom wrote an existing file. It may raise OSError, ValueError or CheckpointError to say no."""

MARK = "Written by Blockloom"

_MAX_MARKED_BYTES = 2**28
_MARK_LINE = re.compile(rb"(?:#|<!--) " + MARK.encode() + rb", checksum (\w{16})(?: -->)?\n\Z")
# The program that made a plot, as matplotlib writes it in a PNG, a PDF and an SVG.
_PLOT_CREATORS = (f"Software\0{MARK}", f"/Creator ({MARK})", f"<dc:title>{MARK}</dc:title>")


def expand_home(path: str | os.PathLike[str]) -> Path:
    """`path` with a leading `~` expanded. A shell leaves it unexpanded in an option such as `--svg=~/a.svg`."""
    return Path(os.path.expanduser(path))


def is_replaceable(path: Path, is_ours: IsOurs) -> bool:
    """Whether nothing of the user's is at `path`: it is absent, an empty file, or a file that Blockloom wrote."""
    path = expand_home(path)
    try:
        return not path.exists() or (path.is_file() and (path.stat().st_size == 0 or is_ours(path)))
    except (OSError, ValueError, CheckpointError):
        return False


def require_replaceable(path: Path, is_ours: IsOurs) -> None:
    """Raise a CheckpointError if `replacing_file` would refuse `path`."""
    path = expand_home(path)
    with reporting_errors(path):
        if path.is_dir():
            raise CheckpointError(f"{path}: is a folder, where a file is to be written")
        if not path.is_file():
            return
        if not is_replaceable(path, is_ours):
            raise CheckpointError(
                f"{path}: exists, and is not a file of this kind as Blockloom wrote it, so it is kept;"
                " choose another name, or move or delete the file first"
            )
        require_writable(path)


def require_writable(path: Path) -> None:
    """Refuse to replace a read-only file, although a rename could, and even if the user is root."""
    if not os.access(path, os.W_OK) or not path.stat().st_mode & 0o222:
        raise CheckpointError(f"{path}: is read-only, so it is kept; save elsewhere, or make it writable first")


@contextmanager
def replacing_file(path: Path, is_ours: IsOurs) -> Iterator[Path]:
    """Yield an empty file to write to. If the block succeeds, one rename puts it in the place of `path`.

    The new file has the permissions of the old one. If `path` is a symbolic link, the file that it points to is
    replaced and the link stays. A pipe or a device, such as /dev/stdout, is written to directly.
    """
    path = expand_home(path)
    require_replaceable(path, is_ours)
    with reporting_errors(path):
        if path.exists() and not path.is_file():
            yield path
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".blockloom-{uuid.uuid4().hex[:8]}.partial{path.suffix}")
        try:
            draft.touch(mode=0o600 if target.exists() else 0o666, exist_ok=False)
            yield draft
            sync(draft)
            require_replaceable(path, is_ours)  # the block may have run for a long time
            if target.exists():
                copy_permissions(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        sync(target.parent)


def write_file(path: Path, content: str | bytes, is_ours: IsOurs) -> None:
    """Write a whole file through `replacing_file`. Text is written as UTF-8, with its line ends unchanged."""
    with replacing_file(path, is_ours) as draft:
        draft.write_bytes(_encode(content) if isinstance(content, str) else content)


def remove_file(path: Path, is_ours: IsOurs) -> None:
    """Delete `path` if Blockloom wrote it, and otherwise leave it."""
    if is_replaceable(path, is_ours):
        with reporting_errors(path):
            expand_home(path).unlink(missing_ok=True)


def with_mark(text: str, suffix: str) -> str:
    """`text` with a last line, a comment that `has_mark` knows. `suffix` is .yaml, .yml, .py, .html or .svg."""
    text = text.removesuffix("\n") + "\n"
    mark = f"{MARK}, checksum {_checksum(_encode(text))}"
    return f"{text}# {mark}\n" if suffix.lower() in (".yaml", ".yml", ".py") else f"{text}<!-- {mark} -->\n"


def has_mark(path: Path) -> bool:
    """Whether the file is as `with_mark` made it. A file that the user has edited counts as the user's."""
    content = read_bytes(path, _MAX_MARKED_BYTES)
    found = _MARK_LINE.search(content)
    return found is not None and found[1].decode() == _checksum(content[: found.start()])


def json_with_keys(*keys: str) -> IsOurs:
    """A test for a JSON object that has all of `keys`."""
    return lambda path: set(keys) <= read_json(path).keys()


def csv_starting_with(*columns: str) -> IsOurs:
    """A test for a CSV file whose header begins with `columns`."""

    def is_ours(path: Path) -> bool:
        header = read_bytes(path, 2**16).splitlines()[0].decode("utf-8-sig")
        return tuple(next(csv.reader([header]))[: len(columns)]) == columns

    return is_ours


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    """A column for each key. Text that starts like a formula gets an apostrophe, so that no spreadsheet runs it."""

    def cell(value: object) -> object:
        if isinstance(value, dict | list):
            return json.dumps(value, ensure_ascii=False)
        return f"'{value}" if isinstance(value, str) and value and not value[0].isalnum() else value

    columns = list(dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row))
    text = io.StringIO()
    csv.writer(text).writerows(map(cell, line) for line in (columns, *(map(row.get, columns) for row in rows)))
    return text.getvalue()


def require_plottable(path: Path) -> None:
    """Refuse a plot that could not be written, before the long work of measuring."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot is a .png, .svg or .pdf file")
    if find_spec("matplotlib") is None:
        raise BackendError("a plot needs matplotlib: install Blockloom's `plot` extra")
    require_replaceable(path, is_our_plot)


def save_plot(figure: "Figure", path: Path) -> None:
    """Write a plot as the PNG, SVG or PDF that the suffix names, with Blockloom as its creator."""
    field = "Software" if path.suffix.lower() == ".png" else "Creator"
    with replacing_file(path, is_our_plot) as draft:
        figure.savefig(draft, metadata={field: MARK})


def is_our_plot(path: Path) -> bool:
    """Whether `save_plot` wrote the file."""
    content = read_bytes(path, _MAX_MARKED_BYTES)
    return any(creator.encode() in content for creator in _PLOT_CREATORS)


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the mode of `source`, and its group and owner as far as this process may."""
    status = source.stat()
    if hasattr(os, "chown"):  # Windows has none
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
    with suppress(OSError):  # some file systems, such as FAT and mounted buckets, keep no modes
        target.chmod(stat.S_IMODE(status.st_mode))


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of entries, would survive a power cut."""
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def reporting_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a CheckpointError that names `path`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path}: cannot save ({error.strerror or error})") from error


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")  # a name from a spec may hold a lone surrogate


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
