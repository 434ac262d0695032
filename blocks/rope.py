"""Rotary positions: the frequencies that a spec gives, and the rotation of queries and keys by them."""

import math

import torch
from torch import Tensor

from blockloom.specs.kinds import RopeSpec

from . import ops


def apply_rope(rope: RopeSpec, positions: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Rotate each tensor, [B, T, heads, d], by its tokens' `positions` [B, T]."""
    cos, sin = _rotation(rope, tensors[0].shape[-1], positions)
    return [ops.rotate(x, cos, sin, rope.interleaved) for x in tensors]


def rope_frequencies(rope: RopeSpec, head_size: int, device: torch.device | None = None) -> Tensor:
    """Radians per position for each rotated pair, in float32 as the published models were trained."""
    size = rope.rotated(head_size)
    pairs = torch.arange(size // 2, dtype=torch.float32, device=device)
    frequencies = 1 / rope.theta ** (2 * pairs / size)
    if (scaling := rope.scaling) is None:
        return frequencies
    if scaling.type == "linear":
        return frequencies / scaling.factor
    if scaling.type == "llama3":
        turns = frequencies * (scaling.original_length / math.tau)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    else:  # YaRN's ramp is linear in the pair's index, between those that turn `beta_fast` and `beta_slow` times
        fast, slow = (
            size / 2 * math.log(scaling.original_length / (math.tau * turns)) / math.log(rope.theta)
            for turns in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, size - 1)
        kept = 1 - (pairs - fast) / (slow - fast or 1e-3)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))


def _rotation(rope: RopeSpec, head_size: int, positions: Tensor) -> Tensor:
    """Cosines and sines, [2, B, T, 1, pairs]; stacked, so that a compiler computes them once for all heads."""
    angles = positions[:, :, None, None] * rope_frequencies(rope, head_size, positions.device)
    rotation = torch.stack([angles.cos(), angles.sin()])
    return rotation * rope.scaling.magnitude if rope.scaling and rope.scaling.type == "yarn" else rotation
