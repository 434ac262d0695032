"""Inductor's disk cache, in a folder of our own in which every file has a recorded checksum.

Inductor loads whatever it finds, and a truncated library crashes the process. Its keys already cover the graph,
the settings and torch's version, so a stale entry is never asked for.
"""

import contextlib
import json
import os
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from blockloom.blocks.diskcache import cache_folder

MAX_BYTES = 2**30  # past this, the next process starts afresh

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_lock = threading.RLock()
_audited: set[Path] = set()


@contextlib.contextmanager
def checked_cache() -> Iterator[None]:
    """Point Inductor at the folder, for one compilation. Other processes wait their turn."""
    folder = cache_folder("inductor")
    ledger = folder.with_suffix(".json")
    with _lock, FileLock(folder.with_suffix(".lock")):
        sums = _read(ledger)
        before = _stamps(folder)
        oversized = folder not in _audited and sum(size for size, _ in before.values()) > MAX_BYTES
        for name in list(before):
            # A file with no checksum was left by a process that was killed while it compiled.
            if oversized or name not in sums or (folder not in _audited and sums[name] != _checksum(folder / name)):
                (folder / name).unlink()
                del before[name]
        _audited.add(folder)

        outer = os.environ.get(_VARIABLE)
        os.environ[_VARIABLE] = str(folder)
        try:
            yield
        finally:
            if outer is None:
                del os.environ[_VARIABLE]
            else:
                os.environ[_VARIABLE] = outer

        after = _stamps(folder)
        if after != before:
            sums = {n: sums[n] if before.get(n) == stamp else _checksum(folder / n) for n, stamp in after.items()}
            with contextlib.suppress(OSError):  # an unreadable ledger only empties the cache
                ledger.write_text(json.dumps(sums))


def _read(ledger: Path) -> dict[str, int]:
    try:
        return dict(json.loads(ledger.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of every file but Triton's and its tuning results, which are written at any time."""
    stamps, skip = {}, len(str(folder)) + 1
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "triton"]
        for name in (name for name in names if not name.endswith(".best_config")):
            path = os.path.join(parent, name)
            status = os.stat(path)
            stamps[path[skip:]] = status.st_size, status.st_mtime_ns
    return stamps


def _checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())
