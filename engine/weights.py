"""Noticing that a model has changed since the engine took it, and explaining logits that are not finite.

torch counts most writes to a tensor, but not those of fused optimisers or through `.data`, as peft's merge makes. So we
also watch optimisers' steps, compare a few values of each tensor, and take a checksum before saved state is reused.
"""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import cache
from itertools import chain
from operator import is_

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from blockloom.blocks import torch_internals
from blockloom.blocks.cpu.deferral import deferrable, deferring_kernels, is_deferred
from blockloom.blocks.cpu.runtime import launch, parts_for
from blockloom.blocks.cpu.target import SUPPORTED
from blockloom.common.errors import NumericalError
from blockloom.compile.regions import Compiler
from blockloom.graphs.model import Model

_SAMPLE_BYTES = 64  # of each tensor, from its start
_PIECE = 2**16  # words; this many stay in the cache as 64-bit integers

_snapshots: "weakref.WeakSet[ModelSnapshot]" = weakref.WeakSet()


class Change(IntEnum):
    NONE = 0
    VALUES = 1  # the same tensors at the same addresses hold other values
    STRUCTURE = 2  # a tensor has moved, or a tensor, module, attribute or hook has been added, replaced or removed


class Entries:
    """Some entries of some dictionaries, to see quickly whether each still holds the same object."""

    def __init__(self, places: Iterable[tuple[Mapping[str, object], str]]) -> None:
        pairs = list(places)
        self._owners, self._names = [owner for owner, _ in pairs], [name for _, name in pairs]
        self.values = [owner[name] for owner, name in pairs]

    def are_unchanged(self) -> bool:
        return all(map(is_, map(dict.get, self._owners, self._names), self.values))  # type: ignore[arg-type]


class ModelSnapshot:
    """What a model looked like. It refers to the model's parts, but does not keep the model itself alive.

    With `sums_uncounted`, each thorough check reads all of any tensor whose writes torch never counts.
    """

    def __init__(self, model: nn.Module, sums_uncounted: bool = False) -> None:
        modules = list(model.modules())
        members = [own for module in modules for own in torch_internals.members(module)]
        attributes = [vars(module) for module in modules[1:]]  # those of the model itself are metadata
        places = [(own, name) for own in members for name in own]
        settings = [(own, name) for own in attributes for name in own if name[0] != "_" and name != "training"]
        self._weights = Entries((own, name) for own, name in places if isinstance(own[name], Tensor))
        self._others = Entries([(own, name) for own, name in places if not isinstance(own[name], Tensor)] + settings)
        self._dictionaries = members + attributes
        self._sizes = list(map(len, self._dictionaries))

        self._hooks = [own for module in modules for own in torch_internals.forward_hooks(module)]
        self._hooks += torch_internals.global_forward_hooks()
        self._hook_ids, self._hooks_registered = self._current_hooks(), torch_internals.hooks_ever_registered()

        self._tensors = [value for value in self._weights.values if isinstance(value, Tensor)]
        self._ids = set(map(id, self._tensors))
        self._addresses, self._layouts = list(map(Tensor.data_ptr, self._tensors)), self._current_layouts()
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._summed = [tensor for tensor in self._tensors if sums_uncounted and tensor.is_inference()]

        # On a CPU the samples are read by address, which is quick enough for every step.
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]  # so that no address is used again
        self._host_samples: list[ctypes.Array[ctypes.c_char]] = []
        self._device_samples: dict[torch.device, list[Tensor]] = defaultdict(list)
        for tensor in self._tensors:
            if tensor.is_contiguous() and not tensor.is_meta:
                sample = tensor.detach().view(-1).view(torch.uint8)[:_SAMPLE_BYTES]
                if tensor.is_cpu:
                    self._host_samples.append((ctypes.c_char * len(sample)).from_address(sample.data_ptr()))
                else:
                    self._device_samples[tensor.device].append(sample)
        self.accept_values()
        _watch_optimizers()
        _snapshots.add(self)

    def accept_values(self) -> None:
        self._was_optimized = False
        self._quick_values, self._slow_values = self._read_quick_values(), self._read_slow_values()

    def note_step(self, optimizer: Optimizer) -> None:
        if any(id(weight) in self._ids for group in optimizer.param_groups for weight in group["params"]):
            self._was_optimized = True

    def quick_change(self) -> Change:
        """For each step: it takes a fraction of a microsecond for each tensor."""
        if not self._weights.are_unchanged() or list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return Change.STRUCTURE
        if self._hook_ids or self._hooks_registered != torch_internals.hooks_ever_registered():
            self._hooks_registered = torch_internals.hooks_ever_registered()
            if self._current_hooks() != self._hook_ids:
                return Change.STRUCTURE
        return Change.VALUES if self._was_optimized or self._read_quick_values() != self._quick_values else Change.NONE

    def change(self) -> Change:
        """For each call: it also sees replaced modules, changed attributes, and values on an accelerator."""
        if not self._others.are_unchanged() or list(map(len, self._dictionaries)) != self._sizes:
            return Change.STRUCTURE
        if self._current_layouts() != self._layouts:
            return Change.STRUCTURE
        return self.quick_change() or (Change.NONE if self._read_slow_values() == self._slow_values else Change.VALUES)

    def _read_quick_values(self) -> object:
        """Only while every tensor is still at its address."""
        return torch_internals.versions(self._counted), b"".join(self._host_samples)

    def _read_slow_values(self) -> object:
        samples = [torch.cat(views).cpu().numpy().tobytes() for views in self._device_samples.values()]
        return samples, _checksums(self._summed)

    def _current_layouts(self) -> object:
        return list(map(Tensor.size, self._tensors)), list(map(Tensor.stride, self._tensors))

    def _current_hooks(self) -> list[int]:
        return list(chain.from_iterable(self._hooks))


