"""Weight mappings: which rows of a model's tensor each tensor of a file holds, and copying them either way."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import torch
from einops import rearrange
from torch import Tensor, nn

from blockloom.blocks import Linear
from blockloom.common.errors import InputError
from blockloom.specs.families.tensors import TensorTable, locate, rows_of
from blockloom.specs.sharding import TensorShard

from ..model import Model
from .savable import cast_checked
from .slices import read_ranges
from .stored import StoredTensor, TensorToWrite

PIECE = 2**20  # elements moved at a time

_Index = tuple[int | slice, ...]


@dataclass
class WeightMapping:
    """Where one tensor of a file lives in the model: some rows of one of the model's tensors.

    It refers to a module and an attribute, not to a tensor, so it stays valid when the model is allocated.
    """

    name: str  # in the file
    module: nn.Module
    attribute: str
    rows: Sequence[range]  # along the first axis, after that of the experts; the file holds them in this order
    expert: int | None = None  # None for a whole stack
    layout: str | None = None  # an einops pattern from our axes to those of the file; in a stack, for one expert
    axes: Mapping[str, int] = field(default_factory=dict)
    raw: bool = False  # copy quantised weights and their scales as they are, in their own dtype
    transposed: bool = False  # `rows` and `layout` refer to the transpose of the model's tensor

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.attribute)
        return tensor.detach().T if self.transposed else tensor.detach()

    @property
    def _outline(self) -> Tensor:
        """An empty tensor in the shape of the values, which quantised weights may store in fewer elements."""
        return torch.empty(self.tensor.shape if self.linear is None else self.linear.shape, device="meta")

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape in the file."""
        experts = _experts(self.module)
        return (experts, *self._matrix_shape) if experts and self.expert is None else self._matrix_shape

    @cached_property
    def _matrix_shape(self) -> tuple[int, ...]:
        """That shape without the axis of the experts."""
        shape = (sum(map(len, self.rows)), *self._outline.shape[_row_axis(self.module) + 1 :])
        if self.layout:
            return tuple(rearrange(torch.empty(shape, device="meta"), self.layout, **self.axes).shape)
        return shape

    def load(self, stored: StoredTensor) -> None:
        if self.layout:
            for number, expert in enumerate(self._held_experts()):
                matrix = stored.read(self._matrix_shape, number * math.prod(self._matrix_shape))
                for rows, values in self._by_range(self._in_our_layout(matrix)):
                    self._set(self._index(expert, rows), values)
            return
        start, outline = 0, self._outline
        for index in self._piece_indices():
            target, shape = self.tensor[index], outline[index].shape
            if target.is_cpu and target.is_contiguous() and target.dtype == stored.dtype:
                stored.fill(target, start)
            else:
                self._set(index, stored.read(shape, start))
            start += shape.numel()

    def load_shard(self, stored: StoredTensor, shard: TensorShard) -> None:
        """Read only the shard that this rank holds. `rows` and `expert` are indices into the unsharded tensor."""
        if shard.zero:
            self.tensor.zero_()
            return
        in_file = torch.empty(stored.shape, device="meta")  # views of it tell where their elements are stored
        if self.transposed:
            shard = replace(shard, whole=shard.whole[::-1], ranges=shard.ranges[::-1])
        row_axis = _row_axis(self.module)
        step = max(1, PIECE // math.prod(shard.shape[row_axis + 1 :]))
        for expert, stored_matrix in self._held_matrices(in_file, shard):
            matrix = self._in_our_layout(stored_matrix)
            if matrix.untyped_storage() is not in_file.untyped_storage():  # no view has this layout: read it all
                matrix = self._in_our_layout(read_ranges(stored, stored_matrix, ()))
            for rows, view in self._by_range(matrix):
                for stored_rows, own_rows in shard.overlaps(row_axis, rows):
                    start = own_rows.start
                    for piece in view[stored_rows].split(step):
                        values = read_ranges(stored, piece, shard.ranges[row_axis + 1 :])
                        self._set((*expert, slice(start, start + len(piece))), values)
                        start += len(piece)

    def _by_range(self, matrix: Tensor) -> Iterator[tuple[range, Tensor]]:
        """Each range of `rows`, with its part of a matrix that holds them all."""
        return zip(self.rows, matrix.split([len(rows) for rows in self.rows]), strict=True)

    def _held_experts(self) -> Sequence[int | None]:
        """The experts that the file's tensor holds, or one None if the module has no experts."""
        experts = _experts(self.module)
        return range(experts) if experts and self.expert is None else [self.expert]

    def _held_matrices(self, view: Tensor, shard: TensorShard) -> Iterator[tuple[_Index, Tensor]]:
        """The matrices of `view` that this rank holds, each with its index in the rank's own stack of experts."""
        if not _experts(self.module):
            yield (), view
            return
        for own_expert, expert in enumerate(chain(*shard.ranges[0])):
            if self.expert is None:
                yield (own_expert,), view[expert]
            elif self.expert == expert:
                yield (own_expert,), view

    def _in_our_layout(self, tensor: Tensor) -> Tensor:
        if not self.layout:
            return tensor
        our_axes, stored_axes = self.layout.split("->")
        return rearrange(tensor, f"{stored_axes}->{our_axes}", **self.axes)

    def to_write(self, dtype: torch.dtype) -> TensorToWrite:
        return TensorToWrite(self.name, self.shape, dtype, self.pieces(self._get))

    def pieces(self, read: Callable[[_Index], Tensor]) -> Iterator[Tensor]:
        """What `read` gives for each of the tensor's elements, arranged as the file holds them."""
        if self.layout:
            for expert in self._held_experts():
                matrix = torch.cat([read(self._index(expert, rows)) for rows in self.rows])
                yield rearrange(matrix, self.layout, **self.axes)
        else:
            yield from map(read, self._piece_indices())

    @property
    def linear(self) -> Linear | None:
        """The linear layer whose weights these are, which may keep them quantised."""
        if isinstance(self.module, Linear) and self.attribute == "weight" and not self.raw:
            return self.module
        return None

    def _get(self, index: _Index) -> Tensor:
        return self.tensor[index] if self.linear is None else self.linear.values(index)

    def _set(self, index: _Index, values: Tensor) -> None:
        _check_range(self.name, values, self.tensor.dtype)
        if self.linear is None:
            self.tensor[index].copy_(values)
        else:
            self.linear.assign(values, index)

    def _index(self, expert: int | None, rows: range) -> _Index:
        row_slice = slice(rows.start, rows.stop)
        return (row_slice,) if expert is None else (expert, row_slice)

    def _piece_indices(self) -> Iterator[_Index]:
        step = max(1, PIECE // math.prod(self._outline.shape[_row_axis(self.module) + 1 :]))
        for expert in self._held_experts():
            for rows in self.rows:
                for start in range(0, len(rows), step):
                    yield self._index(expert, rows[start : start + step])


def _check_range(name: str, values: Tensor, dtype: torch.dtype) -> None:
    """Refuse a cast that would turn a finite value into infinity."""
    if not dtype.is_floating_point or torch.finfo(values.dtype).max <= torch.finfo(dtype).max:
        return
    if not torch.stack(values.aminmax()).to(dtype).isfinite().all():  # much quicker than checking every value
        cast_checked(values, dtype, name)


def _experts(module: nn.Module) -> int:
    """The number of experts in a stacked linear layer; zero for any other module."""
    return len(module.weight) if isinstance(module, Linear) and module.weight.ndim == 3 else 0


def _row_axis(module: nn.Module) -> int:
    return 1 if _experts(module) else 0


def _tensors(model: Model) -> Iterator[tuple[str, nn.Module, str, int]]:
    """Each tensor's name, module, attribute and number of rows."""
    if model.shard.ranks > 1:
        raise InputError(f"with {model.shard} a rank holds only its part of the model: load it whole to save it")
    for name, tensor in model.state_dict().items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        yield name, module, attribute, tensor.shape[_row_axis(module)]


def _is_quantized(module: nn.Module, attribute: str) -> bool:
    return isinstance(module, Linear) and module.format is not None and attribute in ("weight", "scale")


def native_mappings(model: Model) -> list[WeightMapping]:
    """The mappings of our own format: every tensor unchanged, under its name in the state dict."""
    return [
        WeightMapping(name, module, attribute, [range(rows)], raw=_is_quantized(module, attribute))
        for name, module, attribute, rows in _tensors(model)
    ]


def table_mappings(model: Model, table: TensorTable) -> list[WeightMapping]:
    """The mappings of another format, from its table of names. Its tensors are always floating-point."""
    mappings = []
    for name, module, attribute, count in _tensors(model):
        if isinstance(module, Linear) and attribute == "scale":
            continue
        parts, block = locate(table, model.spec, name)
        if parts[0].transposed:
            count = getattr(module, attribute).shape[1]
        for part, rows in zip(parts, rows_of(parts, block, count), strict=True):
            for expert in range(_experts(module)) if "{expert}" in part.name else [None]:
                stored_name = part.name.replace("{expert}", str(expert))
                mapping = WeightMapping(stored_name, module, attribute, rows, expert, part.layout, part.axes(block))
                mapping.transposed = part.transposed
                mappings.append(mapping)
    return mappings
