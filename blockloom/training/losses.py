"""The trainer's usual loss, and the pieces that other losses share with it."""

from collections.abc import Callable

import torch
from torch import Tensor

from blockloom.blocks.ops import cross_entropy
from blockloom.graphs.losses import ChunkLoss, sum_in_chunks
from blockloom.graphs.model import Model
from blockloom.specs import ModelSpec
from blockloom.specs.kinds import RoutedSpec

from .batch import Batch

Loss = Callable[[Model, Batch], Tensor]
"""A mean over the batch's scored tokens. The trainer weights each micro-batch by its number of those."""

_CPU_LOGITS = 2**24  # in one chunk: 64 MiB in float32
_GPU_LOGITS = 2**27  # a GPU needs larger products to be busy


def next_token_loss(model: Model, batch: Batch) -> Tensor:
    """The cross-entropy of the labels."""
    targets = batch.targets

    def chunk_loss(hidden: Tensor, chunk: slice) -> Tensor:
        return cross_entropy(logits(model, hidden), targets[chunk])

    return sum_over_tokens(chunk_loss, model, hidden_states(model, batch)) / max(1, len(targets))


def hidden_states(model: Model, batch: Batch) -> Tensor:
    """The last hidden state at each scored position, [tokens, width]."""
    needs_routings = model.training and any(b.balance_loss_weight or b.z_loss_weight for b in routers(model.spec))
    output = model(batch.ids, batch.mask, logits_to_keep=1, output_router_logits=needs_routings)
    return output.last_hidden_state[batch.scored]


def logits(model: Model, hidden: Tensor) -> Tensor:
    return model.head.logits(hidden, model.embedding)


def sum_over_tokens(chunk_loss: ChunkLoss, model: Model, hidden: Tensor) -> Tensor:
    """Sum a loss of the model's `logits` in chunks, whose memory is the same for any vocabulary."""
    output_layer = model.embedding if model.head.out is None else model.head.out
    weights = [parameter for parameter in output_layer.parameters() if parameter.requires_grad]
    return sum_in_chunks(chunk_loss, hidden, weights, chunk_size(model.spec, hidden.device))


def chunk_size(spec: ModelSpec, device: torch.device) -> int:
    """The tokens whose logits exist at one time."""
    return max(1, (_CPU_LOGITS if device.type == "cpu" else _GPU_LOGITS) // spec.vocab_size)


def routers(spec: ModelSpec) -> list[RoutedSpec]:
    return [branch.block for branch in spec.branches if isinstance(branch.block, RoutedSpec)]
