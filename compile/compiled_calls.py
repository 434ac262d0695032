"""The pieces of a model's step as compiled regions: the embedding, each block with its norm, and the head."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import cache, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from blockloom.blocks import Context, State
from blockloom.blocks.torch_internals import has_forward_hooks
from blockloom.graphs.layers import Layer
from blockloom.graphs.model import PLAIN_CALLS, Calls, Model
from blockloom.graphs.shared_kv import with_borrowed

from .regions import Compiler, Region, structure
from .stored_graphs import Result

_SHORT_CACHE = 256  # entries; attending over so few costs little beside a block's products
_CONTEXT_FIELDS = tuple(field.name for field in fields(Context))


def has_hooks(*modules: nn.Module | None) -> bool:
    """Whether a forward hook would fire anywhere in these modules, or one of them has had its `forward` replaced."""
    return any(has_forward_hooks(part) for module in modules if module is not None for part in module.modules())


def warn_of_whole_cache(model: Model, max_length: int) -> None:
    """Name the blocks whose compiled attention costs as much with an empty cache as with a full one."""
    names = set()
    for branch, block in zip(model.spec.branches, model.branches, strict=True):
        if max_length > _SHORT_CACHE and block.reads_whole_cache(model.dtype, next(block.parameters()).device):
            names.add(branch.name)
    if names:
        warnings.warn(
            f"No attention kernel takes the heads of {', '.join(sorted(names))} in this dtype on this device, so each "
            'compiled step reads their whole cache, filled or not. Lower max_length, or pass backend="eager".',
            stacklevel=1,
        )


def _embed(
    model: Model, tokens: Tensor, counts: Tensor, lengths: Tensor, max_length: Tensor, generated: Tensor
) -> dict[str, Tensor]:
    """The first layer's input as `x`, and the tensors of its context."""
    x, context = PLAIN_CALLS.embed(model, tokens, counts, lengths, max_length, None, generated, None)
    tensors = {name: getattr(context, name) for name in _CONTEXT_FIELDS}
    return {"x": x} | {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _residual(residual: nn.Module, x: Tensor, state: State, context: Context) -> Tensor:
    return residual(x, state, context).contiguous()


class BlockCall(NamedTuple):
    """One block's part in a step. `run(x, state, context)` does it again."""

    run: Callable[[Tensor, State, Context], Tensor]
    x: Tensor
    state: State


class CompiledCalls(Calls):
    """A piece with a forward hook runs uncompiled, so that the hook runs as Python on every call.

    For a long chunk, compiling the embedding would take longer than it could save, so `compile_embedding` is a choice.
    """

    def __init__(self, model: Model, compiler: Compiler, max_length: int, compile_embedding: bool) -> None:
        spec = model.spec
        self._model = model
        self._log: list[BlockCall] | None = None
        self._max_length = torch.full((1,), max_length, device=model.device)  # a tensor, so that no graph depends on it
        common = spec.hidden_size, spec.norm, spec.embedding_scale, spec.residual_scale, model.dtype, model.shard

        @cache
        def region(label: str, function: Callable[..., Result], *key: Hashable) -> Region:
            return Region(compiler, label, function, (*common, max_length == 1, *key))

        self._embedding = self._head = None
        if compile_embedding and not has_hooks(model.embedding, model.positions):
            self._embedding = region("embedding", _embed, structure(model.embedding, model.positions))
        if not has_hooks(model.head, model.embedding if spec.head.tied else None):
            self._head = region("head", Model.logits, spec.head, structure(model.head, model.embedding))

        # For each layer without hooks: each block's region and module, and the axis of entries in each of its states.
        self._layers: dict[nn.Module, list[tuple[Region, nn.Module, dict[str, int]]]] = {}
        # A shared window hands the keys of several tokens on through the context, which no region may change.
        self._shared_windows: set[nn.Module] = set()
        declared = [placed.block.state(spec.hidden_size, max_length) for placed in spec.placements]
        for placed, residual in zip(spec.placements, model.residuals, strict=True):
            layer = model.layers[placed.layer]
            if not has_hooks(layer):
                if placed.shares_window:
                    self._shared_windows.add(residual)
                states = with_borrowed(placed, declared)
                axes = {name: state.token_axis + 1 for name, state in states.items() if state.token_axis is not None}
                block = region(placed.name, _residual, placed.block, structure(residual))
                self._layers.setdefault(layer, []).append((block, residual, axes))

    def embed(
        self,
        model: Model,
        tokens: Tensor,
        counts: Tensor,
        lengths: Tensor,
        max_length: int | Tensor,
        prefix: Tensor | None,
        generated: bool | Tensor,
        positions: Tensor | None,
    ) -> tuple[Tensor, Context]:
        if self._embedding is None:
            return super().embed(model, tokens, counts, lengths, max_length, prefix, generated, positions)
        assert isinstance(generated, Tensor)
        varying = [(tokens, [0, 1]), (counts, [0]), (lengths, [0]), (generated, [0])]
        arguments = model, tokens, counts, lengths, self._max_length, generated
        tensors = cast(dict[str, Tensor], self._embedding(len(tokens), tokens.shape[1], varying, *arguments))
        return tensors.pop("x"), Context(**tensors)  # type: ignore[arg-type]

    def layer(self, model: Model, layer: Layer, x: Tensor, states: Sequence[State], context: Context) -> Tensor:
        if layer not in self._layers:
            return layer(x, states, context).contiguous()
        for block, state in zip(self._layers[layer], states, strict=True):
            is_compiled = x.shape[1] == 1 or block[1] not in self._shared_windows
            run = partial(_run_block, *block) if is_compiled else partial(_residual, block[1])
            if self._log is not None:
                self._log.append(BlockCall(run, x, state))
            x = run(x, state, context)
        return x

    @contextmanager
    def logged(self) -> Iterator[list[BlockCall]]:
        """Yields a list that gets the call of each block that runs meanwhile, in a layer without hooks."""
        self._log = []
        try:
            yield self._log
        finally:
            self._log = None

    def head(self, x: Tensor) -> Tensor:
        """Logits from the last layer's output [B, T, W]."""
        if self._head is None:
            return self._model.logits(x)
        x = x.contiguous().view(-1).view(x.shape).detach()  # one set of strides, whatever it was sliced from
        return cast(Tensor, self._head(x.shape[0], x.shape[1], [(x, [0, 1])], self._model, x))


def _run_block(
    region: Region, residual: nn.Module, axes: dict[str, int], x: Tensor, state: State, context: Context
) -> Tensor:
    rows, tokens = x.shape[:2]
    x = x.detach()  # or, if the block before returned a view, the graph would depend on the view's base
    return cast(Tensor, region(rows, tokens, _varying(x, state, axes, context), residual, x, state, context))


def _varying(x: Tensor, state: State, axes: dict[str, int], context: Context) -> Iterator[tuple[Tensor, list[int]]]:
    """A block's arguments, each with its axes of rows, tokens and cache entries."""
    for tensor in (x, *vars(context).values()):
        if isinstance(tensor, Tensor):
            yield tensor, [0, 1] if tensor.ndim > 1 else [0]
    for name, tensor in state.items():
        yield tensor, [0, axes[name]] if name in axes else [0]
