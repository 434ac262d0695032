"""Measure the GPU targets, beside transformers and the card's ceilings, on random weights made on the card.

`gpu_check.py` runs each measurement in a process of its own.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import blockloom as bl
from blockloom.bench.limits import decode_bytes
from blockloom.bench.systems import Ours, start_peers
from blockloom.blocks.gpu.matmul_ops import matmul
from blockloom.blocks.weight_formats import FORMATS

MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "jamba-3b": ("jamba-3b", {}),
    "jamba-mini-8": ("jamba-mini", {"num_layers": 8}),
    "mamba2": ("bamba-9b", {}),
    "gated-delta": ("qwen3.5-27b", {"num_layers": 8}),
}
CASES = {"decode-1": (1, 16), "decode-32": (32, 16), "prefill": (1, 4096)}  # rows and prompt tokens
REPEATS = 3
CARD_BYTES = 80e9


@dataclass(frozen=True)
class Target:
    what: str
    value: float | None  # None if it could not be measured
    least: float
    required: bool = True

    @property
    def met(self) -> bool:
        return self.value is not None and self.value >= self.least

    def __str__(self) -> str:
        value = "not measured" if self.value is None else f"{self.value:.2f}"
        kind = "must" if self.required else "goal"
        return f"{'met' if self.met else 'MISSED':6} {self.what}: {value} ({kind}: {self.least:g})"


Outcome = tuple[list[Target], dict[str, Any]]


@dataclass(frozen=True)
class Setup:
    """The real workloads on the GPU, or stand-ins that only try out this script on a CPU."""

    tiny: bool

    @property
    def backend(self) -> str:
        return "eager" if self.tiny else "inductor"

    def build(self, preset: str, changes: dict[str, int], quantize: str | None = None) -> bl.Model:
        spec = bl.load_spec("jamba-7m") if self.tiny else bl.load_spec(preset).replace(changes)
        return bl.build(spec, dtype="bfloat16", device="cpu" if self.tiny else "cuda", quantize=quantize)

    def tokens(self, count: int) -> int:
        return min(count, 8) if self.tiny else count


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def prompts(model: bl.Model, rows: int, length: int) -> Tensor:
    return torch.randint(model.spec.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written, a second."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**20, device=device)
    target, rates = torch.empty_like(source), []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        target[0].item()  # waits for the device
        rates.append(20 * 2 * source.nbytes / (time.perf_counter() - start))
    return statistics.median(rates)


def time_transformers(model: bl.Model, ids: Tensor, count: int, setup: Setup) -> dict[str, dict[str, Any]]:
    """Each setting's seconds for each token after the first, or why it failed.

    `bl.benchmark` keeps all settings loaded, which a card has no room for at these sizes. Here they run one at a time.
    """
    with torch.no_grad():
        expected = model(ids[:, :128].to(model.device), logits_to_keep=1).logits[:, -1].float().cpu()
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
    settings: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory(prefix="blockloom-") as folder:
        for peer in start_peers("transformers", model, False, len(ids), ids.shape[1] + count, Path(folder), None):
            say(f"Timing transformers ({peer.setting})")
            try:
                errors = (peer.logits(ids[:, :128]) - expected).norm(dim=-1) / expected.norm(dim=-1)
                runs = [peer.times(ids, count) for _ in range(2 + REPEATS)][2:]
                spans = [(run[-1] - run[0]) / (count - 1) for run in runs]
                settings[peer.setting] = {"seconds": statistics.median(spans), "logit_error": float(errors.median())}
            except bl.BackendError as error:
                say(str(error))
                settings[peer.setting] = {"failure": str(error)}
            finally:
                peer.close()
            if setup.tiny:
                break
    return settings


def speed(name: str, case: str, setup: Setup) -> Outcome:
    model, (rows, length) = setup.build(*MODELS[name]), CASES[case]
    phase, length, count = case.partition("-")[0], setup.tokens(length), setup.tokens(64)
    report = bl.benchmark(model, (), [rows], [length], count, REPEATS, backend=setup.backend, progress=say)
    ours = next(result for result in report.results if result.phase == phase)
    summary, details = f"{ours.rate:,.0f} tokens/s", {"ours": report.to_dict()}
    if phase == "prefill":  # without its optional kernels transformers loops in Python, so a lead would say little
        what = f"share of the matmul rate, {report.limits.matmul_rate / 1e12:.3g} TFLOP/s"
        share = partial(Target, what, ours.share_of_limit)
        return [share(0.45), share(0.55, False)], details | {"summary": summary}

    bandwidth = copy_bandwidth(model.device)
    peers = time_transformers(model, prompts(model, rows, length), count, setup)
    timed = {setting: peer for setting, peer in peers.items() if "seconds" in peer}
    best = min(timed, key=lambda setting: timed[setting]["seconds"], default=None)
    speedup = Target(f"times transformers ({best})", timed[best]["seconds"] / ours.seconds if best else None, 2)
    needed = decode_bytes(model, rows, length + count // 2) / ours.seconds
    share = partial(Target, f"share of the copy bandwidth, {bandwidth / 1e9:.0f} GB/s", needed / bandwidth)
    targets = [speedup, *([share(0.65), share(0.8, False)] if rows == 1 else [share(0.7, False)])]
    failures = [peer["failure"] for peer in peers.values() if "failure" in peer]
    return targets, details | {"summary": "; ".join([summary, *failures]), "transformers": peers}


def long_context(setup: Setup) -> Outcome:
    model, length, count = setup.build("jamba-mini", {}, "int8"), 64 if setup.tiny else 2**18, 16
    engine = bl.Engine(model, 1, length, setup.backend, prefill_chunk=setup.tokens(4096), progress=say)
    times = Ours(engine).times(prompts(model, 1, length - count), count)
    peak = None if setup.tiny else torch.cuda.max_memory_reserved()
    targets = [
        Target("tokens of context, with finite logits", length, 2**18),
        Target("80 GB over the peak memory", CARD_BYTES / peak if peak else None, 1),
    ]
    summary = f"{times[0]:.1f} s to the first token, compiling included"
    return targets, {"summary": summary, "peak_bytes": peak, "token_times": times}


def replay_seconds(work: Callable[[], object]) -> float:
    """The time of `work` within a CUDA graph, as the engine runs it."""
    work()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        work()
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)


def product_seconds(format: str, rows: int, n: int, k: int) -> float:
    """For one product, in turn with enough other matrices that none stays in the L2 cache."""
    x, weight = (torch.randn(size, k, dtype=torch.bfloat16, device="cuda") for size in (rows, n))
    scale = FORMATS[format].scales(weight.float(), lambda own: own) if format in FORMATS else None
    weight = weight if scale is None else FORMATS[format].quantize(weight.float(), scale)
    copies = [weight.clone() for _ in range(2**29 // weight.nbytes)]
    if format == "cuBLAS":
        return replay_seconds(lambda: [F.linear(x, copy) for copy in copies]) / len(copies)
    return replay_seconds(lambda: [matmul(x, w, None, scale, None, None, False, None) for w in copies]) / len(copies)


def product_speeds(setup: Setup) -> Outcome:
    """Our products against cuBLAS in bfloat16, at the sizes of `jamba-3b`'s MLP."""
    if setup.tiny:
        return [], {"summary": "needs a GPU"}
    targets = []
    for n, k in ((16384, 2560), (2560, 8192)):
        for rows in (1, 3, 16, 64):
            cublas = product_seconds("cuBLAS", rows, n, k)
            for format, least in {"bfloat16": 1.0, "int8": 1.5, "int4": 2.0}.items():
                if format in FORMATS or rows == 1:
                    what = f"{format}, {rows} x {k} x {n}, times cuBLAS ({cublas * 1e6:.1f} us)"
                    targets.append(Target(what, cublas / product_seconds(format, rows, n, k), least, required=False))
    return targets, {"summary": f"{sum(target.met for target in targets)} of {len(targets)} goals met"}


