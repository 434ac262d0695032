"""The benchmark's procedure: warm up, check that the systems agree, then time them in turns."""

import contextlib
import math
import os
import platform
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import psutil
import torch
from torch import Tensor

from blockloom.blocks.cpu.target import CPU_NAME
from blockloom.common.arguments import require_count
from blockloom.common.errors import BackendError, InputError
from blockloom.common.progress import Progress, silent
from blockloom.compile.quantize import Quantize
from blockloom.compile.regions import at_full_speed, check_backend
from blockloom.compile.sharding.device_map import DeviceMap, MaxMemory
from blockloom.compile.sharding.layout import Layout, LayoutOptions
from blockloom.engine import Engine
from blockloom.engine.profiling import block_seconds
from blockloom.graphs.devices import Device, Dtype, resolve_device, tensor_bytes
from blockloom.graphs.model import Model
from blockloom.models import obtain
from blockloom.specs.loading import SpecSource

from .limits import Limits, Probes, decode_bytes, prefill_flops
from .llama_bench import Program, check_formats, working_settings
from .report import Report, Result
from .systems import CheckedSystem, Ours, Peer, System, check_peer, gguf_formats, start_peers

_TOLERANCE = {8: 0.2, 16: 0.08}  # by the narrower system's bits; unrelated logits differ by about 1.4
_UNRELATED = 0.5  # no setting of the same model is this far off
_PROBES = 5  # the least number of prompts whose logits are compared, in each case
_CONTENDER = 0.75  # a peer's setting is kept if it reaches this share of the best one's speed in any case or phase


