"""Choosing the settings of a peer that are worth timing, and checking that they run the same model as we do."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from blockloom.common.errors import BackendError
from blockloom.common.progress import Progress

from .systems import CheckedSystem, Ours, Peer, System

_TOLERANCE = {4: 0.5, 8: 0.2, 16: 0.08}  # by the narrower system's bits; unrelated logits differ by about 1.4
_UNRELATED = 0.5  # no setting of the same model is this far off
_PROBES = 5  # the least number of prompts whose logits are compared, in each case
_CONTENDER = 0.75  # a peer's setting is kept if it reaches this share of the best one's speed in any case or phase


def contenders(
    peers: Iterator[Peer],
    ours: Ours,
    cases: list[Tensor],
    new_tokens: int,
    skip: Progress,
    progress: Progress,
) -> dict[System, float]:
    """The settings of one peer that are worth timing, warmed up, each with its logits' distance from ours."""

    def probe(system: CheckedSystem) -> list[Tensor]:
        """Logits for several prompts of each case, since rounding can send any one token to another expert."""
        logits = []
        for ids in cases:
            shifts = range(math.ceil(_PROBES / len(ids)))
            logits.append(torch.cat([system.logits(ids.roll(shift, 1)[:, :128]) for shift in shifts]))
        return logits

    expected = probe(ours)
    errors: dict[Peer, float] = {}
    trials: dict[Peer, Tensor] = {}
    for peer in peers:
        progress(f"Trying {peer.name} ({peer.setting})")
        try:
            actual = probe(peer)
            for ids in cases:
                peer.times(ids, new_tokens)
            runs = [peer.times(ids, new_tokens) for ids in cases]
        except BackendError as error:
            skip(failure := str(error))
            continue
        distances = [(a - b).norm(dim=-1) / b.norm(dim=-1) for a, b in zip(actual, expected, strict=True)]
        errors[peer] = float(torch.stack([rows.median() for rows in distances]).max())
        if not errors[peer] <= _UNRELATED:
            raise _disagreement(peer, errors[peer])
        trials[peer] = torch.tensor([[run[0], run[-1] - run[0]] for run in runs])
        best = torch.stack(list(trials.values())).amin(0)
        for loser in [other for other, trial in trials.items() if (best < _CONTENDER * trial).all()]:
            loser.close()  # frees its copy of the weights
            del trials[loser]
    if not trials:
        raise BackendError(failure)
    # Low precision alone can move a setting's logits, so only the closest one must show that the model is the same.
    closest = min(errors, key=errors.__getitem__)
    if errors[closest] > _TOLERANCE.get(min(closest.bits, ours.bits), 1e-3):
        raise _disagreement(closest, errors[closest])
    return {peer: errors[peer] for peer in trials}


def _disagreement(peer: Peer, error: float) -> BackendError:
    return BackendError(f"the logits of {peer.name} ({peer.setting}) differ from ours by {error:.1%}")
