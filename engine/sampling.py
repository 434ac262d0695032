"""Choosing the next tokens. Each row's settings and randomness are in a tensor, so changing them compiles nothing."""

import torch
from torch import Tensor

from blockloom.blocks.cpu.deferral import deferrable
from blockloom.blocks.cpu.runtime import launch, parts_for
from blockloom.blocks.cpu.target import LANES
from blockloom.blocks.gpu import ops as gpu
from blockloom.blocks.ops.dispatch import fits_cpu_kernels, fits_gpu_kernels, upcast

SamplingRow = tuple[float, float, float, float, float]
"""Temperature, top-k, top-p and min-p, which are applied in that order, and noise that is uniform in [0, 1)."""

GREEDY: SamplingRow = (0.0, 0.0, 1.0, 0.0, 0.0)


@deferrable()
def sample(logits: Tensor, settings: Tensor, out: Tensor, greedy: bool = False) -> None:
    """Write a token for each row of logits [B, V] to `out` [B], by that row of `settings` [B, 5].

    Tokens that tie are kept or dropped together. The noise picks from the kept tokens' cumulative probabilities, in
    order of id. A row that holds NaN or +inf, or nothing but -inf, gets -1. `greedy` promises that every temperature is
    zero, which spares the reference its sort. The kernels never sort.
    """
    if fits_cpu_kernels(logits, settings):
        rows, size = logits.shape
        parts, padded = min(rows, parts_for(rows * size, 2**14)), -(-size // LANES) * LANES
        work = logits.new_empty(parts, 2, padded), logits.new_empty(parts, padded, dtype=torch.int32), padded
        launch(f"{__package__}.sampling_kernel:sample", parts, logits.contiguous(), rows, size, settings, *work, out)
        return
    if fits_gpu_kernels(logits, settings):
        gpu.sample(logits, settings, out)
        return
    logits = upcast(logits)
    best = logits.amax(-1, keepdim=True)
    chosen = logits.argmax(-1)
    if not greedy:
        chosen = torch.where(settings[:, 0] > 0, _draw(logits - best, settings), chosen)
    out.copy_(torch.where(best.squeeze(1).isfinite(), chosen, -1))


def _draw(logits: Tensor, settings: Tensor) -> Tensor:
    """From logits whose largest is zero. Cut-offs are found on the logits, since a high temperature rounds weights."""
    temperature, top_k, top_p, min_p, noise = settings.unsqueeze(2).unbind(1)
    temperature = temperature.clamp(min=1e-30)
    ranked = logits.sort(descending=True).values
    rank = torch.arange(ranked.shape[-1], device=ranked.device)
    lowest = ranked.masked_fill((rank >= top_k) & (top_k > 0), torch.inf).amin(-1, keepdim=True)
    mass = ((ranked / temperature).exp() * (ranked >= lowest)).cumsum(-1)
    last = ((mass < top_p * mass[:, -1:]) | (top_p >= 1)).sum(-1, keepdim=True).clamp(max=len(rank) - 1)
    lowest = lowest.maximum(ranked.gather(-1, last))
    weights = (logits / temperature).exp()
    cumulative = (weights * ((logits >= lowest) & (weights >= min_p))).cumsum(-1)
    return (cumulative > noise * cumulative[:, -1:]).byte().argmax(-1)