def benchmark(
    source: Model | SpecSource,
    against: str | Sequence[str] = (),
    batch_sizes: Sequence[int] = (1,),
    contexts: Sequence[int] = (16, 512),
    new_tokens: int = 64,
    repeats: int = 5,
    *,
    dtype: Dtype | None = None,
    device: Device | None = None,
    backend: str = "inductor",
    quantize: Quantize = None,
    overrides: dict[str, object] | None = None,
    revision: str | None = None,
    breakdown: bool = False,
    peer_python: str | None = None,
    llama_bench: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    peer_formats: str | Sequence[str] = (),
    progress: Progress = silent,
    tensor_parallel: int = 1,
    expert_parallel: int = 1,
    device_map: DeviceMap | None = None,
    max_memory: MaxMemory | None = None,
) -> Report:
    """Time prefill and decode for each batch size and prompt length. A spec gets random weights, in bfloat16.

    `against` names peers, which get the same weights. `peer_python` is the interpreter that runs them.
    `llama_bench` gives more peers: paths to `llama-bench` programs, each followed by any arguments for it. They run
    the GGUF formats in `peer_formats`, by default those that match our weights. Their output is not checked.
    Of a model that is split over ranks, the report gives this rank's memory and limits.
    """
    against = [against] if isinstance(against, str) else list(dict.fromkeys(against))
    for name in against:
        check_peer(name, peer_python)
    commands = [llama_bench] if isinstance(llama_bench, str | os.PathLike) else llama_bench
    programs = [Program.find(command) for command in dict.fromkeys(map(os.fspath, commands))]
    peer_formats = [peer_formats] if isinstance(peer_formats, str) else peer_formats
    check_formats(peer_formats)
    if peer_formats and not programs:
        raise InputError("peer formats apply to llama-bench programs, and none was given")
    has_peers = bool(against or programs)
    if not all(isinstance(sizes, Sequence) and sizes for sizes in (batch_sizes, contexts)):
        raise InputError("batch_sizes and contexts must each be a list of at least one size")
    placement = LayoutOptions(
        tensor_parallel=tensor_parallel, expert_parallel=expert_parallel, device_map=device_map, max_memory=max_memory
    )
    layout = Layout(device, **placement)
    if has_peers and (source.shard.ranks if isinstance(source, Model) else layout.ranks) > 1:
        raise InputError("peers run in one process: time them without tensor_parallel and expert_parallel")
    if isinstance(source, Model) and (dtype or overrides or revision or layout != Layout()):
        raise InputError(
            "dtype, device, overrides, revision and layouts apply to a spec or a checkpoint, not to a built model"
        )
    for name, values in (("batch size", batch_sizes), ("context", contexts), ("repeats", [repeats])):
        for value in values:
            require_count(name, value)
    require_count("new_tokens", new_tokens, minimum=2)
    place = source.device if isinstance(source, Model) else resolve_device(layout.device)
    if device_map is not None:  # the first accelerator stands for all, as the layers run in turn
        place = torch.accelerator.current_accelerator(check_available=True) or place
    backend = at_full_speed(backend)
    check_backend(backend, place)
    rows, length = max(batch_sizes), max(contexts) + max(new_tokens, 3)

    with memory_watch(place) as memory:
        progress("Making the model")
        # Peers need the unquantised weights. Without peers, quantise while loading, which takes less memory.
        quantize_on_load = None if has_peers else quantize
        model = (
            source
            if isinstance(source, Model)
            else obtain(source, overrides, dtype, device, quantize_on_load, "bfloat16", revision=revision, **placement)
        )
        place = model.device
        started = time.perf_counter()
        engine = Engine(model, rows, length, backend, quantize, progress=progress)
        ours, generator = Ours(engine), torch.Generator().manual_seed(0)
        shapes = dict.fromkeys(product(batch_sizes, contexts))

        def new_prompts(shape: Sequence[int]) -> Tensor:
            """Every run gets its own, or the engine would reuse their saved state."""
            return torch.randint(model.spec.vocab_size, tuple(shape), generator=generator)

        cases = [new_prompts(shape) for shape in shapes]
        ours.times(cases[0], 1)
        first_token = time.perf_counter() - started
        for ids in cases:
            progress(f"Warming up on {len(ids)} × {ids.shape[1]:,} tokens")
            ours.times(new_prompts(ids.shape)[:, : 2 * engine.prefill_chunk], 3)
            ours.times(new_prompts(ids.shape), 1)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="blockloom-")))
        systems: dict[System, float | None] = {ours: 0.0}
        skipped: list[str] = []
        for name in against:
            peers = start_peers(name, model, ours.bits, rows, length, folder, peer_python)
            systems |= _contenders(peers, ours, cases, new_tokens, stack, skipped, progress)
        formats = peer_formats or gguf_formats(model, ours.bits)[:1]
        systems |= dict.fromkeys(working_settings(programs, formats, model, folder, skipped, progress))
        if programs and rows > 1:
            skipped.append("llama-bench runs one prompt at a time, so it is timed only at batch size 1")
        progress("Measuring the machine")
        probes, bandwidths = Probes(model.dtype, place), []
        results: list[Result] = []
        for ids in cases:
            runs: dict[System, list[list[float]]] = {system: [] for system in systems if system.takes(len(ids))}
            progress(f"Timing {len(ids)} × {ids.shape[1]:,} tokens")
            for _ in range(repeats):
                bandwidths.append(probes.bandwidth())
                prompts, lead_in = new_prompts(ids.shape), new_prompts(ids.shape)[:, :16]
                for system in runs:
                    if has_peers:
                        time.sleep(0.02)  # until the last system's threads have stopped spinning
                    system.warm_up(lead_in)
                    runs[system].append(system.times(prompts, new_tokens))
            limits = Limits(statistics.median(bandwidths[-repeats:]), probes.matmul_rate)
            results += _summarise(engine.model, ids, runs, systems, limits)

    kept = {weight.data_ptr() for weight in engine.model.parameters()}
    peers_copy = 0  # the bytes of unquantised weights that were loaded only for the peers
    if model is not source:
        peers_copy = sum(weight.nbytes for weight in model.parameters() if weight.data_ptr() not in kept)
    machine = torch.cuda.get_device_name(place) if place.type == "cuda" else f"{platform.machine()} {CPU_NAME}"
    return Report(
        model=model.spec.name,
        machine=machine if model.shard.ranks == 1 else f"{machine}, rank {model.shard.rank} of {model.shard}",
        threads=torch.get_num_threads(),
        compiled=backend != "eager",
        compile_seconds=engine.compile_seconds,
        first_token_seconds=first_token,
        weight_bytes=tensor_bytes(engine.model),
        cache_bytes=engine.cache_bytes,
        peak_bytes=max(memory) - peers_copy,
        runtime_bytes=memory[0],
        limits=Limits(statistics.median(bandwidths), probes.matmul_rate),
        results=results,
        skipped=skipped,
        breakdown=block_seconds(engine, cases[-1]) if breakdown else None,
    )


