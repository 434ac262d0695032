"""Compiled kernels on disk, so that only the first process to need one pays for Numba.

Processes share the folder without locks: each file appears by one rename, and carries a checksum.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from blockloom.common.diskcache import cache_folder
from blockloom.common.errors import CheckpointError
from blockloom.common.files import write_file

from . import target

ArgumentType = torch.dtype | type[int]
Signature = tuple[str, tuple[ArgumentType, ...]]
"""A kernel, as `module:function`, and the types of its arguments."""

_HEADER = b"Blockloom kernel\n"  # followed by the checksum and the object code
_CHECKSUM_BYTES = 32


def object_code(kernel: str, types: Sequence[ArgumentType]) -> bytes:
    """The kernel `module:function` for these types of arguments: from the cache if it is intact there, or compiled."""
    module, function = kernel.split(":")
    module = importlib.util.resolve_name(module, __package__)
    key, path = _key_and_path(kernel, types)

    def file_content(code: bytes) -> bytes:
        return _HEADER + hashlib.sha256(key + code).digest() + code

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[len(_HEADER) + _CHECKSUM_BYTES :]
        if stored == file_content(code):
            return code

    from .codegen import compile_kernel  # imports Numba, which is slow

    code = compile_kernel(getattr(importlib.import_module(module), function), types)
    with contextlib.suppress(CheckpointError):  # a full disk costs the next process some time, and nothing else
        write_file(path, file_content(code), lambda existing: existing.read_bytes().startswith(_HEADER))
    return code


def is_cached(kernel: str, types: Sequence[ArgumentType]) -> bool:
    return _key_and_path(kernel, types)[1].is_file()


def _key_and_path(kernel: str, types: Sequence[ArgumentType]) -> tuple[bytes, Path]:
    module, function = kernel.split(":")
    fingerprint = _fingerprint(importlib.util.resolve_name(module, __package__))
    key = hashlib.sha256(repr((kernel, tuple(types), fingerprint)).encode())
    return key.digest(), cache_folder("kernels") / f"{function}-{key.hexdigest()[:24]}"


@cache
def _fingerprint(module: str) -> tuple[str, ...]:
    """Everything that shapes the code of a kernel in `module`, which may lie outside this folder."""
    spec = importlib.util.find_spec(module)
    assert spec is not None
    own_source = hashlib.sha256(Path(str(spec.origin)).read_bytes()).hexdigest()
    versions = map(importlib.metadata.version, ("numba", "llvmlite"))
    return folder_digest(Path(__file__).parent), own_source, target.CPU_NAME, target.FEATURES, *versions


def folder_digest(folder: Path) -> str:
    """A hash of the names and contents of all Python files under `folder`."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        if path.is_file():  # an editor's lock file may be a link to nothing
            digest.update(path.relative_to(folder).as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
