"""Running Inductor with our cache folder, on machines as they come: odd paths, and other processes beside us."""

import atexit
import hashlib
import os
import re
import shlex
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import filelock
import llvmlite.binding as llvm
import torch

from blockloom.blocks import torch_internals
from blockloom.blocks.cpu.target import X86
from blockloom.common.diskcache import cache_folder

from .failures import causes

_T = TypeVar("_T")

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_LOCK_SECONDS = 20  # a running process builds a kernel sooner; one that was suspended may never
_settings_lock = threading.RLock()
_private_folder: Path | None = None  # in place of the shared one, once a process has kept us waiting there


def folder_name() -> str:
    """Each kind of processor has its own. Inductor would load another's graphs, which then write out of bounds."""
    features = llvm.get_host_cpu_features().flatten() if X86 else ""
    processor = llvm.get_host_cpu_name(), features, torch.backends.cpu.get_cpu_capability()
    return f"inductor-{hashlib.sha256(repr(processor).encode()).hexdigest()[:12]}"


def with_cache(compile: Callable[[], _T]) -> _T:
    """Run a compilation. If another process holds a file that it needs for too long, do without the shared folder."""
    global _private_folder
    with _settings_lock:
        try:
            with _configured():
                return compile()
        except Exception as error:
            if _private_folder is not None or not any(isinstance(e, filelock.Timeout) for e in causes(error)):
                raise
        _private_folder = Path(tempfile.mkdtemp(prefix="blockloom-"))
        atexit.register(shutil.rmtree, _private_folder, ignore_errors=True)
        torch_internals.clear_inductor_memory()
        with _configured():
            return compile()


@contextmanager
def _configured() -> Iterator[None]:
    folder, outer = _private_folder or cache_folder(folder_name()), os.environ.get(_VARIABLE)
    headers = _private_folder / "precompiled_headers" if _private_folder else None
    try:
        with torch_internals.inductor_overrides(_path_quoter(folder), _LOCK_SECONDS, headers):
            os.environ[_VARIABLE] = str(folder)
            yield
    finally:
        if outer is None:
            os.environ.pop(_VARIABLE, None)
        else:
            os.environ[_VARIABLE] = outer


def _path_quoter(folder: Path) -> Callable[[str], str]:
    """Inductor pastes most paths into a command line unquoted, and then splits that at spaces and quotes."""
    places: list[str | Path] = [folder, tempfile.gettempdir(), Path(torch.__file__).parent, sys.prefix, sys.base_prefix]
    paths = {spelling for place in places for spelling in (str(place), os.path.realpath(place))}
    if os.path.isfile(compiler := os.environ.get("CXX", "")):
        paths.add(compiler)
    awkward = sorted((path for path in paths if re.search(r"""[\s'"\\]""", path)), key=len, reverse=True)
    if not awkward or os.name == "nt":
        return str
    unquoted = re.compile(f"(?<!')(?:{'|'.join(map(re.escape, awkward))})")
    return lambda command: unquoted.sub(lambda match: shlex.quote(match[0]), command)
