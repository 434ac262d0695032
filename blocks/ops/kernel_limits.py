"""Which attention has a kernel for inference. In a compiled graph, only a kernel can stop at the filled entries."""

import torch

from ..cpu.latent_attention_op import MAX_ENTRY_SIZE
from ..cpu.ops import MAX_SCRATCH_SIZE
from ..cpu.target import SUPPORTED
from ..gpu.attention_ops import MAX_EXTRA_SIZE, MAX_LATENT_SIZE
from ..gpu.ops import MAX_SIZE
from ..gpu.runtime import supports


def has_attention_kernel(head_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    return _has_kernels(dtype, device) and head_size <= (MAX_SCRATCH_SIZE if device.type == "cpu" else MAX_SIZE)


def has_latent_kernel(rank: int, shared: int, head_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """A cache entry has `rank + shared` channels. `head_size` is the larger of a head's key and its value."""
    if not _has_kernels(dtype, device):
        return False
    if device.type == "cpu":
        return max(rank + shared, head_size) <= MAX_ENTRY_SIZE
    return rank <= MAX_LATENT_SIZE and shared <= MAX_EXTRA_SIZE


def _has_kernels(dtype: torch.dtype, device: torch.device) -> bool:
    on_device = SUPPORTED if device.type == "cpu" else device.type == "cuda" and supports(device)
    return on_device and dtype != torch.float64
