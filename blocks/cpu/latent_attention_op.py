"""The torch op that launches the kernels of latent attention. `ops/latent_attention.py` has its equations."""

import torch
from torch import Tensor

from .attention_op import STEP, kernel_arguments, launch_few_queries
from .ops import GRAIN, kernel_op
from .runtime import launch, parts_for
from .target import LANES, ROWS

MAX_ENTRY_SIZE = 1024  # the largest cache entry, key or value; the kernels keep working copies on the stack


def expanding_pays(queries: int, up: Tensor) -> bool:
    """Whether expanding a cached token takes fewer multiplications than it saves this many queries of each head."""
    _, size, rank = up.shape
    return queries * (2 * rank - size) > size * rank


def _result(q: Tensor, latents: Tensor, up: Tensor, *_: Tensor) -> Tensor:
    own = q.shape[2] - (latents.shape[3] - up.shape[2])
    return q.new_empty(*q.shape[:2], up.shape[1] - own)


@kernel_op("(Tensor q, Tensor latents, Tensor up, Tensor kv_end, Tensor counts) -> Tensor", _result)
def latent_attention(out: Tensor, q: Tensor, latents: Tensor, up: Tensor, kv_end: Tensor, counts: Tensor) -> None:
    """`latent_attention`, with the tokens of all rows along the first axis. It reads only the filled entries."""
    (tokens, heads, width), (rows, _, entries, entry_size), rank = out.shape, latents.shape, up.shape[2]
    length, own, threads = tokens // rows, up.shape[1] - width, torch.get_num_threads()
    if expanding_pays(length, up) or rank < STEP:
        stride = -(-(width + q.shape[2]) // LANES) * LANES
        expanded = q.new_empty(threads, entries + ROWS, stride)  # its unused entries are never touched
        sizes: tuple[int, ...] = rows, length, heads, entries, rank, own, entry_size - rank, width
        launch(
            ".latent_attention:expanded", threads, q, q.stride(0), latents, up, kv_end, counts, expanded, out, *sizes
        )
        return

    parts, sizes = parts_for(tokens * up.numel() // 2, GRAIN), (tokens, heads, rank, own, entry_size - rank, width)
    absorbed = q.new_empty(tokens, heads, entry_size)
    launch(".latent_attention:absorb", parts, q, q.stride(0), up, absorbed, *sizes)
    attended = q.new_empty(tokens, heads, rank)  # an entry is the key, and its start is the value
    launch_few_queries(
        kernel_arguments(absorbed, latents, latents, None, kv_end, counts, None, 0, 0.0), q.shape[2], attended
    )
    launch(".latent_attention:project_values", parts, attended, up, out, *sizes)
