"""A benchmark's results, as data, CSV or a plot."""

import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from blockloom.common.files import csv_starting_with, csv_text, require_plottable, write_file

from .limits import Limits
from .load import LoadResult
from .systems import Ours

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
    cache_bytes: int | None  # what this case needs, with its new tokens; None for a peer
    peak_bytes: int | None  # the weights, that cache, and the most that was taken besides while the case ran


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
    peak_bytes: int  # the process's resident memory on a CPU, the tensors' on a GPU; without other designs
    runtime_bytes: int  # the part of that from before the model was made
    limits: Limits
    results: list[Result]
    skipped: list[str] = field(default_factory=list)  # what was left out, and why
    breakdown: dict[str, dict[str, float]] | None = None
    loads: list[LoadResult] = field(default_factory=list)

    @property
    def hardware(self) -> str:
        return f"{self.machine}, {self.threads} {'thread' if self.threads == 1 else 'threads'}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        Comparison([self]).write_csv(path)

    def write_plot(self, path: str | os.PathLike[str]) -> None:
        """Bars of each system's rate in each case, with their spread. The suffix chooses the format."""
        Comparison([self]).write_plot(path)


@dataclass
class Comparison:
    """The reports of designs that were timed in turns."""

    reports: list[Report]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """A row for each result. Loads have the phase `load`, their clients as the batch size, and more columns."""
        rows = [
            {"model": report.model} | row
            for report in self.reports
            for row in (*map(asdict, report.results), *map(_load_row, report.loads))
        ]
        write_file(Path(path), csv_text(rows), is_our_csv)

    def write_plot(self, path: str | os.PathLike[str]) -> None:
        """Each design's speed and memory, against the context or the batch size. The suffix chooses the format."""
        require_plottable(Path(path))
        from .plots import write_plot  # it needs matplotlib

        write_plot(self.reports, Path(path))


def _load_row(load: LoadResult) -> dict[str, object]:
    """It has every column of a result, so that those come first in the file."""
    row: dict[str, object] = {column.name: None for column in fields(Result)}
    row |= {"system": Ours.name, "phase": "load"} | asdict(load)
    row["batch_size"] = row.pop("clients")
    for name in ("first_token", "next_token"):
        row |= {f"{name}_p{percentile}": seconds for percentile, seconds in getattr(load, name).items()}
        del row[name]
    return row
