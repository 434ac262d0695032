"""Quantising and dequantising a weight matrix, in each format of `specs.weight_formats`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from blockloom.specs import weight_formats as layouts


class WeightFormat(ABC):
    layout: layouts.WeightLayout
    weight_dtype: torch.dtype
    scale_dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.layout.name

    @abstractmethod
    def scales(self, values: Tensor, whole_row_max: Callable[[Tensor], Tensor]) -> Tensor:
        """The scales for `values` [..., K]. `whole_row_max` combines the maxima of the ranks that share a row."""

    @abstractmethod
    def quantize(self, values: Tensor, scale: Tensor) -> Tensor:
        """The stored weights that come nearest to float32 `values`, with these scales."""

    @abstractmethod
    def dequantize(self, weight: Tensor, scale: Tensor) -> Tensor:
        """The values [..., K] that stored weights stand for, in at least float32."""

    def __reduce__(self) -> str:
        return self.name.upper()  # a copy of a model, or an unpickled one, has the same objects below


class Int8(WeightFormat):
    """Whole numbers from -127 to 127, and a float32 scale for each row."""

    layout, weight_dtype, scale_dtype = layouts.INT8, torch.int8, torch.float32

    def scales(self, values: Tensor, whole_row_max: Callable[[Tensor], Tensor]) -> Tensor:
        low, high = values.aminmax(dim=-1)
        return whole_row_max(torch.maximum(-low, high).float()) / 127

    def quantize(self, values: Tensor, scale: Tensor) -> Tensor:
        return (values / scale.clamp(min=torch.finfo().tiny).unsqueeze(-1)).round_().to(torch.int8)

    def dequantize(self, weight: Tensor, scale: Tensor) -> Tensor:
        return weight * scale.unsqueeze(-1)


class Int4(WeightFormat):
    """Whole numbers from -8 to 7, and a float16 scale of either sign for each group of 32: GGUF's Q4_0.

    They are stored with 8 added. A group is 16 bytes, with 16 weights in the low bits and the next 16 in the high.
    """

    layout, weight_dtype, scale_dtype = layouts.INT4, torch.uint8, torch.float16
    GROUP = 32
    PEAKS = (-8.0, -7.5, -8.5, -7.0)  # where a group's largest weight may land; beyond -8 it is clipped

    def scales(self, values: Tensor, whole_row_max: Callable[[Tensor], Tensor]) -> Tensor:
        return self.search_scales(values.float(), self.PEAKS)

    def search_scales(self, values: Tensor, peaks: Sequence[float], importance: Tensor | None = None) -> Tensor:
        """For each group, the scale with the least squared error, weighted by the inputs' `importance` [K].

        Each candidate rounds the group with its largest weight at one of `peaks`, and fits a scale to the result.
        """
        groups = values.unflatten(-1, (-1, self.GROUP))
        weights = None if importance is None else importance.view(-1, self.GROUP)
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        peak = torch.where(high > -low, high, low)
        unit = groups / peak.masked_fill(peak == 0, 1)
        best, most_explained = torch.zeros_like(peak), torch.zeros_like(peak)
        for target in peaks:
            rounded = (unit * target).round_().clamp_(-8, 7)
            weighted = rounded if weights is None else rounded * weights
            along = (weighted * unit).sum(-1, keepdim=True)
            scale = along / (weighted * rounded).sum(-1, keepdim=True).clamp(min=torch.finfo().tiny)
            explained = scale * along  # the squared error is the group's own square, less this
            best = torch.where(explained > most_explained, scale, best)
            most_explained = torch.maximum(explained, most_explained)
        return (best * peak).squeeze(-1).half()

    def round(self, values: Tensor, scale: Tensor) -> Tensor:
        """The nearest whole numbers, as floats, for scales that broadcast against the values."""
        return (values / scale.float().masked_fill(scale == 0, 1)).round_().clamp_(-8, 7)

    def quantize(self, values: Tensor, scale: Tensor) -> Tensor:
        stored = self.round(values.unflatten(-1, (-1, self.GROUP)), scale.unsqueeze(-1)).add_(8)
        first, second = stored.chunk(2, dim=-1)
        return first.add(second, alpha=16).to(torch.uint8).flatten(-2)

    def dequantize(self, weight: Tensor, scale: Tensor) -> Tensor:
        groups = weight.unflatten(-1, (-1, self.GROUP // 2)).int()  # TensorRT has no arithmetic on bytes
        high = groups // 16
        numbers = torch.cat([groups - 16 * high, high], dim=-1) - 8
        return (numbers.float() * scale.float().unsqueeze(-1)).flatten(-2)

    def dequantize_into(self, out: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        """The same, into float32 `out`. Without a compiler, this is several times quicker."""
        groups = weight.unflatten(-1, (-1, self.GROUP // 2))
        numbers = torch.cat([groups & 15, groups >> 4], dim=-1).view(torch.int8).sub_(8)
        out.view(numbers.shape).copy_(numbers).mul_(scale.float().unsqueeze(-1))
        return out


INT8, INT4 = Int8(), Int4()
FORMATS: dict[str, WeightFormat] = {format.name: format for format in (INT8, INT4)}
