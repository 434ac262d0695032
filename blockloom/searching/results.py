"""Trials, and how their figures are written."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from blockloom.evaluation.estimates import Estimate, mean
from blockloom.specs import ModelSpec

from .space import Point, Space

Goals = dict[str, Literal["minimize", "maximize"]]
Status = Literal["running", "complete", "stopped", "infeasible", "failed", "interrupted", "killed"]
"""`stopped` is pruned early, and `infeasible` broke a constraint. The last two do not count towards the total."""


STAGES = 4
"""A run is scored this many times, at even steps."""


def step_after(stage: int, steps: int) -> int:
    return steps * stage // STAGES


@dataclass(kw_only=True)
class Curves:
    """A run's scores on the validation split, after each quarter of its steps."""

    curve: list[float] = field(default_factory=list)
    """The loss, or the KL divergence if that is an objective. In a trial, that of the best learning rate so far."""
    accuracy_curve: list[float] = field(default_factory=list)
    """Empty in a trial that an earlier release stored."""

    def curve_of(self, metric: str) -> list[float]:
        return self.accuracy_curve if metric == "accuracy" else self.curve

    def extend_curves(self, metrics: Mapping[str, float], criterion: str) -> None:
        self.curve.append(metrics[criterion])
        self.accuracy_curve.append(metrics["accuracy"])


@dataclass
class Rerun(Curves):
    """One more run of a finalist or of the baseline, under a seed that the search did not use."""

    seed: int
    metrics: dict[str, float] = field(default_factory=dict)
    note: str = ""
    """Why it failed, if it did."""


@dataclass
class Trial(Curves):
    number: int
    point: Point
    design: str
    spec: ModelSpec
    status: Status = "running"
    metrics: dict[str, float] = field(default_factory=dict)
    """Speeds are predicted. `loss` and `accuracy` are from the validation split, and `test_...` from the test split."""
    measured: dict[str, float] = field(default_factory=dict)
    """A finalist's speeds, compiled whole."""
    learning_rate: float | None = None
    note: str = ""
    seconds: float = 0.0
    machine: str = ""
    """The key of the predictor that gave the speeds."""
    dropped: dict[str, int] = field(default_factory=dict)
    """The candidates that were passed over before this one, by reason."""
    reruns: list[Rerun] = field(default_factory=list)

    @property
    def label(self) -> str:
        """Such as `trial 7`. A baseline that is none of the trials has the number -1."""
        return "the baseline" if self.number < 0 else f"trial {self.number}"

    def estimate(self, metric: str) -> Estimate | None:
        """The mean of a quality on the test split over the reruns, with its 95% interval. None if any failed."""
        scores = self._rerun_scores(metric)
        if scores is None:
            return None
        return mean(scores).clip(0, 1 if metric == "accuracy" else math.inf)

    def difference(self, other: "Trial", metric: str) -> Estimate | None:
        """This design's quality minus the other's, paired by seed: under one seed, both saw the same batches."""
        ours, theirs = self._rerun_scores(metric), other._rerun_scores(metric)
        if ours is None or theirs is None:
            return None
        most = 1 if metric == "accuracy" else math.inf
        return mean(ours - theirs).clip(-most, most)

    def _rerun_scores(self, metric: str) -> np.ndarray | None:
        if not self.reruns or any(rerun.note for rerun in self.reruns):
            return None
        return np.array([rerun.metrics[f"test_{metric}"] for rerun in self.reruns])


def costs(trials: Sequence[Trial], goals: Goals) -> np.ndarray:
    """[trials, goals], with signs such that less is better."""
    signs = [1 if direction == "minimize" else -1 for direction in goals.values()]
    return (
        np.array([[trial.metrics[name] for name in goals] for trial in trials]).reshape(len(trials), len(goals)) * signs
    )


def curve_metric(space: Space, trials: Sequence[Trial]) -> str:
    """The metric in which curves are shown: accuracy if it is the first quality objective, and every trial has it."""
    has_accuracy = all(len(trial.accuracy_curve) == len(trial.curve) for trial in trials)
    return "accuracy" if space.quality == "accuracy" and has_accuracy else space.criterion


def spec_file(trial: Trial) -> str:
    return f"pareto/{trial.spec.name}.yaml"


def schedule_text(spec: ModelSpec) -> str:
    """Each layer's kinds, such as `mamba+mlp attention`."""
    return " ".join("+".join(spec.blocks[name].kind for name in layer.names) for layer in spec.layers)


def figure(name: str, value: float | None) -> str:
    """A metric for people to read."""
    if value is None:
        return "–"
    if name == "cache_bytes":
        power = min(4, max(0, int(value).bit_length() - 1) // 10)
        return f"{value / 1024**power:,.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
    if name.removeprefix("test_") == "accuracy":
        return f"{value:.1%}"
    if name.removeprefix("test_") == "loss" and 1 <= value < 1000:  # designs often differ in the fourth digit
        return f"{value:.3f}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def difference_figure(name: str, value: float) -> str:
    """A change in a metric, with its sign."""
    return ("−" if value < 0 else "+" if value > 0 else "") + figure(name, abs(value))


def interval_figure(name: str, estimate: Estimate | None, is_difference: bool = False) -> str:
    """Such as `2.31 (2.28 to 2.34)`."""
    if estimate is None:
        return "–"
    written = difference_figure if is_difference else figure
    if not estimate.low < estimate.high:
        return written(name, estimate)
    return f"{written(name, estimate)} ({written(name, estimate.low)} to {written(name, estimate.high)})"
