"""What each device would hold. A model's units are `embedding`, `layers.0`, `layers.1`, ... and `head`."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import ByteSize, TypeAdapter

from blockloom.common.errors import InputError

from ..base import DTYPE_BYTES, MAX_SIZE, linear_size
from ..cost import dtype_name, estimate, float32_surplus
from ..model import ModelSpec, Placement
from ..weight_formats import WeightLayout, fitting
from .precision import Quantize, chosen_layouts
from .shard import Shard
from .splits import Split


@dataclass(frozen=True)
class DeviceUsage:
    """One device's bytes. Activations and the runtime come on top."""

    units: list[str]
    weight_bytes: int
    cache_bytes: int
    longest_context: int | None
    """Tokens in each row. Zero if nothing fits; None if there is no limit, or the memory is not known."""


def parse_bytes(name: str, size: object) -> int:
    try:
        count = int(TypeAdapter(ByteSize).validate_python(size))
    except (ValueError, OverflowError):
        count = -1
    if count < 0 or isinstance(size, bool) or "," in str(size):
        raise InputError(f"{name} must be a size, such as 80GiB or 500MB, not {size!r}")
    return count


def units(spec: ModelSpec) -> list[str]:
    """The units in the order that they run. A tied head is part of the embedding, whose matrix it uses."""
    names = ["embedding", *(f"layers.{index}" for index in range(spec.num_layers))]
    return names if spec.head.tied else [*names, "head"]


def device_map_problem(spec: ModelSpec, devices: Mapping[str, object]) -> str | None:
    """Layers that share tensors must be on one device. `devices` has the device of each unit."""
    first_layers: dict[tuple[str, int], int] = {}
    for branch in spec.branches:
        first = first_layers.setdefault((branch.name, branch.weight_set), branch.layer)
        shared = {f"the weights of blocks.{branch.name}": first}
        if source := branch.kv_source:
            shared[f"the keys and values of blocks.{source.name}"] = source.layer
        for what, layer in shared.items():
            if devices[f"layers.{layer}"] != devices[f"layers.{branch.layer}"]:
                return f"layers {layer} and {branch.layer} share {what}, so they must be on one device"
    return None


def weight_bytes(spec: ModelSpec, shard: Shard, dtype: object, quantize: Quantize = None) -> dict[str, int]:
    """The bytes of each unit's parameters that one rank holds."""
    itemsize, width, head = DTYPE_BYTES[dtype_name(dtype)], spec.hidden_size, spec.head
    layouts, norm = chosen_layouts(spec, quantize), spec.norm.parameters(width)

    def saved(split: Split, wanted: WeightLayout | None) -> int:
        """The bytes that sharding and quantisation take off a block's full size."""
        parts = shard.parts(split)
        total = itemsize * sum(part.elsewhere for part in parts.values())
        for name, linear in split.maps.items():
            if wanted and not linear.precise:
                part = parts[f"{name}.weight"]
                layout = fitting(wanted, part.whole[-1])
                part.stored_as(layout, name)  # raises if the split cuts a group
                total += math.prod(part.shape) * itemsize - layout.bytes(part.shape)
        return total

    counts: Counter[str] = Counter()  # of the whole model's parameters
    savings: Counter[str] = Counter()
    by_block = {name: saved(shard.split(b, width), layouts[f"blocks.{name}"]) for name, b in spec.blocks.items()}
    for placed in spec.placements:
        unit = f"layers.{placed.layer}"
        counts[unit] += spec.norm.parameters_around(placed.block, width) if placed.owns_norms else 0
        for branch in placed.branches:
            if branch.owns_weights:
                counts[unit] += branch.block.parameters(width)
                savings[unit] += by_block[branch.name] - float32_surplus(branch.block, width, dtype)
    if spec.extra_positions_layer is not None:
        counts[f"layers.{spec.extra_positions_layer}"] += (spec.learned_positions or 0) * width
    if not head.tied:
        projection = linear_size(width, width, bias=True) if head.projection else 0
        final_norm = norm if spec.norm.final else 0
        counts["head"] = final_norm + projection + linear_size(width, head.num_labels or spec.vocab_size)
    counts["embedding"] = estimate(spec).parameters - counts.total()
    for name, linear in shard.ends(spec).maps.items():
        unit = "head" if name.startswith("head.") and not head.tied else "embedding"
        savings[unit] += saved(Split({name: linear}), layouts["head" if name.startswith("head.") else "embedding"])
    return {unit: counts[unit] * itemsize - savings[unit] for unit in units(spec)}


def cache_bytes(
    spec: ModelSpec, shard: Shard, placements: Iterable[Placement], context: int, batch_size: int, dtype: object
) -> int:
    weights, total = dtype_name(dtype), 0
    for name, count in Counter(branch.name for placed in placements for branch in placed.branches).items():
        for state in shard.state(spec.blocks[name], spec.hidden_size, context).values():
            total += count * batch_size * math.prod(state.shape) * DTYPE_BYTES[state.dtype_name(weights)]
    return total


def device_usage(
    spec: ModelSpec, shard: Shard, weights: dict[str, int], memory: int | None, context: int, rows: int, dtype: object
) -> DeviceUsage:
    """What the units in `weights` and their cache take on a device of `memory` bytes."""
    placements = [placed for placed in spec.placements if f"layers.{placed.layer}" in weights]
    total, longest = sum(weights.values()), None

    def cache(length: int) -> int:
        return cache_bytes(spec, shard, placements, length, rows, dtype)

    if memory is not None:
        longest = bisect_right(range(1, MAX_SIZE**2), memory - total, key=cache)
        longest = min(longest, spec.learned_positions or longest)
    return DeviceUsage(list(weights), total, cache(context), None if longest == MAX_SIZE**2 - 1 else longest)


def fill(weights: dict[str, int], capacities: Sequence[float]) -> list[dict[str, int]] | None:
    """The units of each device, filled in order; None if they don't fit."""
    held: list[dict[str, int]] = [{} for _ in capacities]
    device = used = 0
    for unit, size in weights.items():
        while used + size > capacities[device]:
            device, used = device + 1, 0
            if device == len(capacities):
                return None
        held[device][unit], used = size, used + size
    return held


def balance(weights: dict[str, int], capacities: Sequence[float]) -> list[dict[str, int]]:
    """Consecutive units for each device, chosen by bisection so that the fullest device is as empty as can be.

    Fullness is relative to a device's capacity. The result may exceed the capacities.
    """
    low, high = 0.0, 2 * sum(weights.values()) / max(*capacities, 1)
    for _ in range(60):
        share = (low + high) / 2
        if fill(weights, [share * capacity for capacity in capacities]):
            high = share
        else:
            low = share
    return fill(weights, [high * capacity for capacity in capacities]) or [weights]