@cache
def _watch_optimizers() -> None:
    def after_step(optimizer: Optimizer, *arguments: object) -> None:
        for snapshot in list(_snapshots):
            snapshot.note_step(optimizer)

    register_optimizer_step_post_hook(after_step)


class Checksum:
    """For the reuse of saved state: it sees a change to any value, but reads all weights, as a short prompt does."""

    def __init__(self, model: nn.Module, compiler: Compiler) -> None:
        self._model, self._compiler = model, compiler
        self._sums: list[int] = []

    def is_unchanged(self) -> bool:
        """Since the last time that it was asked."""
        previous = self._sums
        with deferring_kernels(self._compiler.defers_kernels):
            self._sums = _checksums(chain(self._model.parameters(), self._model.buffers()))
        return self._sums == previous


def _checksums(tensors: Iterable[Tensor]) -> list[int]:
    sums = [_checksum(tensor.detach().contiguous()) for tensor in tensors]  # an accelerator works through all at once
    return [sum(parts.tolist()) % 2**64 for parts in sums]


@deferrable(most_values=math.inf)
def _checksum(tensor: Tensor) -> Tensor:
    """Numbers that add up to a checksum of the tensor's bits. On a CPU, one for each thread."""
    data = tensor.view(-1).view(torch.uint8)
    words = data.view(torch.int32) if len(data) % 4 == 0 and data.storage_offset() % 4 == 0 else data.int()
    if is_deferred():
        return _weighted_sum(words)
    if SUPPORTED and words.is_cpu:
        sums = words.new_zeros(parts_for(len(words), 2**15), dtype=torch.int64)
        launch(f"{__package__}.checksum_kernel:weighted_sum", len(sums), words, len(words), sums)
        return sums
    if len(words) % 2 == 0 and words.storage_offset() % 2 == 0:
        words = words.view(torch.int64)  # a sum of narrower integers would first copy them all
    runs = words.view(-1, math.gcd(len(words), 32)).sum(1)  # this misses only values that move within a run
    return (runs * torch.arange(1, 2 * len(runs), 2, device=runs.device)).sum(0, keepdim=True)


def _weighted_sum(words: Tensor) -> Tensor:
    """The very sum that the kernel gives, so that changing over to it does not look like a change of the weights."""
    odd = torch.arange(1, 2 * min(len(words), _PIECE) + 1, 2, device="cpu")
    sums = [
        piece.view(torch.uint32).long().mul_(odd[: len(piece)] + 2 * _PIECE * index).sum()
        for index, piece in enumerate(words.split(_PIECE))
    ]
    return torch.stack(sums)


def require_finite(logits: Tensor, model: Model) -> Tensor:
    """The logits [..., V], unless a row of them means nothing."""
    if not logits.amax(-1).isfinite().all():  # a maximum passes NaN on
        raise non_finite_logits(model)
    return logits


def non_finite_logits(model: Model) -> NumericalError:
    """The error for logits that hold NaN or infinity, with the likeliest cause."""
    start = f"the logits of {model.spec.name} are NaN or infinite"
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
            return NumericalError(f"{start}, because its weight {name} is: did training diverge, or a cast overflow?")
    if model.dtype == torch.float16:
        return NumericalError(f"{start}, probably because a value passed float16's limit of 65,504: try bfloat16")
    return NumericalError(
        f"{start}, though its weights are finite: its activations overflow, or a block divides by zero"
    )
