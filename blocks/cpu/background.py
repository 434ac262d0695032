"""Compiling kernels into the cache in a process of the lowest priority, which nobody waits for."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import torch

from blockloom.common.diskcache import cache_folder, is_temporary

from .kernel_cache import Signature, is_cached, object_code

LOCK = "compiling.lock"  # in the kernels' folder; the process holds it until it ends

_PROGRAM = f"import os, sys; os.nice(19); from {__name__} import compile_all; compile_all(*sys.argv[1:])"


def compile_in_background(signatures: Iterable[Signature]) -> None:
    """Start such a process, unless one is at work on this cache already."""
    import fcntl  # not on Windows, which has no kernels

    missing = [(kernel, list(map(str, types))) for kernel, types in signatures if not is_cached(kernel, types)]
    folder = cache_folder("kernels")
    if not missing or is_temporary(folder):
        return
    # It finds its modules where this process does. With -P, it does not look in the working folder as well.
    places = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "BLOCKLOOM_CACHE_DIR": str(folder.parent)}
    with suppress(OSError), open(folder / LOCK, "ab") as lock:  # a failure costs later processes some time, no more
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, lock.name, json.dumps(missing)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=os.environ | places,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


def compile_all(lock: str, signatures: str) -> None:
    """What that process does."""
    types = {str(kind): kind for kind in (int, *vars(torch).values()) if kind is int or isinstance(kind, torch.dtype)}
    for kernel, names in json.loads(signatures):
        if os.path.exists(lock):  # or the cache has been deleted, and should stay so
            object_code(kernel, [types[name] for name in names])
