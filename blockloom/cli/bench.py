"""`blockloom bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from blockloom.common.errors import InputError
from blockloom.common.files import expand_home, require_plottable, require_replaceable
from blockloom.specs import load_spec

from . import options
from .options import is_first_rank, note, progress
from .output import plain, print_json, print_table, size

if TYPE_CHECKING:
    from blockloom.bench import Report


def bench(
    source: options.Source,
    against: Annotated[list[str] | None, Option(help="A peer: transformers or llama.cpp. Repeatable.")] = None,
    llama_bench: Annotated[
        list[str] | None,
        Option(help='A peer: the path of a llama-bench program and any arguments, as "PATH -fa 1". Repeatable.'),
    ] = None,
    peer_format: Annotated[
        list[str] | None, Option(help="GGUF formats for llama-bench, such as F16,Q8_0,Q4_0.", show_default="as ours")
    ] = None,
    batch_size: Annotated[list[str] | None, Option(help="Batch sizes to sweep, such as 1,8.", show_default="1")] = None,
    context: Annotated[list[str] | None, Option(help="Prompt lengths to sweep.", show_default="16,512")] = None,
    new_tokens: Annotated[int, Option(help="Greedy tokens after each prompt.")] = 64,
    repeats: Annotated[int, Option(help="Timed runs of each case.")] = 5,
    breakdown: Annotated[bool, Option("--breakdown", help="Time each block too, in the last case.")] = False,
    csv: Annotated[Path | None, Option(help="Write the results to this CSV file too.")] = None,
    plot: Annotated[Path | None, Option(help="Draw them to this PNG, SVG or PDF file.")] = None,
    peer_python: Annotated[str | None, Option(help="The Python that runs the peers; this one by default.")] = None,
    dtype: options.Dtype = None,
    device: options.Device = "cpu",
    tensor_parallel: options.TensorParallel = 1,
    expert_parallel: options.ExpertParallel = 1,
    device_map: options.DeviceMap = None,
    max_memory: options.MaxMemory = None,
    backend: options.Backend = None,
    quantize: options.Quantise = None,
    threads: options.Threads = None,
    revision: options.Revision = None,
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Time prefill and decode, beside peers and the machine's limits. A spec gets random bfloat16 weights."""
    load_spec(source, revision=revision)
    for path in (csv, plot):  # better found out now than after the run
        if path and (expand_home(path).is_dir() or not expand_home(path).parent.is_dir()):
            raise InputError(f"{path}: cannot write a file there")
    if plot:
        require_plottable(plot)
    where = options.placement(device, tensor_parallel, expert_parallel, device_map, max_memory)
    backend = options.set_up(backend, device, threads)

    from blockloom.bench import benchmark
    from blockloom.bench.report import is_our_csv

    if csv:
        require_replaceable(csv, is_our_csv)
    with progress() as say:
        report = benchmark(
            source,
            [name for names in against or () for name in names.split(",")],
            options.integers("--batch-size", batch_size or ["1"]),
            options.integers("--context", context or ["16,512"]),
            new_tokens,
            repeats,
            dtype=dtype,
            backend=backend,
            quantize=options.quantization(quantize),
            overrides=options.overrides(sets),
            revision=revision,
            breakdown=breakdown,
            peer_python=peer_python,
            llama_bench=llama_bench or (),
            peer_formats=[name for names in peer_format or () for name in names.split(",")],
            progress=say,
            **where,
        )
    if not is_first_rank():
        return
    for reason in report.skipped:
        note(f"Left out: {reason}")
    if as_json:
        print_json(report.to_dict())
    else:
        _print(report)
    if csv:
        report.write_csv(csv)
    if plot:
        report.write_plot(plot)


def _print(report: "Report") -> None:
    limits = report.limits
    print(plain(f"{report.model} on {report.machine}, {report.threads} threads\n"))
    held = (
        f"weights {size(report.weight_bytes)}, cache {size(report.cache_bytes)}, runtime {size(report.runtime_bytes)}"
    )
    print_table(
        [
            ("limits", f"{limits.bandwidth / 1e9:,.1f} GB/s, {limits.matmul_rate / 1e9:,.0f} GFLOP/s"),
            (
                "compile time",
                f"{report.compile_seconds:.1f} s" if report.compiled else "none: this run is not compiled",
            ),
            ("first token", f"{report.first_token_seconds:.1f} s after the model was ready"),
            ("peak memory", f"{size(report.peak_bytes)} ({held})"),
        ]
    )
    print()
    rows = [
        (
            r.phase,
            f"{r.batch_size} × {r.context:,}",
            f"{r.system} ({r.setting})" + (" *" if r.logit_error is None else ""),
            f"{r.rate:,.0f}" if r.rate >= 100 else f"{r.rate:.1f}",
            f"{r.slowest:,.0f}–{r.fastest:,.0f}",
            f"{r.seconds * 1e3:,.2f}",
            f"{r.share_of_limit:.0%}",
            "" if r.system == "blockloom" else f"{r.speedup:.2f}x",
        )
        for r in report.results
    ]
    print_table(rows, ("phase", "prompts", "system", "tokens/s", "spread", "ms", "of limit", "our lead"), range(3, 8))
    print("\nms: to the first token for prefill, and for each later one for decode.")
    if any(r.logit_error is None for r in report.results):
        print("*: llama-bench prints only times, so its output was not checked against ours.")
    for phase, blocks in (report.breakdown or {}).items():
        print()
        shares = [
            (name, f"{spent * 1e3:,.3f}", f"{spent / sum(blocks.values()):.0%}") for name, spent in blocks.items()
        ]
        print_table(shares, (phase, "ms", "share"), right=[1, 2])
