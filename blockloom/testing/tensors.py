"""Making tensors that show faults, and comparing them."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from blockloom.blocks import Embedding, Linear

_M = TypeVar("_M", bound=nn.Module)


@torch.no_grad()
def randomize(model: _M, seed: int = 0) -> _M:
    """Give every tensor random values, at a scale that keeps activations near 1. Initial values would hide faults."""
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if isinstance(module, Linear) and name == "weight":
                noise = torch.randn(module.shape, generator=generator)
                module.assign(noise * (0.5 if isinstance(module, Embedding) else module.shape[-1] ** -0.5))
                continue
            noise = torch.randn(tensor.shape, generator=generator)
            if name == "weight":  # of a norm
                tensor.copy_(noise * 0.3 + 1)
            elif name != "scale":
                tensor.copy_(noise * 0.3)
    return model


def assert_close(actual: Tensor, expected: Tensor, tolerance: float = 1e-4) -> None:
    """The largest error is within `tolerance` of the largest expected magnitude."""
    assert actual.shape == expected.shape
    if expected.numel():
        actual, expected = actual.detach().double(), expected.detach().double()
        error, scale = (actual - expected).abs().max(), expected.abs().max()
        assert error <= tolerance * scale, f"error {error:.3g} at scale {scale:.3g}"