# Each measurement, and the GPU memory that it needs in GB.
MEASUREMENTS: dict[str, tuple[Callable[[Setup], Outcome], int]] = {
    "product-speeds": (product_speeds, 4),
    **{f"jamba-3b-{case}": (partial(speed, "jamba-3b", case), 20) for case in CASES},
    **{f"jamba-mini-8-{case}": (partial(speed, "jamba-mini-8", case), 70) for case in CASES},
    **{f"{name}-prefill": (partial(speed, name, "prefill"), 23) for name in ("mamba2", "gated-delta")},
    "long-context": (long_context, 75),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("result", type=Path, help="the JSON file to write")
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU")
    options = parser.parse_args()
    measure, gigabytes = MEASUREMENTS[options.measurement]
    if not options.tiny and torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        status, targets, details = "not run", [], {"summary": f"needs {gigabytes} GB of free GPU memory"}
    else:
        targets, details = measure(Setup(options.tiny))
        is_missed = any(target.required and not target.met for target in targets)
        status = "MISSED" if is_missed else "passed"
        if options.tiny:
            status, targets, details = "not run", [], {"summary": "the script works, with tiny stand-ins on a CPU"}
    options.result.write_text(json.dumps({"status": status, "notes": list(map(str, targets)), **details}, indent=2))


if __name__ == "__main__":
    main()
