"""Timing a spec through the engine, as users run it. Probes and finalists are timed alike."""

import hashlib
import statistics
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from blockloom import blocks, engine, graphs
from blockloom import compile as compiling
from blockloom.common.progress import Progress
from blockloom.compile.regions import at_full_speed
from blockloom.engine import Engine
from blockloom.engine.profiling import decode_seconds, seconds
from blockloom.models import build
from blockloom.specs import ModelSpec

from .drift import busy_seconds
from .space import Workload

_STEPS = 16  # of which a timing of decode is the median


@cache
def code_version() -> str:
    """Changes with torch, and with any of our code that a step runs."""
    folders = [Path(package.__path__[0]) for package in (blocks, graphs, compiling, engine)]
    sources = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return f"{torch.__version__} {hashlib.sha256(sources).hexdigest()}"


class Stopwatch:
    """An engine with fresh weights, compiled and warm. Each timing calls `before` ahead of each timed run."""

    def __init__(self, spec: ModelSpec, load: Workload, device: torch.device, backend: str, progress: Progress) -> None:
        model = build(spec, dtype=load.dtype, device=device)
        backend = at_full_speed(backend)
        self.engine = Engine(model, load.batch_size, load.context, backend, prefix_cache_bytes=0, progress=progress)
        self.load, self.device, self.generator = load, device, torch.Generator().manual_seed(0)
        for _ in range(2):  # the first run compiles, and the second records
            self.prefill()
        self.decode()

    def prefill(self, before: Callable[[], object] = lambda: None) -> float:
        """Seconds from the prompt to its first token."""
        prompts = self._random_ids(self.load.prompt_length)
        seconds(before, self.device)
        return busy_seconds(lambda: self.engine.generate(prompts, 1, ignore_eos=True), self.device)

    def decode(self, before: Callable[[], object] = lambda: None) -> float:
        """Seconds for a token at the end of the context."""
        spans = []
        for _ in range(_STEPS):
            tokens = self._random_ids(1).flatten().tolist()  # fresh weights repeat one token, and so its experts
            seconds(before, self.device)
            spans.append(decode_seconds(self.engine, tokens, self.load.context, busy_seconds))
        return statistics.median(spans)

    def _random_ids(self, length: int) -> torch.Tensor:
        shape = self.load.batch_size, length
        return torch.randint(self.engine.model.spec.vocab_size, shape, generator=self.generator)


def speeds(load: Workload, prefill: float, decode: float) -> dict[str, float]:
    """Tokens a second over the whole batch, from seconds."""
    return {"prefill_speed": load.batch_size * load.prompt_length / prefill, "decode_speed": load.batch_size / decode}
