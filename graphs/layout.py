"""Where a call's tokens stand: pads moved out of the way, and each token's position and place in the cache."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from blockloom.blocks import Context, Record


class RightPadding:
    """Moves each row's real tokens to its front, wherever its pads were, and moves results back.

    A traced call cannot count its real tokens, so it keeps all its columns, or `max_length` of them if that is fewer.
    """

    def __init__(
        self, mask: Tensor | None, batch_size: int, length: int, device: torch.device, max_length: int | None = None
    ) -> None:
        self.shape = batch_size, length  # the caller's
        self.source: tuple[Tensor, Tensor] | None = None  # the caller's row and column of each token, if any moved
        self.has_documents = False
        if mask is None:
            self.counts = torch.full((batch_size,), length, device=device)
            return
        self.counts = mask.sum(1)
        width = min(length, max_length or length) if torch.compiler.is_compiling() else max(1, int(self.counts.max()))
        self.source = _rows(mask), (~mask).byte().argsort(dim=1, stable=True)[:, :width]
        self.real = torch.arange(width, device=device) < self.counts.unsqueeze(1)

    def split_documents(self, starts: Tensor) -> None:
        """Give each document a row of its own. `starts` [B, T] marks where one begins in the right-padded rows."""
        row, column = _rows(starts), torch.arange(starts.shape[1], device=starts.device)
        real = column < self.counts.unsqueeze(1)
        rows, columns = (index.expand_as(real)[real] for index in self.source or (row, column))
        first = (starts | (column == 0))[real].nonzero().squeeze(1)  # among the real tokens of all rows
        self.counts = first.diff(append=first.new_tensor([len(rows)]))
        offset = torch.arange(int(self.counts.max()), device=starts.device)
        self.real = offset < self.counts.unsqueeze(1)
        token = (first.unsqueeze(1) + offset) * self.real
        self.source, self.has_documents = (rows[token], columns[token]), True

    def apply(self, x: Tensor) -> Tensor:
        """From the caller's layout to right-padded rows, with zeros for pads."""
        return x if self.source is None else self._without_pads(x[self.source])

    def undo(self, x: Tensor) -> Tensor:
        """The reverse, again with zeros for pads."""
        if self.source is None:
            return x
        result = x.new_zeros(*self.shape, *x.shape[2:])
        # After `split_documents`, a pad points at a real token's place. Adding its zeros there does no harm.
        return result.index_put(self.source, self._without_pads(x), accumulate=self.has_documents)

    def undo_attention(self, weights: Tensor, context: Context) -> Tensor:
        """Weights over cache entries, as weights over the entries from before this call and then its own columns."""
        weights = torch.nn.functional.pad(weights.permute(0, 3, 2, 1), (0, 0, 0, 0, 0, 1))  # [B, entries + 1, T, H]
        zero, lengths = weights.shape[1] - 1, context.lengths
        earlier = torch.arange(int(lengths.max()), device=lengths.device)
        earlier = torch.where(earlier < lengths.unsqueeze(1), earlier, zero).clamp(max=zero)
        own = self.undo(weights[_rows(weights), context.slots.clamp(max=zero)])
        by_key = torch.cat([weights[_rows(weights), earlier], own], dim=1)
        return self.undo(by_key.transpose(1, 2)).permute(0, 3, 1, 2)

    def _without_pads(self, x: Tensor) -> Tensor:
        return x.masked_fill(~self.real.view(*self.real.shape, *[1] * (x.ndim - 2)), 0)


def _rows(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device).unsqueeze(1)


def context_on(device: torch.device, context: Context) -> Context:
    """The same context, for the layers on another device."""
    moved: dict[str, Any] = {name: x.to(device) for name, x in vars(context).items() if isinstance(x, Tensor)}
    return replace(context, **moved)


def last_tokens(x: Tensor, context: Context) -> tuple[Tensor, Context]:
    """Each row's last real token of x [B, T, W], as [B, 1, W], and the context of a call with that token alone."""
    skipped = (context.counts - 1).clamp(min=0)
    last = _rows(x), skipped.unsqueeze(1)
    by_token: dict[str, Any] = {
        name: getattr(context, name)[last] for name in ("mask", "positions", "slots", "kv_end", "in_prompt")
    }
    return x[last], replace(context, counts=context.counts - skipped, lengths=context.lengths + skipped, **by_token)


def locate(
    lengths: Tensor,
    counts: Tensor,
    width: int,
    max_length: int | Tensor,
    prefix: Tensor | None = None,
    generated: bool | Tensor = False,
) -> Context:
    """The context of `width` right-padded tokens, `counts` [B] of them real, that follow `lengths` [B] cache entries.

    Attention doesn't depend on the order of its keys. So the tokens of a `prefix` [B, T] take the first free entries,
    and the entries that a token may see (the prefix, and all before itself) are always the cache's first `kv_end`.
    `width` must not exceed `max_length`, or a pad would share a real token's slot.
    """
    column = torch.arange(width, device=lengths.device)
    start, mask = lengths.unsqueeze(1), column < counts.unsqueeze(1)
    if prefix is None:
        slots = start + column
        kv_end = slots + 1
    else:
        kv_end = start + prefix.long().sum(1, keepdim=True) + (~prefix).cumsum(1)  # TensorRT sums booleans as floats
        slots = torch.where(prefix, start + prefix.cumsum(1), kv_end) - 1
    return Context(
        mask=mask,
        counts=counts,
        lengths=lengths.clone(),  # the caller goes on to advance its own
        positions=(start + column) * mask,
        slots=torch.where(slots < max_length, slots, slots - max_length),  # only pads wrap, and they write nothing
        kv_end=torch.where(mask, kv_end, 1),
        in_prompt=mask & ~generated if isinstance(generated, Tensor) else mask & (not generated),
        record=Record(),  # given here, because Dynamo cannot trace the field's default factory
    )
