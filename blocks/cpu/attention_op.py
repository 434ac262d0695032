"""The torch op that launches the attention kernels, and the arguments that training's kernels share with them."""

import math
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ops import kernel_op
from .runtime import Argument, launch

INPUTS = (
    "Tensor q, Tensor keys, Tensor values, Tensor? sink_logits, Tensor kv_end, Tensor counts, Tensor? kv_start, "
    "int sinks, float score_cap"
)

_LARGEST_CAP = 1e30  # a larger one changes no score, and might not fit float32


class Arguments(NamedTuple):
    """The first and the last arguments of the attention kernels."""

    inputs: tuple[Argument, ...]
    sizes: tuple[int, ...]


def kernel_arguments(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    sink_logits: Tensor | None,
    kv_end: Tensor,
    counts: Tensor,
    kv_start: Tensor | None,
    sinks: int,
    score_cap: float,
) -> Arguments:
    (rows, groups, entries, size), (tokens, heads, _) = keys.shape, q.shape
    start = (kv_end, False) if kv_start is None else (kv_start, True)  # an unused pointer still needs its type
    sink = (q, False) if sink_logits is None else (sink_logits, True)
    cap = float_bits(min(score_cap, _LARGEST_CAP) / math.log(2))
    inputs = q, q.stride(0), keys, values, kv_end, counts, *start, sinks, *sink, cap
    return Arguments(inputs, (rows, tokens // rows, groups, heads // groups, entries, size))


def float_bits(value: float) -> int:
    """Kernels take only integers and pointers, so a float32 travels as its bits."""
    return int.from_bytes(struct.pack("<f", value), "little")


@kernel_op(f"({INPUTS}) -> Tensor", lambda q, *_: q.new_empty(q.shape))
def attention(out: Tensor, *arguments: Any) -> None:
    """`attention`, with the tokens of all rows along the first axis. A `score_cap` of zero is none."""
    (inputs, sizes), (_, keys, *_, sinks, _) = kernel_arguments(*arguments), arguments
    (tokens, heads, size), parts = out.shape, torch.get_num_threads()
    if tokens > 2 * len(keys) or sinks:
        launch(".attention:many_queries", parts, *inputs, out, out, False, *sizes)
        return
    partial = out.new_empty(parts, tokens * heads, size + 2)
    launch(".attention:few_queries", parts, *inputs, partial, *sizes)
    launch(".attention:merge", 1, partial, parts, tokens * heads, size, out)
