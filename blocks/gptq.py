"""Rounding a matrix to int4 so that its outputs, and not its weights, stay close: GPTQ (Frantar et al., 2022).

Columns are rounded one at a time, those with the largest inputs first. The columns still to come take up each error.
"""

import torch
from torch import Tensor

from .weight_formats import INT4

_PEAKS = (-8.0, -7.5, -8.5, -7.0, -9.0, -6.5, -9.5, 7.0, 7.5, 8.0)  # for `search_scales`; it has time for more here
_DAMPING = 0.01  # of the mean squared input, added to each
_BLOCK = 128  # columns whose errors reach the later ones in one product


def fit_int4(values: Tensor, x: Tensor, original_x: Tensor) -> tuple[Tensor, Tensor]:
    """The int4 weight and scale whose product with x [tokens, K] is near that of `values` [N, K] with `original_x`."""
    values, x, (tokens, inputs) = values.float(), x.float(), x.shape
    hessian = x.T @ x
    # With few tokens for each input, their correlations are mostly chance, so they count for less.
    damping = hessian.diagonal().mean() * (_DAMPING + inputs / (4 * max(1, tokens)))
    hessian.diagonal().add_(damping.clamp(min=1e-12))
    order = hessian.diagonal().argsort(descending=True, stable=True)
    importance = hessian.diagonal() / hessian.diagonal().mean()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian[order][:, order].double()))

    # The least-squares weights for x, before any rounding.
    drift = (original_x.float() - x).T @ x
    values = values + values @ drift[:, order] @ inverse[:, order.argsort()].float()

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
