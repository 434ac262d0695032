"""Speculative decoding: a step reads a draft after each sequence's latest token, and keeps as much as proves right.

The token after each position is chosen exactly as a plain step would choose it, with the same noise. A draft token is
accepted only if it equals that choice. So drafts decide how many tokens a step yields, and never which.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from torch import Tensor

from blockloom.common.errors import InputError

from .lookup import PromptLookup
from .runner import ModelRunner
from .sequence import Generation, Sequence
from .verifier import MAX_TOKENS, WIDTHS, Verifier

_LEAST_GAIN = 1.05  # over a plain step, in expected tokens a second
_WARM_UP_RUNS = 2  # a step's first runs compile and capture it
_LEAST_TIMINGS, _MOST_TIMINGS = 3, 7
_FORGET_AFTER = 500  # steps; a time that is older may come from another context length


def check_speculate(speculate: object, backend: str) -> None:
    if speculate not in (None, "lookup"):
        raise InputError(f'speculate must be "lookup" or None, not {speculate!r}')
    if speculate and backend == "tensorrt":
        raise InputError("speculation does not run on TensorRT: use the inductor backend")


@dataclass
class _Timings:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_MOST_TIMINGS))
    median: float | None = None  # None until there are enough
    runs: int = 0
    last_step: int = 0


class StepCosts:
    """What a step costs by its rows and width. That depends on the design and the machine, so it is measured."""

    def __init__(self, on_cpu: bool) -> None:
        self._token_cost = 0.15 if on_cpu else 0.02  # until then: what each further token adds to a step of one
        self._timings: dict[tuple[int, int], _Timings] = defaultdict(_Timings)
        self._steps = 0

    def record(self, rows: int, width: int, seconds: float) -> None:
        timings = self._timings[rows, width]
        if self._is_stale(timings):
            timings.seconds.clear()
        self._steps += 1
        timings.runs, timings.last_step = timings.runs + 1, self._steps
        if timings.runs > _WARM_UP_RUNS:
            timings.seconds.append(seconds)
        timings.median = statistics.median(timings.seconds) if len(timings.seconds) >= _LEAST_TIMINGS else None

    def cost(self, rows: int, width: int) -> float:
        """It can be compared only with the cost of other widths, for the same rows."""
        for nearest in sorted((1, *WIDTHS), key=lambda other: abs(other - width)):
            timings = self._timings[rows, nearest]
            if timings.median is not None and not self._is_stale(timings):
                return timings.median * self._guess(rows * width) / self._guess(rows * nearest)
        return self._guess(rows * width)

    def _guess(self, tokens: int) -> float:
        return 1 + self._token_cost * (tokens - 1)

    def _is_stale(self, timings: _Timings) -> bool:
        return self._steps - timings.last_step > _FORGET_AFTER


class Speculator:
    """Chooses, for each decode step, the width that promises the most tokens a second. A width of 1 is a plain step."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self._verifier = runner, Verifier(runner)
        self.costs = StepCosts(runner.model.device.type == "cpu")
        self._is_timed = runner.model.shard.ranks == 1  # ranks must choose alike, and their clocks differ

    def decode(
        self,
        sequences: list[Sequence],
        decode_plainly: Callable[[], int],
        append: Callable[[Generation, int, Tensor, int], None],
    ) -> None:
        """Advance sequences that are in order of slot. `decode_plainly` returns the number of steps that it took."""
        generations = [sequence for sequence in sequences if isinstance(sequence, Generation)]
        rows = self.runner.rounded(cast(int, sequences[-1].slot) + 1)
        if len(generations) < len(sequences) or rows * min(WIDTHS) > MAX_TOKENS:
            decode_plainly()
            return
        chances = [_chances(generation) for generation in generations]
        width, start, steps = self._best_width(rows, chances), time.perf_counter(), 1
        if width == 1:
            steps = decode_plainly()
        else:
            counts = [min(len(own), width - 1) for own in chances]
            drafts = {g: cast(PromptLookup, g.lookup).draft(n) for g, n in zip(generations, counts, strict=True)}
            self._verify(width, drafts, append)
        if self._is_timed:
            self.costs.record(rows, width, (time.perf_counter() - start) / steps)

    def _best_width(self, rows: int, chances: list[list[float]]) -> int:
        longest = max(map(len, chances))
        if not longest:
            return 1
        best, best_rate = 1, _LEAST_GAIN * len(chances) / self.costs.cost(rows, 1)
        for width in WIDTHS:
            if rows * width > MAX_TOKENS or width > self.runner.cache.max_length:
                break
            rate = sum(1 + sum(own[: width - 1]) for own in chances) / self.costs.cost(rows, width)
            if rate > best_rate:
                best, best_rate = width, rate
            if width > longest:
                break
        return best

    def _verify(
        self, width: int, drafts: dict[Generation, list[int]], append: Callable[[Generation, int, Tensor, int], None]
    ) -> None:
        by_row = {cast(int, generation.slot): generation for generation in drafts}
        tokens = {row: [g.next_input(), *drafts[g]] for row, g in by_row.items()}
        lengths = {row: g.prompt.entries(g.computed) for row, g in by_row.items()}
        sampling = {row: [g.sampling(ahead) for ahead in range(len(tokens[row]))] for row, g in by_row.items()}
        chosen, logits = self._verifier.verify(width, tokens, lengths, sampling)

        accepted = {}  # for each row with rejected tokens, the number that stay
        for row, generation in by_row.items():
            draft = drafts[generation]
            generation.drafted_tokens += len(draft)
            for column in range(len(draft) + 1):
                generation.computed += 1
                generation.accepted_tokens += column > 0
                if generation.needs_token:  # through the processors, which may choose another token than the step did
                    append(generation, chosen[row][column], logits[:, column:], row)
                if column < len(draft) and (generation.is_done or generation.new_tokens[-1] != draft[column]):
                    accepted[row] = column + 1
                    break
        if accepted:
            self._verifier.undo(accepted)


def _chances(generation: Generation) -> list[float]:
    """The chance of each token of the longest draft that the generation can take now."""
    if generation.lookup is None:
        generation.lookup = PromptLookup(generation.prompt.ids)
    generation.lookup.follow(generation.new_tokens)
    if generation.is_recomputing:
        return []
    wanted = min(generation.max_new_tokens, generation.pause_at) - len(generation.new_tokens)
    return generation.lookup.chances(min(wanted, max(WIDTHS)) - 1)
