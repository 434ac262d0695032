"""Choosing the largest few of many scores, as a router does."""

import torch
from torch import Tensor

from ..cpu import top_k_op as cpu
from ..cpu.deferral import deferrable
from ..cpu.ops import as_rows
from .dispatch import fits_cpu_kernels

_FEW = 2  # a compiler fuses up to this many rounds of argmax; each further one would add a pass over the scores


@deferrable()
def top_k(scores: Tensor, k: int) -> Tensor:
    """The indices of the k largest scores along the last axis, largest first, and the lowest first among equals.

    At least k scores must be above minus infinity. Unlike torch's `topk`, it leaves no ATen call in a compiled graph.
    """
    if _FEW < k <= scores.shape[-1] and fits_cpu_kernels(scores):
        return cpu.top_k(as_rows(scores), k).view(*scores.shape[:-1], k)
    index = torch.arange(scores.shape[-1], device=scores.device)
    found = [scores.argmax(-1, keepdim=True)]
    while len(found) < k:
        scores = scores.masked_fill(index == found[-1], -torch.inf)
        found.append(scores.argmax(-1, keepdim=True))
    return torch.cat(found, dim=-1)
