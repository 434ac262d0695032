"""What the kernels share."""

import triton
import triton.language as tl


@triton.jit
def read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Values in float32, with zeros outside the mask."""
    return tl.load(pointer, mask, 0).to(tl.float32)
