"""`blockloom evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from blockloom.common.errors import InputError
from blockloom.common.files import require_replaceable

from . import options
from .output import plain, print_json, print_table, progress, size

if TYPE_CHECKING:
    from blockloom.evaluation import Estimate, Evaluation


def evaluate(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="One or more checkpoint folders or hub ids.")],
    data: Annotated[str, Argument(help="A file, a folder, or a glob in quotes: text, JSON Lines or Parquet.")],
    against: Annotated[str | None, Option(help="A teacher, for KL and top-1 agreement.")] = None,
    length: Annotated[
        int | None, Option(parser=options.length, min=2, help="Tokens in a window or a passage.", show_default="2048")
    ] = None,
    max_tokens: Annotated[
        int, Option(parser=options.length, min=2, help="How much of the data to read, from its start.")
    ] = 50_000,
    recall_passages: Annotated[int, Option(min=0, help="Facts to ask at each distance; 0 skips recall.")] = 16,
    text_field: Annotated[str | None, Option(help="The field of each row that holds its text.")] = None,
    tokenizer: Annotated[str | None, Option(help="A folder or hub id; the models' own by default.")] = None,
    output: Annotated[Path | None, Option(help="Write the results to this JSON file too.")] = None,
    plot: Annotated[Path | None, Option(help="Draw them to this PNG, SVG or PDF file.")] = None,
    seed: Annotated[int, Option(min=0, help="The seed of the planted facts.")] = 0,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = "cpu",
    backend: options.Backend = None,
    quantize: options.Quantise = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity, recall by distance and, with --against, the difference from a teacher."""
    backend = options.set_up(backend, device, threads, default="auto")

    from blockloom import evaluation
    from blockloom.common.files import require_plottable
    from blockloom.data.files import SUFFIXES, file_suffix
    from blockloom.evaluation.report import is_our_json

    for source in map(Path, sources):
        if source.is_file() and source.suffix != ".json" and file_suffix(source) in SUFFIXES:
            raise InputError(f"{source}: data, not a model; give the models, then one file, folder or glob in quotes")
    if output:
        require_replaceable(output.expanduser(), is_our_json)
    if plot:
        require_plottable(plot.expanduser())
    with progress() as say:
        report = evaluation.evaluate(
            sources,
            data,
            against=against,
            length=length,
            max_tokens=max_tokens,
            recall_passages=recall_passages,
            text_field=text_field,
            tokenizer=tokenizer,
            seed=seed,
            revision=revision,
            dtype=dtype,
            device=device,
            quantize=options.quantization(quantize),
            backend=backend,
            progress=say,
        )
    if as_json:
        print_json(report.to_dict())
    else:
        _print(report)
    if output:
        report.write_json(output)
    if plot:
        report.write_plot(plot)


def _print(report: "Evaluation") -> None:
    """A column for each model, and a row for each figure."""
    results = report.results
    names = [result.name for result in results]
    rows = [
        [f"cache at {report.length:,} tokens", *(size(result.cache_bytes) for result in results)],
        ["perplexity", *(_cell(result.perplexity, ",.2f") for result in results)],
    ]
    if report.teacher is not None:
        names[0] += " (teacher)"
        rows.append(["perplexity ratio", *(_cell(result.perplexity_ratio, ",.3f") for result in results)])
        rows.append(["KL (nats)", *(_cell(result.kl, ".4f") for result in results)])
        rows.append(["top-1 agreement", *(_cell(result.agreement, ".1%") for result in results)])
    for distance in report.recall:
        rows.append([f"recall up to {distance:,}", *(_cell(result.recall[distance], ".0%") for result in results)])

    windows = "1 window" if report.windows == 1 else f"{report.windows:,} windows"
    print(plain(f"{report.data}: {report.tokens:,} tokens predicted in {windows}\n"))
    print_table(rows, ["", *names], right=range(1, len(names) + 1))
    print("\nIn brackets: 95% confidence intervals.")
    if report.windows == 1:
        print("One window gives no interval: use more data, or a smaller --length.")
    if report.recall:
        print(f"Recall is of {report.recall_passages} planted facts in each range of distances, in tokens.")


def _cell(figure: "Estimate | None", style: str) -> str:
    return "" if figure is None else figure.text(style)
