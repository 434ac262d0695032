"""`blockloom bench`."""

from functools import cache
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Option

from blockloom.common.errors import InputError
from blockloom.common.files import expand_home, require_plottable, require_replaceable
from blockloom.specs import load_spec

from . import options
from .bench_tables import print_reports
from .options import is_first_rank, note, progress
from .output import print_json


def bench(
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="Presets, spec files, checkpoint folders or hub ids, to compare.")
    ],
    name: Annotated[list[str] | None, Option(help="What to call each source in the results. Repeatable.")] = None,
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
    concurrency: Annotated[
        list[str] | None, Option(help="Numbers of clients to sweep, such as 1,4,8, for throughput against latency.")
    ] = None,
    new_tokens: Annotated[int, Option(parser=options.length, help="Greedy tokens after each prompt.")] = 64,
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
    """Time designs beside each other, their peers and the machine's limits. A spec gets random bfloat16 weights."""
    for source in sources:
        load_spec(source, revision=revision)
    if name and not len(sources) == len(name) == len(set(name)):
        raise InputError(f"give a different --name for each source, {len(sources)} in all, or none")
    for path in (csv, plot):  # better found out now than after the run
        if path and (expand_home(path).is_dir() or not expand_home(path).parent.is_dir()):
            raise InputError(f"{path}: cannot write a file there")
    if csv and plot and expand_home(csv).resolve() == expand_home(plot).resolve():
        raise InputError("--csv and --plot name the same file")
    if plot:
        require_plottable(plot)
    where = options.placement(device, tensor_parallel, expert_parallel, device_map, max_memory)
    backend = options.set_up(backend, device, threads)

    from blockloom.bench import Comparison, Report, benchmark, compare
    from blockloom.bench.plan import BenchOptions
    from blockloom.bench.report import is_our_csv

    if csv:
        require_replaceable(csv, is_our_csv)
    sweep = (
        [peer for peers in against or () for peer in peers.split(",")],
        options.integers("--batch-size", batch_size or ["1"]),
        options.lengths(context or ["16,512"]),
        new_tokens,
        repeats,
    )
    result: Report | Comparison
    with progress() as say:
        settings: BenchOptions = {
            "concurrency": options.integers("--concurrency", concurrency or []),
            "dtype": dtype,
            "backend": backend,
            "quantize": options.quantization(quantize),
            "overrides": options.overrides(sets),
            "revision": revision,
            "breakdown": breakdown,
            "peer_python": peer_python,
            "llama_bench": llama_bench or (),
            "peer_formats": [each for formats in peer_format or () for each in formats.split(",")],
            "progress": say,
            "on_skip": cache(lambda reason: note(f"Left out: {reason}")),  # once, if several designs share a reason
            **cast(BenchOptions, where),
        }
        if len(sources) > 1:
            result = compare(dict(zip(name, sources, strict=True)) if name else sources, *sweep, **settings)
        else:
            result = benchmark(sources[0], *sweep, **settings)
            result.model = name[0] if name else result.model
    if not is_first_rank():
        return
    if as_json:
        print_json(result.to_dict())
    else:
        print_reports(result.reports if isinstance(result, Comparison) else [result])
    if csv:
        result.write_csv(csv)
    if plot:
        result.write_plot(plot)
