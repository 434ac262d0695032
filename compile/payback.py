"""When compiling repays its time, for `backend="auto"`.

Nobody knows how long a job will go on. So the engine runs uncompiled, adds up the time that this loses, and compiles
once the loss is half of what compiling will take. Only half, since later processes get the graphs for nothing.

The times are estimates from counts, and no clock is read. So a program changes over at the same token in every run.
They were measured on one core; a faster one shortens them all alike.
"""

from collections import defaultdict
from collections.abc import Hashable

_START_SECONDS = 12.0  # importing the compiler, probing the processor, and precompiling headers
_GRAPH_SECONDS = 4.0
_CALL_SECONDS = 6e-4  # what calling one block from Python loses
_TOKEN_SECONDS = 3e-6  # what its separate elementwise ops lose on each token


class Payback:
    """Keeps an account for each case, such as the decoding of one row. All the regions of a case compile together."""

    def __init__(self) -> None:
        self._lost: dict[Hashable, float] = defaultdict(float)
        self._regions: dict[Hashable, set[str]] = defaultdict(set)  # those that have had to run uncompiled
        self._due: set[Hashable] = set()
        self.is_long_job = False  # the caller knows that everything will repay its time

    def is_due(self, case: Hashable, region: str, tokens: int) -> bool:
        """Whether to compile this call of a region, which has no graph yet. If not, it is counted as a loss."""
        if self.is_long_job:
            return True
        if case not in self._due:
            self._regions[case].add(region)
            cost = _GRAPH_SECONDS * len(self._regions[case]) + (0 if self._due else _START_SECONDS)
            if self._lost[case] >= cost / 2:
                self._due.add(case)
            self._lost[case] += _CALL_SECONDS + tokens * _TOKEN_SECONDS
        return case in self._due
