"""What designs cost, and the limits on that."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from blockloom.specs import ModelSpec, estimate
from blockloom.specs.cost import state_bytes

from .candidates import Site
from .design import Choice, Design, block_of


class Costs(NamedTuple):
    """Each as a share of the teacher's. As limits, those that are free are infinite."""

    cache: float
    parameters: float
    time: float  # of a decode step at the end of the context

    def excess(self, limits: "Costs") -> float:
        """How far these are over the limits, in all."""
        return sum(max(0.0, round(cost - limit, 9)) for cost, limit in zip(self, limits, strict=True))

    def plus(self, added: "Costs", removed: "Costs") -> "Costs":
        return Costs(*(cost + more - less for cost, more, less in zip(self, added, removed, strict=True)))


class CostModel:
    """A decode step's time is taken to follow the bytes that it reads, at one rate for weights and one for the cache.

    `cache_time` is the share of the teacher's step that it spends on its cache.
    """

    def __init__(
        self, spec: ModelSpec, sites: Sequence[Site], context: int, dtype: torch.dtype, cache_time: float = 0.0
    ) -> None:
        self.spec, self.sites, self.context, self.dtype, self._cache_time = spec, sites, context, dtype, cache_time
        self._teacher = estimate(spec, context, 1, dtype)
        self.of_choice = cache(self._of_choice)

    def _of_choice(self, index: int, choice: Choice) -> Costs:
        block, width = block_of(self.sites[index], choice), self.spec.hidden_size
        if block is None:
            return Costs(0, 0, 0)
        teacher = self._teacher
        state = sum(state_bytes(block, width, self.context, self.dtype))
        share = state / max(1, teacher.kv_cache_bytes + teacher.state_bytes)
        weights = block.active_parameters(width) / teacher.active_parameters
        parameters = (block.parameters(width) + self.spec.norm.parameters_around(block, width)) / teacher.parameters
        return Costs(share, parameters, self._cache_time * share + (1 - self._cache_time) * weights)

    def of_design(self, design: Design) -> Costs:
        total = Costs(1, 1, 1)
        for index, choice in enumerate(design):
            total = total.plus(self.of_choice(index, choice), self.of_choice(index, Choice()))
        return total
