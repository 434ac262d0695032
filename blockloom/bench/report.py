"""A benchmark's results, as data, CSV or a plot."""

import csv
import io
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from blockloom.common.files import csv_starting_with, require_plottable, save_plot, write_file

from .limits import Limits

is_our_csv = csv_starting_with("model", "system", "setting", "phase")


@dataclass(frozen=True)
class Result:
    """One phase of one case, for a system in its best setting for it. Rates are tokens a second over all rows."""

    system: str
    setting: str
    phase: str  # prefill or decode
    batch_size: int
    context: int  # the prompt's length
    rate: float  # the median
    slowest: float
    fastest: float
    seconds: float  # to the first token, or for each later one
    share_of_limit: float  # of the matmul rate (prefill) or bandwidth (decode), counting our model's FLOPs or bytes
    speedup: float  # our rate over this one
    logit_error: float | None  # relative to ours; None for a peer that gives no logits, and so is not checked


@dataclass
class Report:
    model: str
    machine: str
    threads: int
    compiled: bool
    compile_seconds: float  # of all the graphs that the cases need, or of loading them from the disk cache
    first_token_seconds: float  # from the built model, compiling included
    weight_bytes: int
    cache_bytes: int
    peak_bytes: int  # the process's resident memory on a CPU, the tensors' on a GPU
    runtime_bytes: int  # the part of that from before the model was made
    limits: Limits
    results: list[Result]
    skipped: list[str] = field(default_factory=list)  # the peers' settings that failed, and why
    breakdown: dict[str, dict[str, float]] | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        # A spreadsheet would run a name that starts like a formula.
        model = self.model if self.model[:1].isalnum() else f"'{self.model}"
        rows = [{"model": model} | asdict(result) for result in self.results]
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        write_file(Path(path), text.getvalue(), is_our_csv)

    def write_plot(self, path: str | os.PathLike[str]) -> None:
        """Bars of each system's rate in each case, with their spread. The suffix chooses the format."""
        require_plottable(Path(path))
        from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 4.5), layout="constrained")
        for axes, phase in zip(figure.subplots(1, 2), ("prefill", "decode"), strict=True):
            results = [result for result in self.results if result.phase == phase]
            cases = list(dict.fromkeys((result.batch_size, result.context) for result in results))
            systems = list(dict.fromkeys(result.system for result in results))
            width = 0.8 / len(systems)
            for number, system in enumerate(systems):
                own = [result for result in results if result.system == system]
                places = [cases.index((r.batch_size, r.context)) - 0.4 + (number + 0.5) * width for r in own]
                spread = [[r.rate - r.slowest for r in own], [r.fastest - r.rate for r in own]]
                axes.bar(places, [r.rate for r in own], width, yerr=spread, label=system)
            axes.set_xticks(range(len(cases)), [f"{rows} × {context:,}" for rows, context in cases])
            axes.set(title=phase, xlabel="batch size × prompt length", ylabel="tokens a second")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.suptitle(f"{self.model} on {self.machine}, {self.threads} threads", parse_math=False)
        save_plot(figure, Path(path))
