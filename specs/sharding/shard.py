"""One rank's share of a model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from blockloom.common.arguments import require_count
from blockloom.common.errors import InputError

from ..block import BlockSpec, StateSpec
from ..model import ModelSpec
from ..parallel import ParallelSpec, join_states
from ..weight_formats import WeightLayout
from .splits import SPLITS, Axis, Map, Run, Split

MAX_RANKS = 1024


@dataclass(frozen=True)
class TensorShard:
    """What one rank holds of a tensor: along each axis, the concatenation of these ranges."""

    whole: tuple[int, ...]
    ranges: tuple[tuple[range, ...], ...]
    zero: bool = False
    """True for a row-parallel layer's bias on all ranks but the first: they hold zeros, so it is added only once."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, axis)) for axis in self.ranges)

    @property
    def elsewhere(self) -> int:
        """The number of elements that this rank does not hold."""
        return math.prod(self.whole) - math.prod(self.shape)

    def stored_as(self, layout: WeightLayout, name: str) -> tuple["TensorShard", "TensorShard"]:
        """The shards of the quantised `weight` and of the `scale` that hold this shard of the matrix `name`."""
        if layout.group is None:
            return self, TensorShard(self.whole[:-1], self.ranges[:-1])
        if not all(layout.fits(held.start) and layout.fits(held.stop) for held in self.ranges[-1]):
            raise InputError(
                f"{name} cannot be split this way in {layout.name}: a rank's {self.shape[-1]} inputs are not whole "
                f"groups of {layout.group}. Use fewer ranks, or int8 for this block"
            )
        return self._with_inputs_by(layout.per_byte), self._with_inputs_by(layout.group)

    def _with_inputs_by(self, size: int) -> "TensorShard":
        inputs = tuple(range(held.start // size, held.stop // size) for held in self.ranges[-1])
        return TensorShard((*self.whole[:-1], self.whole[-1] // size), (*self.ranges[:-1], inputs))

    def overlaps(self, axis: int, wanted: range) -> Iterator[tuple[slice, slice]]:
        """The parts of `wanted` that this rank holds, each as a slice of `wanted` and of the rank's own tensor."""
        start = 0
        for held in self.ranges[axis]:
            low, high = max(held.start, wanted.start), min(held.stop, wanted.stop)
            if low < high:
                shift = start - held.start
                yield slice(low - wanted.start, high - wanted.start), slice(low + shift, high + shift)
            start += len(held)


@dataclass(frozen=True)
class Shard:
    """One rank's place in a mesh of `expert_parallel` rows by `tensor_parallel` columns. The default is unsharded."""

    tensor_parallel: int = 1
    expert_parallel: int = 1
    rank: int = 0

    def __post_init__(self) -> None:
        require_count("tensor_parallel", self.tensor_parallel)
        require_count("expert_parallel", self.expert_parallel)
        if self.ranks > MAX_RANKS:
            raise InputError(f"a model is split over at most {MAX_RANKS:,} ranks, not {self.ranks:,}")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.expert_parallel

    def place(self, by: str) -> tuple[int, int]:
        """This rank's index along one axis of the mesh, and that axis's length."""
        row, column = divmod(self.rank, self.tensor_parallel)
        return (column, self.tensor_parallel) if by == "tensor_parallel" else (row, self.expert_parallel)

    def split(self, block: BlockSpec, width: int) -> Split:
        return SPLITS[block.kind](block, width, self.tensor_parallel) if block.kind in SPLITS else Split()

    def ends(self, spec: ModelSpec) -> Split:
        """The split of the modules outside the layers: the embedding, the head and the spout."""
        width, head, tokens = spec.hidden_size, spec.head, [Run("vocab_size", spec.vocab_size, overlap="if_uneven")]
        maps = {"embedding": Map(width, tokens)}
        if head.projection:
            maps["head.projection"] = Map(width, width, bias=True)
        if not head.tied and head.num_labels is None:
            maps["head.out"] = Map(width, tokens)
        if spec.spout:
            shares = [run for branch in spec.branches for run in self.spout(branch.block, width)]
            maps["spout.out"] = Map(spec.spout.size, shares, precise=True)
        return Split(maps)

    def spout(self, block: BlockSpec, width: int) -> Sequence[Run]:
        return self.split(block, width).spout or [Run("the spout", 1, block.spout_size(width), "if_fewer")]

    def part(self, axes: Sequence[Axis], zero: bool = False) -> TensorShard:
        """This rank's shard of a tensor with these axes."""
        whole, ranges = [], []
        for axis in axes:
            length, held = 0, []
            for run in [Run("", 1, axis, "if_fewer")] if isinstance(axis, int) else axis:
                own = run.held(*self.place(run.by))
                held.append(range(length + own.start, length + own.stop))
                length += run.count * run.size
            whole.append(length)
            ranges.append(tuple(held))
        return TensorShard(tuple(whole), tuple(ranges), zero)

    def parts(self, split: Split) -> dict[str, TensorShard]:
        """The shard of each tensor, by name, before any quantisation."""
        parts = {name: self.part(axes) for name, axes in split.tensors.items()}
        for name, linear in split.maps.items():
            parts[f"{name}.weight"] = self.part(linear.axes)
            if linear.bias:
                added_elsewhere = not isinstance(linear.inputs, int) and self.rank % self.tensor_parallel > 0
                parts[f"{name}.bias"] = self.part(linear.axes[:-1], added_elsewhere)
        return parts

    def splits(self, spec: ModelSpec) -> dict[str, Split]:
        """Every split of the model, by the prefix of its names. A whole model has none."""
        if self.ranks == 1:
            return {}
        blocks = {f"{b.path}.": self.split(b.block, spec.hidden_size) for b in spec.branches if b.owns_weights}
        return {"": self.ends(spec)} | blocks

    def tensors(self, spec: ModelSpec) -> dict[str, TensorShard]:
        """The shards of the model's tensors, by their names in its state dict."""
        splits = self.splits(spec).items()
        return {prefix + name: part for prefix, split in splits for name, part in self.parts(split).items()}

    def state(self, block: BlockSpec, width: int, max_length: int) -> Mapping[str, StateSpec]:
        if self.ranks == 1:
            return block.state(width, max_length)
        if isinstance(block, ParallelSpec):
            return join_states([self.state(branch, width, max_length) for branch in block.branches])
        states = dict(block.state(width, max_length))
        for name, (axis, runs) in self.split(block, width).state.items():
            shape = states[name].shape
            states[name] = replace(states[name], shape=(*shape[:axis], *self.part([runs]).shape, *shape[axis + 1 :]))
        return states

    def problem(self, spec: ModelSpec) -> str | None:
        """Why the model cannot be split this way, if it cannot."""
        routed = False
        for name, block in {branch.name: branch.block for branch in spec.branches}.items():
            if block.kind not in SPLITS and self.tensor_parallel > 1:
                return f"blocks.{name} is of kind {block.kind}, for which no split is registered"
            for run in self.split(block, spec.hidden_size).runs():
                routed |= run.by == "expert_parallel"
                if not run.divides(ranks := self.place(run.by)[1]):
                    return f"blocks.{name} has {run.name} = {run.count}, which does not divide over {ranks} ranks"
        return "it has no experts to split" if self.expert_parallel > 1 and not routed else None

    def check(self, spec: ModelSpec) -> None:
        if (problem := self.problem(spec)) is None:
            return
        advice = []
        for by in ("tensor_parallel", "expert_parallel"):
            if sizes := [str(n) for n in range(2, 65) if not Shard(**{by: n}).problem(spec)]:
                advice.append(f"{by} of {', '.join(sizes)}")
        advice.append("a device_map, which keeps layers whole")
        raise InputError(f"{spec.name} cannot have {self}: {problem}. What would work: {'; '.join(advice)}")

    def __str__(self) -> str:
        sizes = {"tensor_parallel": self.tensor_parallel, "expert_parallel": self.expert_parallel}
        return " and ".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "one rank"


WHOLE = Shard()
