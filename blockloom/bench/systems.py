"""The systems that a benchmark times: our engine, and each setting of each peer, on the same weights."""

import importlib.util
import json
import math
import subprocess
import sys
import time
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from blockloom.common.errors import BackendError, InputError
from blockloom.engine import Engine
from blockloom.graphs.checkpoints import save
from blockloom.graphs.model import Model
from blockloom.graphs.modules import formats_of
from blockloom.specs import GenerationSettings
from blockloom.specs.cost import dtype_name
from blockloom.specs.families.generation import unimplemented_settings

PEERS = ("transformers", "llama.cpp")


class System(Protocol):
    name: str
    setting: str

    def takes(self, rows: int) -> bool:
        """Whether it can run a batch of this many prompts."""

    def warm_up(self, ids: Tensor) -> None:
        """Wake its threads, and warm the CPU's caches, just before a timing."""

    def times(self, ids: Tensor, count: int) -> list[float]:
        """The seconds from the start until each of `count` greedy tokens is ready."""


class CheckedSystem(System):
    """A system that reads our prompts, so that its logits can be compared with ours."""

    bits: int  # of its narrowest weights or arithmetic

    @abstractmethod
    def logits(self, ids: Tensor) -> Tensor:
        """The logits of the first new token, [B, V]."""

    def takes(self, rows: int) -> bool:
        return True

    def warm_up(self, ids: Tensor) -> None:
        self.times(ids, 3)


class Ours(CheckedSystem):
    name = "blockloom"

    def __init__(self, engine: Engine) -> None:
        self.engine, model = engine, engine.model
        layouts = {format.layout for format in formats_of(model).values()}
        self.bits = min((8 // layout.per_byte for layout in layouts), default=8 * model.dtype.itemsize)
        mode = "eager" if engine.backend == "eager" else "compiled"
        weights = " and ".join([*sorted(layout.name for layout in layouts), dtype_name(model.dtype)])
        self.setting = f"{weights}, {mode}"
        # Peers choose plain greedy tokens, so the checkpoint's penalties, bans and stop strings are switched off.
        changed = model.generation.model_dump(exclude_defaults=True, exclude={"other", "eos_token_id"})
        self.plain: dict[str, Any] = GenerationSettings().model_dump(include=set(changed))
        self.plain |= unimplemented_settings(model.generation)

    def times(self, ids: Tensor, count: int) -> list[float]:
        start = time.perf_counter()
        return [time.perf_counter() - start for _ in self.engine.stream(ids, count, ignore_eos=True, **self.plain)]

    def logits(self, ids: Tensor) -> Tensor:
        return self.engine.logits(ids)[:, -1].float().cpu()


class Peer(CheckedSystem):
    """One setting of a peer, in a worker process."""

    def __init__(self, python: str, folder: Path, bits: int, **options: object) -> None:
        self.name, self.setting, self.bits = str(options["peer"]), f"{options['dtype']}, {options['mode']}", bits
        self.step_seconds = math.inf  # its fastest decoding so far
        self.log, self.saved = folder / f"{self.name} {self.setting}.log", folder / "logits.npy"
        # -P keeps this folder's modules from shadowing the peer's own.
        command = [python, "-P", str(Path(__file__).with_name("peer_worker.py")), json.dumps(options)]
        try:
            with self.log.open("w") as log:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0
                )
        except OSError as error:
            raise BackendError(f"{python}: {error.strerror}") from None

    def times(self, ids: Tensor, count: int, logits: Path | None = None) -> list[float]:
        assert self.process.stdin
        assert self.process.stdout
        request = {"ids": ids.tolist(), "count": count, "logits": logits and str(logits)}
        try:
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            times: list[float] = json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            self.process.wait()
            last = ["no message", *self.log.read_text(errors="replace").strip().splitlines()][-1]
            raise BackendError(f"{self.name} ({self.setting}) failed: {last[:300]}") from None
        if count > 1:
            self.step_seconds = min(self.step_seconds, (times[-1] - times[0]) / (count - 1))
        return times

    def logits(self, ids: Tensor) -> Tensor:
        self.times(ids, 1, self.saved)
        return torch.from_numpy(np.load(self.saved))

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def check_peer(name: str, python: str | None) -> None:
    if name not in PEERS:
        raise InputError(f"the peers are {' and '.join(PEERS)}, not {name!r}")
    if name == "llama.cpp" and python is None and importlib.util.find_spec("llama_cpp") is None:
        raise BackendError(
            'llama.cpp is not installed: CMAKE_ARGS=-DGGML_NATIVE=ON pip install ".[llama-cpp]" builds it'
        )


def gguf_formats(model: Model, bits: int) -> list[str]:
    """The formats that match our weights, which have this many bits."""
    if bits <= 8:
        return [f"q{bits}_0"]
    return ["f32"] if model.dtype == torch.float32 else ["f16", "bf16"]


def start_peers(
    name: str, model: Model, bits: int, rows: int, length: int, folder: Path, python: str | None
) -> Iterator[Peer]:
    """Each setting that might be the peer's best, started once the caller has tried the one before."""
    shared = {
        "peer": name,
        "threads": torch.get_num_threads(),
        "device": str(model.device),
        "rows": rows,
        "length": length,
    }
    own, python = dtype_name(model.dtype), python or sys.executable
    if name == "transformers":
        save(model, path := folder / name, format="transformers")

        def start(dtype: str, mode: str) -> Peer:
            narrowest = 8 * min(model.dtype.itemsize, getattr(torch, dtype).itemsize)
            return Peer(python, folder, narrowest, path=str(path), dtype=dtype, mode=mode, **shared)

        step_times = []
        for dtype in dict.fromkeys([own, "float32"] if model.device.type == "cpu" else [own]):
            for mode in ["eager", "expert loop"] if model.spec.has_experts else ["eager"]:
                peer = start(dtype, mode)
                yield peer
                step_times.append((peer.step_seconds, dtype))
        yield start(min(step_times)[1], "compiled")  # it takes minutes, so only in the dtype that decoded fastest
        return

    from blockloom.graphs.checkpoints.gguf import Weights, write_gguf

    for kind in gguf_formats(model, bits):
        write_gguf(model, path := folder / f"{kind}.gguf", cast(Weights, kind))
        for mode in ("flash attention", "plain attention"):  # its keys and values have 16 bits at most
            yield Peer(python, folder, min(bits, 16), path=str(path), dtype=kind.upper(), mode=mode, **shared)
