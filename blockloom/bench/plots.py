"""Plots of a benchmark, sized for the full width of a paper's page. They can be told apart in grey too."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter

from blockloom.common.files import save_plot
from blockloom.specs.problems import printable

from .systems import Ours

if TYPE_CHECKING:
    from .report import Report, Result

_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "figure.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "legend.frameon": False,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # names are the user's text
    "text.usetex": False,
}
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
_MARKERS = "os^Dv<>PX*"
_PEER_LINES = ("--", ":", "-.")
_WIDTH, _ROW_HEIGHT = 7.0, 2.1  # inches

_Legend = dict[str, Artist]
_Row = Callable[[SubFigure], _Legend]  # draws a row of panels


def write_plot(reports: Sequence["Report"], path: Path) -> None:
    """One model gets bars for its systems, and several get curves. Loads add a row for each prompt length."""
    rows: list[_Row] = _curve_rows(reports) if len(reports) > 1 else [partial(_bars, reports[0])]
    contexts = sorted({load.context for report in reports for load in report.loads})
    rows += [partial(_loads, reports, context) for context in contexts]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(_WIDTH, _ROW_HEIGHT * len(rows) + 0.5), layout="constrained")
        legend: _Legend = {}
        for draw, subfigure in zip(rows, figure.subfigures(len(rows), squeeze=False).flat, strict=True):
            legend = draw(subfigure) | legend
        names = list(map(printable, legend))
        columns = max(1, min(len(names), 110 // (max(map(len, names)) + 8)))
        figure.legend(list(legend.values()), names, loc="outside lower center", ncols=columns)
        machine = reports[0].hardware
        figure.suptitle(machine if len(reports) > 1 else printable(f"{reports[0].model} on {machine}"))
        save_plot(figure, path)


def _bars(report: "Report", figure: SubFigure) -> _Legend:
    legend: _Legend = {}
    for axes, phase in zip(figure.subplots(1, 2), ("prefill", "decode"), strict=True):
        results = [result for result in report.results if result.phase == phase]
        cases = list(dict.fromkeys((result.batch_size, result.context) for result in results))
        systems = list(dict.fromkeys(result.system for result in results))
        width = 0.8 / len(systems)
        for number, system in enumerate(systems):
            own = [result for result in results if result.system == system]
            places = [cases.index((r.batch_size, r.context)) - 0.4 + (number + 0.5) * width for r in own]
            spread = [[r.rate - r.slowest for r in own], [r.fastest - r.rate for r in own]]
            colour = _look(number)["color"]
            legend[system] = axes.bar(places, [r.rate for r in own], width, yerr=spread, color=colour)[0]
        labels = [f"{rows} × {context:,}" for rows, context in cases]
        axes.set_xticks(range(len(cases)), labels, rotation=0 if len(cases) < 5 else 90)
        axes.set(title=f"{phase.capitalize()} (tokens/s)", xlabel="Batch size × context")
        axes.grid(False, axis="x")
        _from_zero(axes)
    return legend


def _curve_rows(reports: Sequence["Report"]) -> list[_Row]:
    """Against the context, in a row for each batch size; or, if there is only one context, against the batch size."""
    results = [result for report in reports for result in report.results]
    contexts, batch_sizes = sorted({r.context for r in results}), sorted({r.batch_size for r in results})
    if len(contexts) == 1 and len(batch_sizes) > 1:
        return [partial(_curves, reports, None)]
    return [partial(_curves, reports, batch_size) for batch_size in batch_sizes]


def _curves(reports: Sequence["Report"], batch_size: int | None, figure: SubFigure) -> _Legend:
    """Speed, with a band from the slowest run to the fastest, and memory."""

    def x(result: "Result") -> int:
        return result.batch_size if batch_size is None else result.context

    prefill, decode, cache, peak = panels = figure.subplots(1, 4, sharex=True)
    results = [result for report in reports for result in report.results]
    peers = list(dict.fromkeys(result.system for result in results if result.system != Ours.name))
    legend: _Legend = {}
    for number, report in enumerate(reports):
        shown = sorted((r for r in report.results if batch_size in (None, r.batch_size)), key=x)
        for system in dict.fromkeys(result.system for result in shown):
            look, name = _look(number), report.model
            if system in peers:
                line = _PEER_LINES[peers.index(system) % len(_PEER_LINES)]
                look, name = look | {"linestyle": line, "markerfacecolor": "white"}, f"{name} in {system}"
            for axes, phase in ((prefill, "prefill"), (decode, "decode")):
                own = [result for result in shown if (result.system, result.phase) == (system, phase)]
                xs, band = list(map(x, own)), ([r.slowest for r in own], [r.fastest for r in own])
                (legend[name],) = axes.plot(xs, [r.rate for r in own], **look)
                axes.fill_between(xs, *band, color=look["color"], alpha=0.2, linewidth=0)
            if system not in peers:
                cache.plot(xs, [(r.cache_bytes or 0) / 2**20 for r in own], **look)
                peak.plot(xs, [(r.peak_bytes or 0) / 2**20 for r in own], **look)

    ticks = sorted(set(map(x, results)))
    ticks = ticks[:: -math.ceil(len(ticks) / 5)]
    titles = "Prefill (tokens/s)", "Decode (tokens/s)", "Cache (MiB)", "Peak memory (MiB)"
    for axes, title in zip(panels, titles, strict=True):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [f"{n // 1024}k" if n % 1024 == 0 else str(n) for n in ticks])
        axes.minorticks_off()
        axes.set_title(title)
        _from_zero(axes)
    fixed = f"a context of {results[0].context:,} tokens" if batch_size is None else f"batch size {batch_size}"
    figure.supxlabel(f"{'Batch size' if batch_size is None else 'Context in tokens'}, at {fixed}", fontsize="medium")
    return legend


def _loads(reports: Sequence["Report"], context: int, figure: SubFigure) -> _Legend:
    """Latency against throughput. Each point is a number of clients, and its whisker reaches the 90th percentile."""
    legend: _Legend = {}
    titles = "Time to the first token (ms)", "Time between later tokens (ms)"
    for axes, title, field in zip(figure.subplots(1, 2), titles, ("first_token", "next_token"), strict=True):
        for number, report in enumerate(reports):
            loads = sorted((load for load in report.loads if load.context == context), key=lambda load: load.clients)
            rates, look = [load.rate for load in loads], _look(number)
            medians, tails = ([getattr(load, field)[share] * 1e3 for load in loads] for share in (50, 90))
            (legend[report.model if len(reports) > 1 else Ours.name],) = axes.plot(rates, medians, **look)
            axes.vlines(rates, medians, tails, color=look["color"], linewidth=0.7)
            for load, median in zip(loads, medians, strict=True):
                where: dict[str, Any] = {"xytext": (4, -7), "textcoords": "offset points"}
                axes.annotate(str(load.clients), (load.rate, median), color=look["color"], fontsize="small", **where)
        axes.set_title(f"{title}, p50 to p90")
        _from_zero(axes)
    label = f"Throughput in tokens/s, with prompts of {context:,} tokens. Each point gives its number of clients"
    figure.supxlabel(label, fontsize="medium")
    return legend


def _look(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


def _from_zero(axes: Axes) -> None:
    axes.set_ylim(0, 1.08 * axes.dataLim.y1 or 1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
