"""One model's part in a benchmark: its engine, its peers, and what has been measured of them."""

import contextlib
import math
import platform
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from blockloom.blocks.cpu.target import CPU_NAME
from blockloom.common.errors import BackendError, BlockloomError, InputError
from blockloom.common.progress import silent
from blockloom.engine import Engine
from blockloom.engine.profiling import block_seconds
from blockloom.graphs.devices import tensor_bytes
from blockloom.graphs.model import Model
from blockloom.models import obtain
from blockloom.specs.loading import SpecSource
from blockloom.specs.sharding.plan import cache_bytes

from .contenders import contenders
from .limits import Limits, decode_bytes, decode_flops, prefill_flops
from .llama_bench import working_settings
from .load import Round, run_clients, summarise_load
from .memory import memory_in_use, memory_watch
from .plan import Case, Plan
from .report import Report, Result
from .systems import Ours, Peer, System, gguf_formats, start_peers

_WARM_UP_TOKENS = 3  # a step is compiled on its first run and captured on its second


class Design:
    """The methods are in the order in which a benchmark calls them. `stack` ends the peers and deletes their files."""

    def __init__(self, source: Model | SpecSource, name: str | None, plan: Plan, stack: contextlib.ExitStack) -> None:
        self.plan, self._stack, options = plan, stack, plan.options
        self.skipped: list[str] = []
        self._device = plan.check(source)
        self._generator = torch.Generator().manual_seed(0)
        self._held_bytes = self._peak_bytes = 0  # what this design has added to the process, now and at most
        with self._watched():
            plan.progress(f"Making {name or 'the model'}")
            # Peers need the unquantised weights. Without peers, quantise while loading, which takes less memory.
            quantize, self._owns_model = options.get("quantize"), not isinstance(source, Model)
            if not isinstance(source, Model):
                how = options.get("dtype"), options.get("device"), None if plan.has_peers else quantize, "bfloat16"
                revision = options.get("revision")
                source = obtain(source, options.get("overrides"), *how, revision=revision, **plan.placement)
            self.model, self.name, started = source, name or source.spec.name, time.perf_counter()
            self.cases, self.loads = self._fitting()
            rows, context = map(max, zip(*self.cases, *self.loads, strict=True))
            self.engine = Engine(
                source,
                rows,
                context + self._room,
                plan.backend,
                quantize,
                prefix_cache_bytes=0,  # no prompt comes twice, so saved prefixes would only add to the memory
                progress=plan.progress,
            )
        self._first_token_seconds = time.perf_counter() - started
        self.ours = Ours(self.engine)
        self._peers: dict[str, Iterator[Peer]] = {}  # the settings of each peer that can run it
        self._systems: dict[System, float | None] = {self.ours: 0.0}  # with their logits' distance from ours
        self._working_bytes: dict[Case, int] = {}
        self._runs: dict[Case, dict[System, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
        self._rounds: dict[Case, list[Round]] = defaultdict(list)

    @property
    def _room(self) -> int:
        """The tokens that must fit after a prompt."""
        return max(self.plan.new_tokens, _WARM_UP_TOKENS)

    def _fitting(self) -> tuple[list[Case], list[Case]]:
        """The plan's cases and loads that are within the model's learned positions."""
        plan, limit = self.plan, self.model.spec.learned_positions
        too_long = {context for _, context in plan.cases if limit and context + self._room > limit}
        cases, loads = ([case for case in wanted if case[1] not in too_long] for wanted in (plan.cases, plan.loads))
        if too_long:
            reason = f"{self.name} has learned {limit:,} positions, too few to reply after {min(too_long):,} tokens"
            if not cases:
                raise InputError(reason)
            self._skip(reason)
        return cases, loads

    def try_peer(self, name: str) -> str | None:
        """Convert the model for a peer, and have it generate two tokens. If it cannot, this returns the reason."""
        plan, rows = self.plan, max(rows for rows, _ in self.cases)
        plan.progress(f"Checking that {name} runs {self.name}")
        arguments = self.ours.bits, rows, self.engine.max_length, self._folder(), plan.options.get("peer_python")
        settings = map(self._closed_at_end, start_peers(name, self.model, *arguments))
        failures = []
        try:
            for peer in settings:
                try:
                    peer.times(self._new_prompts(1, 2), 2)
                except BackendError as error:
                    failures.append(str(error))
                    continue
                peer.step_seconds = math.inf  # the other settings will not have run so small a case
                self._peers[name] = chain([peer], settings)
                for failure in failures:
                    self._skip(failure)
                return None
        except BlockloomError as error:  # the peer's format cannot hold the model
            failures.append(str(error))
        self._skip(reason := f"{name} cannot run {self.name}: {failures[0]}")
        return reason

    def try_programs(self) -> None:
        plan, reasons = self.plan, list[str]()
        if plan.programs:
            formats = plan.peer_formats or gguf_formats(self.model, self.ours.bits)[:1]
            peers = working_settings(plan.programs, formats, self.model, self._folder(), reasons, plan.progress)
            self._systems |= dict.fromkeys(peers)
            if max(rows for rows, _ in self.cases) > 1:
                reasons.append("llama-bench runs one prompt at a time, so it is timed only at batch size 1")
        if plan.has_peers and self.loads:
            reasons.append("peers are not timed with concurrent clients")
        for reason in reasons:
            self._skip(reason)

    def warm_up(self) -> None:
        """Compile and capture all that will be timed, and see how much memory each case takes."""
        ours, plan, longest = self.ours, self.plan, 2 * self.engine.prefill_chunk
        with self._watched():
            started = time.perf_counter()
            ours.times(self._new_prompts(*self.cases[0]), 1)
            self._first_token_seconds += time.perf_counter() - started
            shapes = [(rows, min(context, longest)) for rows, context in self.cases]
            if self.loads:  # clients come and go, so a step may have any number of rows
                clients, shortest = max(rows for rows, _ in self.loads), min(context for _, context in self.loads)
                shapes += [(rows, min(shortest, 16)) for rows in range(1, clients + 1)]
            for rows, context in dict.fromkeys(shapes):
                plan.progress(f"Warming up {self.name} on {rows} × {context:,} tokens")
                ours.times(self._new_prompts(rows, context), _WARM_UP_TOKENS)
        for rows, context in self.cases:
            plan.progress(f"Measuring the memory of {self.name} on {rows} × {context:,} tokens")
            with self._watched() as memory:
                ours.times(self._new_prompts(rows, context), _WARM_UP_TOKENS)
            self._working_bytes[rows, context] = memory[1] - memory[0]
        prompts = [self._new_prompts(*case) for case in self.cases]
        for settings in self._peers.values():
            self._systems |= contenders(settings, ours, prompts, plan.new_tokens, self._skip, plan.progress)

    def time(self, case: Case) -> None:
        """One run of each system, on the same prompts."""
        prompts = self._new_prompts(*case)
        for system in self._systems:
            if system.takes(len(prompts)):
                if self.plan.has_peers:
                    time.sleep(0.02)  # until the last system's threads have stopped spinning
                system.warm_up(self._new_prompts(*case)[:, :16])
                self._runs[case][system].append(system.times(prompts, self.plan.new_tokens))

    def time_load(self, load: Case) -> None:
        clients, context = load
        self.ours.warm_up(self._new_prompts(1, context)[:, :16])
        rounds = self._rounds[load]
        rounds.append(
            run_clients(self.ours, clients, lambda: self._new_prompts(1, context), self.plan.new_tokens, len(rounds))
        )

    def report(self, limits: dict[Case, Limits], overall: Limits, runtime_bytes: int) -> Report:
        model, engine, device = self.model, self.engine, self.model.device
        kept = {weight.data_ptr() for weight in engine.model.parameters()}
        peers_copy = 0  # the bytes of unquantised weights that were loaded only for the peers
        if self._owns_model:
            peers_copy = sum(weight.nbytes for weight in model.parameters() if weight.data_ptr() not in kept)
        machine = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {CPU_NAME}"
        wants_breakdown = self.plan.options.get("breakdown")
        return Report(
            model=self.name,
            machine=machine if model.shard.ranks == 1 else f"{machine}, rank {model.shard.rank} of {model.shard}",
            threads=torch.get_num_threads(),
            compiled=engine.backend != "eager",
            compile_seconds=engine.compile_seconds,
            first_token_seconds=self._first_token_seconds,
            weight_bytes=tensor_bytes(engine.model),
            cache_bytes=engine.cache_bytes,
            peak_bytes=runtime_bytes + self._peak_bytes - peers_copy,
            runtime_bytes=runtime_bytes,
            limits=overall,
            results=[result for case in self.cases for result in self._results(case, limits[case])],
            skipped=self.skipped,
            breakdown=block_seconds(engine, self._new_prompts(*self.cases[-1])) if wants_breakdown else None,
            loads=[summarise_load(self.ours.setting, *load, self._rounds[load]) for load in self.loads],
        )

    def _results(self, case: Case, limits: Limits) -> Iterator[Result]:
        (rows, context), runs, model, steps = case, self._runs[case], self.engine.model, self.plan.new_tokens - 1
        spec = model.spec
        cache = int(cache_bytes(spec, model.shard, spec.placements, context + steps + 1, rows, model.dtype))
        memory = cache, tensor_bytes(model) + cache + self._working_bytes[case]
        middle = context + steps // 2
        reading = decode_bytes(model, rows, middle) / limits.bandwidth
        multiplying = decode_flops(model, rows, middle) / limits.matmul_rate
        phases = {
            "prefill": (rows * context, prefill_flops(model, rows, context) / limits.matmul_rate),
            "decode": (rows, max(reading, multiplying)),
        }
        for phase, (tokens, floor) in phases.items():
            spans = {s: [t[0] if phase == "prefill" else (t[-1] - t[0]) / steps for t in ts] for s, ts in runs.items()}
            medians = {system: statistics.median(own) for system, own in spans.items()}
            for name in dict.fromkeys(system.name for system in runs):
                best = min((system for system in runs if system.name == name), key=medians.__getitem__)
                seconds = medians[best]
                rates = tokens / seconds, tokens / max(spans[best]), tokens / min(spans[best])
                ratios = floor / seconds, seconds / medians[self.ours], self._systems[best]
                sizes = memory if best is self.ours else (None, None)
                yield Result(name, best.setting, phase, rows, context, *rates, seconds, *ratios, *sizes)

    def _new_prompts(self, rows: int, context: int) -> Tensor:
        """Every run gets its own, so that no system can reuse their state."""
        return torch.randint(self.model.spec.vocab_size, (rows, context), generator=self._generator)

    def _skip(self, reason: str) -> None:
        self.skipped.append(reason)
        self.plan.options.get("on_skip", silent)(reason)

    def _folder(self) -> Path:
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="blockloom-")))

    def _closed_at_end(self, peer: Peer) -> Peer:
        self._stack.callback(peer.close)
        return peer

    @contextlib.contextmanager
    def _watched(self) -> Iterator[list[int]]:
        """Count the memory that is taken meanwhile as this design's. Other designs share the process."""
        with memory_watch(self._device) as memory:
            yield memory
        self._peak_bytes = max(self._peak_bytes, self._held_bytes + memory[1] - memory[0])
        self._held_bytes += memory_in_use(self._device) - memory[0]
