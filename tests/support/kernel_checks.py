"""What the tests of the Triton kernels share."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
from hypothesis import strategies as st

from blockloom.blocks import ops
from blockloom.blocks.gpu import runtime

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Two roundings to the dtype, at most; in float32, a sum's own. TF32 would be off by 3e-4.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
some = st.sampled_from


@contextmanager
def launches():
    """Yields the names of the kernels launched. Their outputs start as NaN, so that a gap shows."""
    names, launch, new_empty = [], runtime.launch, torch.Tensor.new_empty

    def note(name, *arguments, **constants):
        names.append(name.partition(":")[2])
        launch(name, *arguments, **constants)

    def poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else -99)

    with mock.patch.object(runtime, "launch", note), mock.patch.object(torch.Tensor, "new_empty", poisoned):
        yield names


def values(device, dtype, *shape, layout="dense"):
    if dtype == torch.int8:
        return torch.randint(-127, 128, shape, dtype=dtype).to(device)
    dense = torch.randn(shape).to(device, dtype)
    if layout == "sliced":
        return torch.nn.functional.pad(dense, (1, 2), value=torch.nan)[..., 1:-2]
    return dense.mT.contiguous().mT if layout == "transposed" else dense


layouts = some(["dense", "sliced", "transposed"])


def reference(op, *arguments):
    """The op's result, and its arguments afterwards."""
    wide = [
        a.to("cpu", torch.float64 if a.is_floating_point() else None) if torch.is_tensor(a) else a for a in arguments
    ]
    with ops.reference_ops():
        return op(*wide), wide
