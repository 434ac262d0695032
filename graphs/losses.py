"""The training losses. Pads take no part in any of them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from blockloom.blocks import Routing
from blockloom.blocks.ops import IGNORED as IGNORED
from blockloom.blocks.ops import cross_entropy, widen
from blockloom.specs.options import HeadSpec


class _Pool(threading.local):
    def __init__(self) -> None:
        self.average: Callable[[Tensor], Tensor] | None = None


_pool = _Pool()


@contextmanager
def pooled_routes(average: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """In this thread, `average` each expert's share of the tokens with those of the rest of a split batch."""
    previous, _pool.average = _pool.average, average
    try:
        yield
    finally:
        _pool.average = previous


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over the targets that count; zero, not NaN, if none does."""
    total = cross_entropy(logits.flatten(0, -2), targets.flatten())
    return total / (targets != IGNORED).sum().clamp(min=1)


def language_model_loss(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Each packed token's logits against the next token's label."""
    targets = F.pad(labels.long().masked_fill(~mask, IGNORED)[:, 1:], (0, 1), value=IGNORED)
    return _cross_entropy(logits, targets)


def problem_type(head: HeadSpec, labels: Tensor) -> str:
    """The classifier's loss: the spec's, or else the one that the labels suggest."""
    suggested = "multi_label_classification" if labels.is_floating_point() else "single_label_classification"
    return head.problem_type or ("regression" if head.num_labels == 1 else suggested)


def classifier_loss(logits: Tensor, labels: Tensor, head: HeadSpec) -> Tensor:
    """Logits [B, labels] against a class for each row, or against a number for each label."""
    problem, logits = problem_type(head, labels), widen(logits)
    if problem == "single_label_classification":
        return _cross_entropy(logits, labels.long())
    loss = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
    return loss(logits, labels.to(logits.dtype))


def router_losses(routings: Sequence[Routing], mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The load-balancing loss, the z-loss, and their sum under the specs' weights.

    As in Jamba, layers with the same block pool their tokens. Different blocks count by their number of layers.
    """
    pools: dict[tuple[object, ...], list[Routing]] = defaultdict(list)
    for routing in routings:
        pools[tuple(routing.spec.__dict__.values())].append(routing)  # Dynamo cannot trace pydantic's hash
    terms = []
    for pool in pools.values():
        spec = pool[0].spec
        logits = torch.stack([routing.logits for routing in pool])  # [layers, B, T, E]
        choices = torch.stack([routing.choices for routing in pool])
        probabilities = torch.stack([routing.probabilities for routing in pool])
        weight = mask.unsqueeze(-1).to(logits.dtype) / (len(pool) * mask.sum().clamp(min=1))  # averages real tokens
        asked = (torch.zeros_like(logits).scatter(-1, choices, 1.0) * weight).sum((0, 1, 2))
        if _pool.average is not None:
            asked = _pool.average(asked)
        balance = spec.num_experts * (asked * (probabilities * weight).sum((0, 1, 2))).sum()
        z = (logits.logsumexp(-1, keepdim=True).square() * weight).sum()
        weighted = spec.balance_loss_weight * balance + spec.z_loss_weight * z
        terms.append(torch.stack([balance, z, weighted]) * (len(pool) / len(routings)))
    balance, z, weighted = torch.stack(terms).sum(0)
    return balance, z, weighted
