"""The torch ops that launch the GPU kernels. To a compiler each is opaque: it chooses its kernel when it runs.

The choice depends on shapes alone, and no value comes back to the host, so a CUDA graph can capture every op.
"""

import torch
from torch import Tensor

from .. import scan_ops
from . import runtime, tiles
from .runtime import op, strided
from .tiles import ceil_div

MAX_SIZE = 256  # the largest head or state size; the kernels keep a whole one in registers


@op(scan_ops.SCAN, lambda u, *_: u.new_empty(u.shape))
def scan(out: Tensor, *arguments: Tensor) -> None:
    """`selective_scan`."""
    state, counts = arguments[8:]
    tile = tiles.scan(*out.shape[:2], *state.shape[1:])
    _launch_scan("scan", tile, arguments, state, *state.stride(), counts.contiguous(), out, None)


def _scan_results(u: Tensor, *others: Tensor) -> list[Tensor]:
    state, chunks = others[7], (u.shape[1] + tiles.TRAINING_CHUNK - 1) // tiles.TRAINING_CHUNK
    return [u.new_empty(u.shape), state.new_empty(state.shape), state.new_empty(u.shape[0], chunks, *state.shape[1:])]


@op(scan_ops.TRAINING_SCAN, _scan_results)
def training_scan(out: list[Tensor], *arguments: Tensor) -> None:
    (y, last, starts), (state, counts) = out, arguments[8:]
    tile = tiles.training_scan(*state.shape[1:])
    _launch_scan("scan", tile, arguments, last.copy_(state), *last.stride(), counts.contiguous(), y, starts)


@op(scan_ops.BACKWARD, scan_ops.empty_gradients)
def scan_backward(out: list[Tensor], *arguments: Tensor) -> None:
    counts, starts, d_out = (tensor.contiguous() for tensor in arguments[8:])
    rows, _, states, channels = starts.shape
    tile = tiles.training_scan(states, channels)
    d_bc = starts.new_empty(rows, ceil_div(channels, tile["CHANNELS"]), d_out.shape[1], 2, states)
    sums = starts.new_empty(rows, states + 2, channels)
    _launch_scan("backward", tile, arguments, counts, starts, d_out, out[0], out[1], out[4], d_bc, sums)
    scan_ops.add_shares(out, d_bc.sum(1), sums.sum(0))


def _launch_scan(kernel: str, tile: tiles.Tile, arguments: tuple[Tensor, ...], *rest: Tensor | int | None) -> None:
    inputs = [item for tensor in arguments[:5] for item in strided(tensor)]
    weights, (rows, tokens, channels) = [weight.contiguous() for weight in arguments[5:8]], arguments[0].shape
    grid = (rows * ceil_div(channels, tile["CHANNELS"]),)
    runtime.launch(f"scan:{kernel}", grid, *inputs, *weights, *rest, tokens, N=len(weights[0]), D=channels, **tile)


def sample(logits: Tensor, settings: Tensor, out: Tensor) -> None:
    """The engine's `sample`, into a contiguous `out`. No compiler traces it, so it need not be an op."""
    rows, size = logits.shape
    with torch.cuda.device_of(logits):
        operands = *strided(logits), settings.contiguous(), out
        runtime.launch("sampling:sample", (rows,), *operands, V=size, **tiles.sampling(size))
