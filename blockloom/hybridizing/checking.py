"""A quick measurement of a design: on the questions of some passages, and on one stretch of text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockloom.graphs.layers import Residual

from .design import Design
from .library import Library
from .measuring import kl_from_teacher
from .probes import Probe, Probes


class Checker:
    """It keeps the last design's activations, so that only the blocks from the first difference on are run."""

    def __init__(self, library: Library, passages: Sequence[Probes]) -> None:
        self._library = library
        self._probes = [passages[0].text[0], *(probes.recall for probes in passages if probes.recall)]
        self._design: Design = ()
        self._residuals: list[Residual | None] = []
        self._streams: list[list[Tensor]] = [[] for _ in self._probes]  # each block's input, and then the last output

    @torch.no_grad()
    def kl(self, design: Design) -> tuple[float, float]:
        """From the teacher: on a token of text, and on a fact."""
        same = [old == new for old, new in zip(self._design, design, strict=False)] or [False] * len(design)
        first = [*same, False].index(False)
        if self._library.teacher.spec.shares_kv:  # a layer that reads another's keys needs that one to run too
            first = 0
        self._residuals = [
            self._residuals[index] if same[index] else self._library.residual(index, choice)
            for index, choice in enumerate(design)
        ]
        self._design = design
        text, *answers = (self._run(*each, first) for each in zip(self._probes, self._streams, strict=True))
        return text, sum(answers) / max(1, len(answers))

    def _run(self, probe: Probe, stream: list[Tensor], first: int) -> float:
        teacher = self._library.teacher
        x, context = probe.embed(teacher)
        stream[:] = stream[: first + 1] or [x]
        for index in range(first, len(self._design)):
            x, residual = stream[-1], self._residuals[index]
            stream.append(
                x if residual is None else residual(x, probe.state(self._library, index, self._design[index]), context)
            )
        return kl_from_teacher(teacher, teacher.head(stream[-1][0, probe.scored]), teacher, probe.taught) / probe.count
