"""Checks of a call's arguments. They all run before any state changes.

Checks of values are skipped while a caller traces the model, since a graph cannot branch on them.
"""

import numpy as np
import torch
from torch import Tensor

from blockloom.common.arguments import require_count
from blockloom.common.errors import InputError
from blockloom.specs import ModelSpec

from .layout import RightPadding
from .losses import IGNORED, problem_type


def as_tensor(name: str, value: object, device: torch.device, *shapes: tuple[int | None, ...]) -> Tensor:
    """`value` as a tensor with one of `shapes`, if any are given. None stands for any size but zero."""
    try:
        tensor = value.to(device) if isinstance(value, Tensor) else torch.as_tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor, or lists of equal length ({error})") from None

    def fits(shape: tuple[int | None, ...]) -> bool:
        sizes = zip(tensor.shape, shape, strict=False)
        return tensor.ndim == len(shape) and all(got > 0 if want is None else got == want for got, want in sizes)

    if shapes and not any(fits(shape) for shape in shapes):
        if not tensor.numel():
            raise InputError(f"{name} is empty")
        wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
        raise InputError(f"{name} must have shape {wanted}, not {list(tensor.shape)}")
    return tensor


def as_flags(name: str, value: object, device: torch.device, *shapes: tuple[int | None, ...]) -> Tensor:
    """Zeros and ones, as booleans."""
    flags = as_tensor(name, value, device, *shapes)
    if not torch.compiler.is_compiling() and ((flags != 0) & (flags != 1)).any():
        raise InputError(f"{name} must hold only 0 and 1")
    return flags != 0


def require_integers(name: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise InputError(f"{name} must hold integers, not {tensor.dtype}")


def check_indices(name: str, indices: Tensor, limit: int | None, low: int = 0) -> Tensor:
    """Whole numbers from `low` up to but not including `limit`, as int64."""
    require_integers(name, indices)
    indices = indices.long()
    if not torch.compiler.is_compiling() and indices.numel():
        for extreme in map(int, indices.aminmax()):
            if extreme < low or (limit is not None and extreme >= limit):
                raise InputError(f"{name} holds {extreme}, outside {low}..{'' if limit is None else limit - 1}")
    return indices


def _check_labels(labels: Tensor, classes: int) -> None:
    check_indices("labels", labels.masked_fill(labels == IGNORED, 0), classes)


def as_tokens(
    spec: ModelSpec, ids: object, embeds: object, mask: object, device: torch.device, cached: bool
) -> tuple[Tensor, Tensor | None]:
    """Ids [B, T] or embeddings [B, T, W], and which of them are real."""
    if (ids is None) == (embeds is None):
        raise InputError("give input_ids or inputs_embeds, and not both")
    if embeds is None:
        tokens = as_tensor("input_ids", ids, device, (None, None))
    else:
        tokens = as_tensor("inputs_embeds", embeds, device, (None, None, spec.hidden_size))
    if mask is None:
        return tokens, None
    rows, length = tokens.shape[:2]
    mask = as_tensor("attention_mask", mask, device, (rows, None))
    if cached:  # transformers' callers pass the mask of the whole sequence so far
        mask = mask[:, -length:]
    return tokens, as_flags("attention_mask", mask, device, (rows, length))


def as_labels(
    spec: ModelSpec, labels: object, device: torch.device, padding: RightPadding, shape: tuple[int, int]
) -> Tensor:
    """The labels, right-padded like the tokens. A classifier has labels for each row, not for each token."""
    head, rows = spec.head, shape[0]
    if head.num_labels is None:
        labels = padding.apply(as_tensor("labels", labels, device, shape))
        _check_labels(labels, spec.vocab_size)
        return labels
    labels = as_tensor("labels", labels, device, (rows,), (rows, None))
    if problem_type(head, labels) == "single_label_classification":
        as_tensor("labels", labels, device, (rows,), (rows, 1))
        _check_labels(labels, head.num_labels)
        return labels.flatten()
    shapes: list[tuple[int, ...]] = [(rows, head.num_labels)]
    if head.num_labels == 1:
        shapes.append((rows,))
    return as_tensor("labels", labels, device, *shapes).view(rows, -1)


def as_kept_columns(logits_to_keep: object, device: torch.device, length: int) -> slice | Tensor:
    if isinstance(logits_to_keep, (int, np.integer)):
        require_count("logits_to_keep", logits_to_keep, minimum=0)
        return slice(-int(logits_to_keep), None)
    columns = as_tensor("logits_to_keep", logits_to_keep, device, (None,))
    return check_indices("logits_to_keep", columns, length, low=-length)


def as_prefix(spec: ModelSpec, token_type_ids: object, device: torch.device, shape: tuple[int, int]) -> Tensor | None:
    """Which tokens belong to the prefix; None if the model has no use for that."""
    if token_type_ids is None:
        return None
    prefix = as_flags("token_type_ids", token_type_ids, device, shape)
    if not spec.prefix_lm and not torch.compiler.is_compiling() and prefix.any():
        raise InputError(f"token_type_ids marks a prefix, but {spec.name} is causal: its spec has no `prefix_lm: true`")
    return prefix if spec.prefix_lm else None


def as_spout(spec: ModelSpec, spout: object, device: torch.device, batch_size: int) -> Tensor | None:
    """One vector for each row. A single vector serves them all."""
    if spout is None:
        return None
    if spec.spout is None:
        raise InputError(f"{spec.name} takes no spout: its spec has no `spout` field")
    size = spec.spout.size
    vectors = as_tensor("spout", spout, device, (batch_size, size), (1, size), (size,))
    if not torch.compiler.is_compiling() and not vectors.isfinite().all():
        raise InputError("spout holds NaN or infinity")
    return vectors.expand(batch_size, size)


def as_head_mask(spec: ModelSpec, head_mask: object, device: torch.device) -> Tensor | None:
    """A factor for each head of each layer. A single row serves every layer."""
    if head_mask is None:
        return None
    factors = as_tensor("head_mask", head_mask, device, (None,), (spec.num_layers, None))
    heads = [branch.block.maskable_heads for branch in spec.branches if branch.block.maskable_heads]
    if not heads:
        raise InputError(f"{spec.name} takes no head_mask: it has no attention heads")
    for count in heads:
        if count != factors.shape[-1]:
            raise InputError(f"head_mask has {factors.shape[-1]} heads, but a layer has {count}")
    return factors.expand(spec.num_layers, -1)


def document_starts(position_ids: Tensor, counts: Tensor) -> Tensor:
    """Where right-padded positions [B, T] restart, which is how a row marks that it holds several documents."""
    column = torch.arange(position_ids.shape[1], device=position_ids.device)
    restarts = (position_ids == 0) | (position_ids < position_ids.roll(1, dims=1))
    return restarts & (column > 0) & (column < counts.unsqueeze(1))


def check_room(needed: int, what: str, max_length: int | None, learned_positions: int | None) -> None:
    """Refuse a row of `needed` entries, described by `what`, that outgrows the cache or the position table."""
    if learned_positions is not None and needed > learned_positions:
        raise InputError(f"{what} take {needed} positions, but the model has learned only {learned_positions}")
    if max_length is not None and needed > max_length:
        raise InputError(f"{what} take {needed} positions, but max_length is {max_length}")
