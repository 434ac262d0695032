"""The quantised formats of a weight matrix, as data: the shapes of their tensors, and their size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class WeightLayout:
    """A matrix [..., inputs] is stored as whole numbers in `weight`, and a `scale` for each row or group."""

    name: str
    per_byte: int  # weights in each byte
    group: int | None  # consecutive inputs that share a scale; None for a whole row
    scale_bytes: int

    def fits(self, inputs: int) -> bool:
        """Whether a row of this many weights, or a rank's part of one, is made of whole groups."""
        return inputs % (self.group or 1) == 0

    def weight_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] // self.per_byte)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] // self.group) if self.group else tuple(shape[:-1])

    def bytes(self, shape: Sequence[int]) -> int:
        return math.prod(self.weight_shape(shape)) + math.prod(self.scale_shape(shape)) * self.scale_bytes


INT8 = WeightLayout("int8", per_byte=1, group=None, scale_bytes=4)
INT4 = WeightLayout("int4", per_byte=2, group=32, scale_bytes=2)
LAYOUTS = {layout.name: layout for layout in (INT8, INT4)}


def fitting(layout: WeightLayout, inputs: int) -> WeightLayout:
    """The layout that a matrix gets when this one is asked for: int8 if its rows are not made of whole groups."""
    return layout if layout.fits(inputs) else INT8
