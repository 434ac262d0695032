"""Watching the memory that the process uses."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator

import psutil
import torch


@contextlib.contextmanager
def memory_watch(device: torch.device) -> Iterator[list[int]]:
    """Yields the bytes in use at the start and, once it ends, at the peak: on GPUs, all that the process uses."""
    cards = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    process, done = psutil.Process(), threading.Event()

    def used() -> int:
        return sum(map(torch.cuda.max_memory_allocated, cards)) if cards else int(process.memory_info().rss)

    def watch() -> None:
        while not cards and not done.wait(0.005):  # a GPU's allocator keeps its own peak
            memory[1] = max(memory[1], used())

    _release_freed_memory()
    for card in cards:
        torch.cuda.init()  # until then, the allocator knows no card by its number
        torch.cuda.reset_peak_memory_stats(card)
    memory, thread = [used()] * 2, threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield memory
    finally:
        done.set()
        thread.join()
        memory[1] = max(memory[1], used())


def memory_in_use(device: torch.device) -> int:
    with memory_watch(device) as memory:
        return memory[0]


def _release_freed_memory() -> None:
    """glibc keeps freed memory resident. Later work would reuse it, and seem to need none."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