@contextlib.contextmanager
def memory_watch(device: torch.device) -> Iterator[list[int]]:
    """Yields the bytes in use at the start and, once it ends, at the peak: on GPUs, all that the process uses."""
    cards = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    process, done = psutil.Process(), threading.Event()

    def used() -> int:
        return sum(map(torch.cuda.max_memory_allocated, cards)) if cards else int(process.memory_info().rss)

    def watch() -> None:
        while not cards and not done.wait(0.005):  # a GPU's allocator keeps its own peak
            memory[1] = max(memory[1], used())

    for card in cards:
        torch.cuda.init()  # until then, the allocator knows no card by its number
        torch.cuda.reset_peak_memory_stats(card)
    memory, thread = [used()] * 2, threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield memory
    finally:
        done.set()
        thread.join()
        memory[1] = max(memory[1], used())


def _contenders(
    peers: Iterator[Peer],
    ours: Ours,
    cases: list[Tensor],
    new_tokens: int,
    stack: contextlib.ExitStack,
    skipped: list[str],
    progress: Progress,
) -> dict[System, float]:
    """The settings of one peer that are worth timing, warmed up, each with its logits' distance from ours."""

    def probe(system: CheckedSystem) -> list[Tensor]:
        """Logits for several prompts of each case, since rounding can send any one token to another expert."""
        logits = []
        for ids in cases:
            shifts = range(math.ceil(_PROBES / len(ids)))
            logits.append(torch.cat([system.logits(ids.roll(shift, 1)[:, :128]) for shift in shifts]))
        return logits

    expected = probe(ours)
    errors: dict[Peer, float] = {}
    trials: dict[Peer, Tensor] = {}
    for peer in peers:
        stack.callback(peer.close)
        progress(f"Trying {peer.name} ({peer.setting})")
        try:
            actual = probe(peer)
            for ids in cases:
                peer.times(ids, new_tokens)
            runs = [peer.times(ids, new_tokens) for ids in cases]
        except BackendError as error:
            skipped.append(str(error))
            continue
        distances = [(a - b).norm(dim=-1) / b.norm(dim=-1) for a, b in zip(actual, expected, strict=True)]
        errors[peer] = float(torch.stack([rows.median() for rows in distances]).max())
        if not errors[peer] <= _UNRELATED:
            raise _disagreement(peer, errors[peer])
        trials[peer] = torch.tensor([[run[0], run[-1] - run[0]] for run in runs])
        best = torch.stack(list(trials.values())).amin(0)
        for loser in [other for other, trial in trials.items() if (best < _CONTENDER * trial).all()]:
            loser.close()  # frees its copy of the weights
            del trials[loser]
    if not trials:
        raise BackendError(skipped[-1])
    # Low precision alone can move a setting's logits, so only the closest one must show that the model is the same.
    closest = min(errors, key=errors.__getitem__)
    if errors[closest] > _TOLERANCE.get(min(closest.bits, ours.bits), 1e-3):
        raise _disagreement(closest, errors[closest])
    return {peer: errors[peer] for peer in trials}


def _disagreement(peer: Peer, error: float) -> BackendError:
    return BackendError(f"the logits of {peer.name} ({peer.setting}) differ from ours by {error:.1%}")


def _summarise(
    model: Model, ids: Tensor, runs: dict[System, list[list[float]]], errors: dict[System, float | None], limits: Limits
) -> Iterator[Result]:
    rows, context = ids.shape
    steps = len(next(iter(runs.values()))[0]) - 1
    phases = {
        "prefill": (rows * context, prefill_flops(model, rows, context) / limits.matmul_rate),
        "decode": (rows, decode_bytes(model, rows, context + steps // 2) / limits.bandwidth),
    }
    for phase, (tokens, floor) in phases.items():
        spans = {s: [t[0] if phase == "prefill" else (t[-1] - t[0]) / steps for t in own] for s, own in runs.items()}
        medians = {system: statistics.median(own) for system, own in spans.items()}
        ours = next(iter(medians.values()))
        for name in dict.fromkeys(system.name for system in runs):
            best = min((system for system in runs if system.name == name), key=medians.__getitem__)
            seconds = medians[best]
            rates = tokens / seconds, tokens / max(spans[best]), tokens / min(spans[best])
            yield Result(
                name, best.setting, phase, rows, context, *rates, seconds, floor / seconds, seconds / ours, errors[best]
            )
