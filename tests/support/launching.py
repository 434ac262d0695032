"""Running the CPU kernels on awkward inputs."""

from contextlib import contextmanager

import torch
from hypothesis import strategies as st

from blockloom.blocks.cpu import runtime

threads = st.sampled_from([1, 2, 3])
layouts = st.sampled_from(["dense", "sliced", "strided"])


@contextmanager
def launching(count):
    """Run on `count` threads, and insist that a kernel ran."""
    before, launches = torch.get_num_threads(), []
    torch.set_num_threads(count)
    try:
        with runtime.observe(lambda address, parts, arguments: launches.append(parts)):
            yield
    finally:
        torch.set_num_threads(before)
    assert 1 <= max(launches) <= count


def noise(*shape, layout="dense"):
    """Random values; whatever lies between them in memory is NaN."""
    values = torch.randn(shape)
    if layout == "dense":
        return values
    room = torch.full((*shape[:-1], 2 * shape[-1] + 3), torch.nan)
    return (room[..., 3 : 3 + shape[-1]] if layout == "sliced" else room[..., 3::2]).copy_(values)
