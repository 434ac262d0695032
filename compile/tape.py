"""Native calls, laid out for `tape_kernel` to play, and the memory that they pass between them."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from blockloom.blocks.cpu import runtime
from blockloom.blocks.cpu.target import WORDS


@dataclass
class Buffer:
    """A storage, and the first and last call that use it."""

    storage: "weakref.ref[torch.UntypedStorage]"
    address: int
    size: int
    first: int
    last: int


@dataclass
class Call:
    """A kernel of ours, in `parts`; or, if that is None, a C function. A pointer is a buffer and an offset."""

    address: int
    parts: int | None
    arguments: list[int | tuple[Buffer, int]]


class Memory:
    """Tracks the storages of recorded calls without keeping them alive, to learn which are temporary."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.by_id: dict[int, Buffer] = {}
        self.clock = 0

    def describe(self, arguments: Sequence[runtime.Argument]) -> list[int | tuple[Buffer, int]]:
        self.clock += 1
        return [self._pointer(item) if isinstance(item, Tensor) else item for item in arguments]

    def _pointer(self, tensor: Tensor) -> tuple[Buffer, int]:
        storage = tensor.untyped_storage()
        buffer = self.by_id.get(id(storage))
        if buffer is None or buffer.storage() is not storage:
            buffer = self.by_id[id(storage)] = Buffer(
                weakref.ref(storage), storage.data_ptr(), storage.nbytes(), self.clock, 0
            )
            self.buffers.append(buffer)
        buffer.last = self.clock
        return buffer, tensor.data_ptr() - buffer.address

    def settle(self) -> list[torch.UntypedStorage]:
        """Give the storages that have died new memory, shared by those that never overlap. Returns all to keep."""
        kept = []
        spare: dict[int, list[Buffer]] = defaultdict(list)  # by size, the latest tenant of each piece of memory
        for buffer in self.buffers:
            if (storage := buffer.storage()) is not None:
                kept.append(storage)
                continue
            tenants = spare[buffer.size]
            gone = next((index for index, tenant in enumerate(tenants) if tenant.last < buffer.first), None)
            if gone is None:
                kept.append(torch.zeros(buffer.size, dtype=torch.uint8, device="cpu").untyped_storage())
            buffer.address = kept[-1].data_ptr() if gone is None else tenants.pop(gone).address
            tenants.append(buffer)
        return kept


class Tape:
    """Calls as tickets. Threads draw tickets in order, and each waits until those of earlier calls are done."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._blocks = []
        rows: list[list[int]] = []
        tickets: list[list[int]] = []  # its first row, its end row, and how many tickets must be done first
        threads, after_serial = 1, False
        for call in calls:
            words = [item if isinstance(item, int) else item[0].address + item[1] for item in call.arguments]
            shares = [words]
            if call.parts is not None:
                self._blocks.append(block := runtime.pack(call.parts, words))
                shares = [[part, part + 1, ctypes.addressof(block)] for part in range(call.parts)]
            if len(shares) == 1 and after_serial:
                tickets[-1][1] += 1  # no other thread need know when one serial call follows another
            else:
                tickets += [[len(rows) + part, len(rows) + part + 1, len(tickets)] for part in range(len(shares))]
            rows += [[call.address, *share, *[0] * (WORDS - 1 - len(share))] for share in shares]
            threads, after_serial = max(threads, len(shares)), len(shares) == 1
        tables = (torch.tensor(table, dtype=torch.int64, device="cpu") for table in (rows, tickets, [0] * 32))
        self._play: Callable[[], None] = runtime.bind(f"{__package__}.tape_kernel:play", threads, *tables, len(tickets))

    def __call__(self) -> None:
        self._play()
