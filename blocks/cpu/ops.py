"""The torch ops that launch the CPU kernels. To a compiler each is opaque: it chooses its kernel when it runs.

They do all of their work in kernel launches, so replaying the recorded launches repeats the op.
"""

from torch import Tensor

from .. import scan_ops
from ..opaque import OpFamily
from ..opaque import as_rows as as_rows
from .runtime import CLAIMS, launch, parts_for

NAMESPACE = "blockloom_cpu"
MAX_SCRATCH_SIZE = 512  # the largest head or state size; the kernels keep working copies on the stack

kernel_op = OpFamily(NAMESPACE, "CPU")

GRAIN = 2**14  # multiplications; less than this is not worth a second thread


@kernel_op(scan_ops.SCAN, lambda u, *_: u.new_empty(u.shape))
def scan(out: Tensor, *arguments: Tensor) -> None:
    """`selective_scan`, with the tokens of all rows along the first axis."""
    launch_scan(out, out, 0, *arguments)


def launch_scan(out: Tensor, starts: Tensor, chunks: int, *arguments: Tensor) -> None:
    rows, states, channels = arguments[8].shape
    parts, sizes = parts_for(8 * out.numel() * states, GRAIN), (chunks, rows, len(out) // rows, states, channels)
    launch(".scan:scan", parts, CLAIMS, *with_strides(*arguments[:5]), *arguments[5:], out, starts, *sizes)


def with_strides(*matrices: Tensor) -> list[Tensor | int]:
    return [item for matrix in matrices for item in (matrix, matrix.stride(0))]
