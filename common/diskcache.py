"""Where compiled code is kept between processes."""

import atexit
import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from .files import write_file

_TEMPORARY = "blockloom-"


def cache_folder(name: str) -> Path:
    """A folder under `BLOCKLOOM_CACHE_DIR` or the user's cache. If that is read-only, a temporary one."""
    root = os.environ.get("BLOCKLOOM_CACHE_DIR") or platformdirs.user_cache_dir("blockloom")
    folder = Path(root).expanduser().absolute() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK) else _temporary(name)
    except OSError:
        return _temporary(name)


def is_temporary(folder: Path) -> bool:
    """Whether this result of `cache_folder` ends with the process."""
    return folder.name.startswith(_TEMPORARY)


def write_entry(folder: Path, name: str, content: bytes, suffix: str = "") -> Path:
    """Write a file whose name is `name`, a dash and the checksum of its content."""
    path = folder / f"{name}-{_checksum(content)}{suffix}"
    with suppress(OSError):
        read_entry(path)
        return path
    write_file(path, content, lambda damaged: True)  # nobody else would choose this name
    return path


def read_entry(path: Path) -> bytes:
    """What `write_entry` wrote. Raises OSError if the file is missing or damaged."""
    content = path.read_bytes()
    if not path.stem.endswith(f"-{_checksum(content)}"):
        raise OSError(f"{path} is damaged")
    return content


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@cache
def _temporary(name: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=_TEMPORARY))
    atexit.register(_remove, folder, os.getpid())
    return folder


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child runs the same exit handlers, while its parent still uses the folder
        shutil.rmtree(folder, ignore_errors=True)
