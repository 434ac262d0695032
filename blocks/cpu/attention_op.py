"""The torch op that launches the attention kernels, and the arguments that training's kernels share with them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ops import GRAIN, kernel_op
from .runtime import CLAIMS, Argument, float_bits, launch, parts_for
from .target import LANES, PANEL

INPUTS = (
    "Tensor q, Tensor keys, Tensor values, Tensor? sink_logits, Tensor kv_end, Tensor counts, Tensor? kv_start, "
    "int sinks, float score_cap"
)

STEP = 2 * LANES  # the channels that the decoding kernel reads at a time, and so the fewest that it takes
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


@kernel_op(f"({INPUTS}) -> Tensor", lambda q, *_: q.new_empty(q.shape))
def attention(out: Tensor, *arguments: Any) -> None:
    """`attention`, with the tokens of all rows along the first axis. A `score_cap` of zero is none."""
    kernel, (*_, sinks, _) = kernel_arguments(*arguments), arguments
    rows, length, groups, repeat, _, size = kernel.sizes
    threads, panels = torch.get_num_threads(), -(-length * repeat // PANEL)
    # The kernel for many queries is the faster once they fill its panels, but it cannot split a panel among threads.
    if (panels <= 2 or rows * groups * panels < 4 * threads) and size >= STEP and not sinks:
        launch_few_queries(kernel, size, out)
    else:
        launch(".attention:many_queries", threads, CLAIMS, *kernel.inputs, out, out, False, *kernel.sizes)


def launch_few_queries(kernel: Arguments, key_size: int, out: Tensor) -> None:
    """Scores are divided by the root of `key_size`. A value is as much of an entry as `out` [B * T, H, width] takes."""
    (_, length, groups, repeat, entries, _), width = kernel.sizes, out.shape[2]
    parts, scale = parts_for(out.numel() * entries, GRAIN), float_bits(key_size**-0.5 / math.log(2))
    partial, shared = out.new_empty(2 * parts, PANEL, width + 2), out.new_empty(2 * parts, dtype=torch.int64)
    launch(".attention_decode:few_queries", parts, *kernel.inputs, scale, out, partial, shared, *kernel.sizes, width)
    if parts > 1:
        mergers = parts_for(2 * parts * min(PANEL, length * repeat) * width, GRAIN)
        launch(".attention_decode:merge", mergers, partial, shared, 2 * parts, out, length, groups, repeat, width)
