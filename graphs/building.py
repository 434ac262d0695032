"""From a spec to a model: build a skeleton on the meta device, allocate it, and fill it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from blockloom.blocks import Linear
from blockloom.blocks.memory import empty_weight
from blockloom.common.errors import InputError
from blockloom.specs import ModelSpec
from blockloom.specs.sharding import WHOLE, TensorShard

from .devices import (
    Device,
    Dtype,
    fit_threads_to_cpu_quota,
    require_memories,
    resolve_device,
    resolve_dtype,
)
from .model import Model

Prepare = Callable[[Model], None]
"""Changes a skeleton before it gets memory, as quantisation and sharding do."""
Place = Device | Callable[[Model], Mapping[str, torch.device]] | None
"""One device, or a function that chooses a device for each unit of the prepared skeleton."""


def skeleton(spec: ModelSpec, dtype: Dtype) -> Model:
    """The model on the meta device: every shape and dtype, and no memory."""
    with torch.device("meta"):
        return Model(spec).to(resolve_dtype(dtype))


def unit_devices(model: Model, place: Place) -> dict[str, torch.device]:
    return dict(place(model)) if callable(place) else dict.fromkeys(model.units(), resolve_device(place))


@contextlib.contextmanager
def forked_rng(devices: Mapping[str, torch.device], seed: int) -> Iterator[None]:
    """Draw from `seed`, and leave torch's random state as it was."""
    if not isinstance(seed, Integral) or not -(2**63) <= seed < 2**64:
        raise InputError(f"seed must be a whole number of up to 64 bits, not {seed!r:.60}")
    on_cpu = all(device.type == "cpu" for device in devices.values())
    with torch.random.fork_rng([] if on_cpu else range(torch.accelerator.device_count())):
        if on_cpu:
            torch.default_generator.manual_seed(int(seed))
        else:
            torch.manual_seed(int(seed))
        yield


def allocate(model: Model, device: Device | Mapping[str, torch.device] | None) -> Model:
    """Give a skeleton memory. Every tensor is initialised, except those of the `Linear` layers."""
    fit_threads_to_cpu_quota()
    devices = device if isinstance(device, Mapping) else unit_devices(model, device)
    sizes = ((devices[unit], size) for unit, size in model.unit_bytes().items())
    require_memories(model.spec.name, sizes, "try a 16-bit dtype, quantisation or a smaller spec")
    for unit, modules in model.owned_modules().items():
        _materialize(modules, devices[unit])
    if model.is_divided:
        _reset_shards(model)
    else:
        reset_parameters(model)
    return model


def _materialize(modules: Iterable[nn.Module], device: torch.device) -> None:
    for module in modules:
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            empty = empty_weight(tensor.shape, tensor.dtype, device)
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(module, name, nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty)


def reset_parameters(model: nn.Module) -> None:
    for module in reversed(list(model.modules())):  # children first, so that a parent can override them
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()


@torch.no_grad()
def _reset_shards(model: Model) -> None:
    """Initialise an unsharded model on one device, without its linear layers, and copy this rank's shards from it."""
    whole, parts = skeleton(model.spec, model.dtype), model.shard.tensors(model.spec)
    _materialize((module for module in whole.modules() if not isinstance(module, Linear)), model.device)
    reset_parameters(whole)
    own = dict(chain(model.named_parameters(), model.named_buffers()))
    for name, values in chain(whole.named_parameters(), whole.named_buffers()):
        if not values.is_meta:
            for axis, ranges in enumerate(parts[name].ranges if name in parts else ()):
                values = _cut(values, axis, ranges)
            own[name].copy_(values)
    for module in model.modules():
        if isinstance(module, Linear):
            reset_parameters(module)


def _cut(values: Tensor, axis: int, ranges: Iterable[range]) -> Tensor:
    return torch.cat([values.narrow(axis, held.start, len(held)) for held in ranges], axis)


class _ShardInitializer(Linear):
    """Draws the initial weights of an unsharded linear layer, piece by piece, and stores only `target`'s shard."""

    def __init__(self, target: Linear, shard: TensorShard, device: torch.device) -> None:
        super().__init__(0, 0, std=target.std)
        self.weight = nn.Parameter(torch.empty((), device=device).expand(shard.whole))
        self.bias, self.target, self.shard = target.bias, target, shard

    def assign(self, values: Tensor, rows: Any = ...) -> None:
        *expert, drawn = rows
        own_expert = []
        if expert:
            own_expert = [own.start for _, own in self.shard.overlaps(0, range(expert[0], expert[0] + 1))]
            if not own_expert:  # another rank holds this expert
                return
        for drawn_rows, own_rows in self.shard.overlaps(-2, range(drawn.start, drawn.start + len(values))):
            self.target.assign(_cut(values[drawn_rows], -1, self.shard.ranges[-1]), (*own_expert, own_rows))


def build(
    spec: ModelSpec,
    seed: int | None = 0,
    dtype: Dtype = torch.float32,
    device: Place = None,
    prepare: Prepare | None = None,
) -> Model:
    """A model with newly initialised weights, in eval mode. With a seed, torch's own random state is left as it was."""
    model = skeleton(spec, dtype)
    if prepare:
        prepare(model)
    devices = unit_devices(model, device)
    if devices["embedding"].type == "meta":
        return model.eval()
    with contextlib.nullcontext() if seed is None else forked_rng(devices, seed):
        allocate(model, devices)
        shards, divided = model.shard.tensors(spec), model.is_divided
        for name, module in model.named_modules():
            if isinstance(module, Linear):
                if divided:  # every rank draws everything, on one device, as one process would
                    shard = shards.get(f"{name}.weight") or WHOLE.part(module.shape)
                    module = _ShardInitializer(module, shard, model.device)
                module.draw(spec.init_std)
    return model.eval()
