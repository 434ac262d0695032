"""`report.html`: one file with no scripts, which loads nothing. The template escapes every value."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from blockloom.reports import report_template
from blockloom.specs import ModelSpec
from blockloom.specs.writing import brief

from .candidates import count_reasons
from .plot import BOTTOM, HEIGHT, LEFT, RIGHT, TOP, WIDTH, Axis, axes, visible_labels
from .results import (
    Trial,
    curve_metric,
    difference_figure,
    figure,
    interval_figure,
    schedule_text,
    spec_file,
    step_after,
)
from .space import SIZES, SPEEDS
from .summary import Result

_COLOURS = 8  # in report.css
_BAR_WIDTH = 200  # of the drawing of an interval


def report_html(result: Result) -> str:
    space = result.space
    kinds = sorted({branch.block.kind for trial in result.compared for branch in trial.spec.branches})
    rerun_steps = space.finalists.steps or space.training.steps
    return report_template("searching/report.html").render(
        result=result,
        space=space,
        frame={"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT, "TOP": TOP, "BOTTOM": BOTTOM},
        plots=list(_front_plots(result)),
        curve_plots=list(_curve_plots(result, rerun_steps)),
        bar=_interval_axis(result),
        bar_width=_BAR_WIDTH,
        rerun_steps=rerun_steps,
        effects=result.effects,
        statuses=count_reasons(Counter(trial.status for trial in result.trials)),
        dropped=count_reasons(result.dropped),
        qualities=space.qualities[::-1] if space.task else (),
        others=[*SIZES, *(name for name in result.goals if name not in (*SIZES, *SPEEDS, *space.qualities))],
        speeds=SPEEDS if result.machine else (),
        colours={kind: index % _COLOURS for index, kind in enumerate(kinds)},
        series={trial.number: index % _COLOURS for index, trial in enumerate(result.pareto)},
        figure=figure,
        difference_figure=difference_figure,
        interval_figure=interval_figure,
        choice=_choice,
        spec_file=spec_file,
        blocks=_blocks,
        schedule_text=schedule_text,
    )


def _choice(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _blocks(spec: ModelSpec) -> dict[str, str]:
    """The settings of each block that is in use."""
    blocks = brief(spec)["blocks"]
    return {
        name: ", ".join([block.pop("kind"), *(f"{field} {json.dumps(value)}" for field, value in block.items())])
        for name, block in blocks.items()
        if name in spec.uses
    }


def _with_baseline(result: Result) -> list[Trial]:
    """Every trial, and the baseline if it is none of them."""
    baseline = result.baseline
    return [*result.trials, baseline] if baseline is not None and baseline.number < 0 else result.trials


def _front_plots(result: Result) -> Iterator[dict[str, Any]]:
    """Quality, or else the first objective, against each other one; against size if there is no other."""
    names = sorted(result.goals, key=lambda name: name not in result.space.qualities)
    up, finalists = names[0], {trial.number for trial in result.pareto}
    for across in names[1:] or ["cache_bytes" if up == "parameters" else "parameters"]:
        trials = [t for t in _with_baseline(result) if t.status != "failed" and {up, across} <= t.metrics.keys()]
        if not trials:
            continue
        x, y = axes(across, [t.metrics[across] for t in trials], up, [t.metrics[up] for t in trials])
        places = {t.number: (x.at(t.metrics[across]), y.at(t.metrics[up])) for t in trials}
        shown = visible_labels([places[trial.number] for trial in result.pareto])
        yield {
            "x": x,
            "y": y,
            "others": [(t, *places[t.number]) for t in trials if t.number >= 0 and t.number not in finalists],
            "finalists": [(t, *places[t.number], label) for t, label in zip(result.pareto, shown, strict=True)],
            "baseline": places.get(result.baseline.number) if result.baseline else None,
        }


def _curve_plots(result: Result, rerun_steps: int) -> Iterator[dict[str, Any]]:
    """Every trial's learning curve, and then the reruns' curves."""
    compared = {trial.number for trial in result.compared}
    trials = sorted(_with_baseline(result), key=lambda trial: trial.number in compared)  # the last are drawn on top
    metric = curve_metric(result.space, trials)
    searched = [(trial, trial.curve_of(metric)) for trial in trials if trial.curve]
    repeated = [(trial, rerun.curve_of(metric)) for trial in result.compared for rerun in trial.reruns if rerun.curve]
    plots = ("In the search", searched, result.space.training.steps), ("Under new seeds", repeated, rerun_steps)
    for title, curves, steps in plots:
        if curves:
            yield {"title": title} | _lines(curves, steps, metric)


def _lines(curves: Sequence[tuple[Trial, list[float]]], steps: int, metric: str) -> dict[str, Any]:
    x, y = axes("step", [step_after(1, steps), steps], metric, [value for _, curve in curves for value in curve])
    lines = [
        (trial, [(x.at(step_after(stage, steps)), y.at(value)) for stage, value in enumerate(curve, 1)])
        for trial, curve in curves
    ]
    return {"x": x, "y": y, "lines": lines}


def _interval_axis(result: Result) -> Axis | None:
    """One scale for the intervals of all reruns. None if no design has one."""
    estimates = [estimate for trial in result.compared if (estimate := trial.estimate(result.quality)) is not None]
    if not estimates:
        return None
    ends = np.array([(estimate.low, estimate.high) for estimate in estimates])
    return Axis(result.quality, float(ends.min()), float(ends.max()), 6, _BAR_WIDTH - 6)
