"""Rounding a matrix to int4 so that its outputs, and not its weights, stay close: GPTQ (Frantar et al., 2022).

Columns are rounded one at a time, those with the largest inputs first. The columns still to come take up each error.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .weight_formats import INT4

_PEAKS = (-8.0, -7.5, -8.5, -7.0, -9.0, -6.5, -9.5, 7.0, 7.5, 8.0)  # for `search_scales`; it has time for more here
_DAMPING = 0.01  # of the mean squared input, added to each
_BLOCK = 128  # columns whose errors reach the later ones in one product


class Moments(NamedTuple):
    """All that fitting needs of a matrix's inputs x [tokens, K], and of those that it had in the original model."""

    hessian: Tensor  # x.T @ x
    drift: Tensor  # (original_x - x).T @ x
    tokens: int

    @staticmethod
    def of(x: Tensor, original_x: Tensor) -> "Moments":
        x = x.float()
        return Moments(x.T @ x, (original_x.float() - x).T @ x, len(x))

    def weighted(self, weight: Tensor) -> "Moments":
        return Moments(self.hessian * weight, self.drift * weight, self.tokens)

    def joined(self, other: "Moments") -> "Moments":
        return Moments(self.hessian + other.hessian, self.drift + other.drift, self.tokens + other.tokens)


def fit_int4(values: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
    """The int4 weight and scale whose product with x is near that of `values` [N, K] with the original x."""
    values, hessian, inputs = values.float(), moments.hessian.clone(), values.shape[1]
    # With few tokens for each input, their correlations are mostly chance, so they count for less.
    damping = hessian.diagonal().mean() * (_DAMPING + inputs / (4 * max(1, moments.tokens)))
    hessian.diagonal().add_(damping.clamp(min=1e-12))
    order = hessian.diagonal().argsort(descending=True, stable=True)
    importance = hessian.diagonal() / hessian.diagonal().mean()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian[order][:, order].double()))

    # The least-squares weights for x, before any rounding.
    values = values + values @ moments.drift[:, order] @ inverse[:, order.argsort()].float()

    scale = INT4.search_scales(values, _PEAKS, importance)
    steps = scale.float().repeat_interleave(INT4.GROUP, dim=-1)
    spread = torch.linalg.cholesky(inverse, upper=True).float()
    rounded = _round_columns(values.T[order], steps.T[order], spread)
    return INT4.quantize(rounded[order.argsort()].T, scale), scale


def _round_columns(columns: Tensor, steps: Tensor, spread: Tensor) -> Tensor:
    """Round `columns` [K, N] to multiples of `steps`, in place. `spread` passes each error to later columns."""
    spread = spread / spread.diagonal().unsqueeze(-1)
    for start in range(0, len(columns), _BLOCK):
        end = min(start + _BLOCK, len(columns))
        errors = torch.empty_like(columns[start:end])
        for i in range(start, end):
            wanted = torch.addmv(columns[i], errors[: i - start].T, spread[start:i, i], alpha=-1)
            columns[i] = INT4.round(wanted, steps[i]) * steps[i]
            errors[i - start] = wanted - columns[i]
        columns[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    return columns
