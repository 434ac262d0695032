"""What a benchmark is asked to do, checked before any model is made."""

import os
from collections.abc import Sequence
from itertools import product
from typing import cast

import torch

from blockloom.common.arguments import Length, as_length, require_count
from blockloom.common.errors import InputError
from blockloom.common.progress import Progress, silent
from blockloom.compile.quantize import Quantize
from blockloom.compile.regions import at_full_speed, check_backend
from blockloom.compile.sharding.layout import Layout, LayoutOptions
from blockloom.graphs.devices import Device, Dtype, resolve_device
from blockloom.graphs.model import Model
from blockloom.specs import load_spec
from blockloom.specs.loading import SpecSource

from .llama_bench import Program, check_formats
from .systems import check_peer

Case = tuple[int, int]
"""How many prompts run at once, and their length."""


class BenchOptions(LayoutOptions, total=False):
    """The keyword arguments of `benchmark` and `compare`."""

    concurrency: Sequence[int]
    """Numbers of clients, each of which streams one reply after another. It adds throughput against latency."""
    dtype: Dtype | None
    device: Device | None
    backend: str
    quantize: Quantize
    overrides: dict[str, object] | None
    revision: str | None
    breakdown: bool
    """Whether to time each block too, in the last case."""
    peer_python: str | None
    """The interpreter that runs the peers in `against`."""
    llama_bench: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    """More peers: paths to `llama-bench` programs, each followed by any arguments. Their output is not checked."""
    peer_formats: str | Sequence[str]
    """The GGUF formats that those programs run; by default, the one that matches our weights."""
    progress: Progress
    on_skip: Progress
    """Is told of each thing that is left out, and why, as soon as that is known."""


class Plan:
    def __init__(
        self,
        against: str | Sequence[str],
        batch_sizes: Sequence[int],
        contexts: Sequence[Length],
        new_tokens: int,
        repeats: int,
        options: BenchOptions,
    ) -> None:
        if unknown := options.keys() - BenchOptions.__annotations__.keys():
            raise InputError(f"{min(unknown)}: unknown option of the benchmark")
        self.options, self.new_tokens, self.repeats = options, new_tokens, repeats
        self.progress, self.backend = options.get("progress", silent), at_full_speed(options.get("backend", "inductor"))

        self.against = [against] if isinstance(against, str) else list(dict.fromkeys(against))
        for name in self.against:
            check_peer(name, options.get("peer_python"))
        commands, formats = options.get("llama_bench", ()), options.get("peer_formats", ())
        commands = [commands] if isinstance(commands, str | os.PathLike) else commands
        self.programs = [Program.find(command) for command in dict.fromkeys(os.fspath(c) for c in commands)]
        self.peer_formats = [formats] if isinstance(formats, str) else formats
        check_formats(self.peer_formats)
        if self.peer_formats and not self.programs:
            raise InputError("peer formats apply to llama-bench programs, and none was given")
        self.has_peers = bool(self.against or self.programs)

        concurrency = options.get("concurrency", ())
        if isinstance(contexts, str) or not all(isinstance(s, Sequence) and s for s in (batch_sizes, contexts)):
            raise InputError("batch_sizes and contexts must each be a list of at least one size")
        if not isinstance(concurrency, Sequence):
            raise InputError("concurrency must be a list of numbers of clients")
        counts = {"batch size": batch_sizes, "concurrency": concurrency, "repeats": [repeats]}
        for name, values in counts.items():
            for value in values:
                require_count(name, value)
        require_count("new_tokens", new_tokens, minimum=2)
        lengths = [as_length("context", context) for context in contexts]
        self.cases: list[Case] = list(dict.fromkeys(product(batch_sizes, lengths)))
        self.loads: list[Case] = list(dict.fromkeys(product(concurrency, lengths)))

        placement = {name: value for name, value in options.items() if name in LayoutOptions.__annotations__}
        self.placement = cast(LayoutOptions, placement)
        self.layout = Layout(options.get("device"), **self.placement)

    def check(self, source: Model | SpecSource) -> torch.device:
        """Refuse a source that this plan cannot time. Returns the device whose memory and limits count."""
        options, layout = self.options, self.layout
        if isinstance(source, Model):
            if options.get("dtype") or options.get("overrides") or options.get("revision") or layout != Layout():
                raise InputError(
                    "dtype, device, overrides, revision and layouts apply to a spec or a checkpoint, "
                    "not to a built model"
                )
            ranks, device = source.shard.ranks, source.device
        else:
            load_spec(source, revision=options.get("revision"))
            ranks, device = layout.ranks, resolve_device(layout.device)
        if ranks > 1 and self.has_peers:
            raise InputError("peers run in one process: time them without tensor_parallel and expert_parallel")
        if ranks > 1 and self.loads:
            raise InputError("clients would reach each rank in another order: use concurrency in one process")
        if layout.device_map is not None:  # the first accelerator stands for all, as the layers run in turn
            device = torch.accelerator.current_accelerator(check_available=True) or device
        check_backend(self.backend, device)
        return device
