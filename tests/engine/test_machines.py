"""Compiling on machines as they come: odd paths, other processes, a broken compiler, a container's CPU quota."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import joblib
import psutil
import pytest
import torch

from blockloom.compile.inductor_cache import folder_name
from blockloom.compile.regions import has_compiler
from blockloom.graphs import devices

needs_compiler = pytest.mark.skipif(not has_compiler(), reason="Inductor needs a C++ compiler")

PROGRAM = """
import blockloom as bl
from blockloom.compile import inductor_cache
inductor_cache._LOCK_SECONDS = 1
blocks, schedule = {"f": {"kind": "mlp", "intermediate_size": 9}}, {"ffn": [{"use": "f"}]}
model = bl.build({"vocab_size": 50, "hidden_size": 8, "num_layers": 1, "blocks": blocks, "schedule": schedule})
compiled, eager = (bl.Engine(model, 1, 16, backend).logits([[1]], decode_last=1) for backend in ("inductor", "eager"))
assert compiled.allclose(eager, atol=1e-6)
"""


def run(**environment):
    command = [sys.executable, "-c", PROGRAM]
    as_a_user = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_VEC_ISA_OK"}
    return subprocess.run(command, env=as_a_user | environment, capture_output=True, text=True, timeout=900)


@needs_compiler
@pytest.mark.slow
def test_awkward_paths_a_users_files_and_a_suspended_neighbour(tmp_path):
    cache, temporary, packages = (tmp_path / name for name in ("it's my cache", "my tmp", "Ann's packages"))
    temporary.mkdir()
    packages.symlink_to(Path(torch.__file__).parents[1])
    (notes := cache / folder_name() / "notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(packages)]))
    places = {"BLOCKLOOM_CACHE_DIR": str(cache), "TMPDIR": str(temporary), "PYTHONPATH": paths}
    done = run(**places)
    assert done.returncode == 0, done.stderr
    assert notes.read_text() == "mine"

    # As if a process had been suspended while it built the kernels: it holds their locks, and they don't exist yet.
    shutil.rmtree(cache / "graphs")
    libraries = list(cache.rglob("*.main.so"))
    locks = [
        filelock.FileLock(cache / folder_name() / "locks" / f"{path.name.split('.')[0]}.lock") for path in libraries
    ]
    assert locks
    for library, lock in zip(libraries, locks, strict=True):
        library.unlink()
        lock.acquire()
    done = run(**places)
    assert done.returncode == 0, done.stderr
    assert not any(library.exists() for library in libraries)


@needs_compiler
@pytest.mark.slow
def test_a_compilers_failure_shows_its_message(tmp_path):
    compiler = tmp_path / "g++"
    failure = 'case "$*" in *.cpp*|*.hpp*) echo "fatal error: Python.h: No such file" >&2; exit 1;; esac'
    compiler.write_text(f'#!/bin/sh\n{failure}\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    last = run(CXX=str(compiler), BLOCKLOOM_CACHE_DIR=str(tmp_path / "cache")).stderr.splitlines()[-1]
    assert "BackendError: embedding did not compile (fatal error: Python.h: No such file" in last


@pytest.mark.parametrize(
    ("quota", "threads", "variable", "expected"),
    [(2, 32, None, [2]), (64, 32, None, []), (2, 5, None, []), (2, 32, "32", [])],
)
def test_torchs_default_threads_are_lowered_to_a_containers_quota(monkeypatch, quota, threads, variable, expected):
    changes = []
    monkeypatch.setattr(joblib, "cpu_count", lambda: quota)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 64 if logical else 32)
    monkeypatch.setattr(devices, "_allowed_cores", lambda: range(64))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch, "set_num_threads", changes.append)
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    devices.fit_threads_to_cpu_quota.__wrapped__()
    assert changes == expected


def test_processors_with_other_vectors_do_not_share_inductors_cache(monkeypatch):
    """They may share a home folder, and Inductor's own keys leave the processor out."""
    own = folder_name()
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "another")
    assert folder_name() != own
