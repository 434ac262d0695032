"""What the selective scan's ops have in common on every kind of device."""

from torch import Tensor

_INPUTS = "Tensor u, Tensor dt, Tensor b, Tensor c, Tensor gate, Tensor a_log, Tensor skip, Tensor dt_bias"

SCAN = f"({_INPUTS}, Tensor(a!) state, Tensor counts) -> Tensor"
# It leaves `state` alone, and gives y, the last state, and the states from which the backward pass starts its chunks.
TRAINING_SCAN = f"({_INPUTS}, Tensor state, Tensor counts) -> Tensor[]"
BACKWARD = f"({_INPUTS}, Tensor counts, Tensor starts, Tensor d_out) -> Tensor[]"


def empty_gradients(*arguments: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:8]]


def add_shares(out: list[Tensor], d_bc: Tensor, sums: Tensor) -> None:
    """Finish the gradients that are sums: of b and c, from `d_bc` [..., 2, N], and of the weights, from [N + 2, D]."""
    shares = d_bc[..., 0, :], d_bc[..., 1, :], sums[:-2], sums[-2], sums[-1]
    for gradient, share in zip((*out[2:4], *out[5:]), shares, strict=True):
        gradient.copy_(share)
