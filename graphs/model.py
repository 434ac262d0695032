"""The model that a spec describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import torch
from torch import Tensor

from blockloom.blocks import Context, Record, Routing, State
from blockloom.blocks.ops import activation_dtype
from blockloom.blocks.ops.dispatch import checkpointed
from blockloom.blocks.parallel import scaled
from blockloom.blocks.torch_internals import assert_in_graph
from blockloom.common.arguments import require_count
from blockloom.common.errors import InputError
from blockloom.specs import ModelSpec
from blockloom.specs.kinds import RoutedSpec

from . import inputs, losses
from .cache import Cache
from .layers import Layer, Residual
from .layout import RightPadding, context_on, last_tokens, locate
from .metadata import Metadata
from .modules import ModelModules, assign_tensors
from .shared_kv import with_borrowed, with_new_record


@dataclass
class Output:
    """What a call returns. Whatever was not asked for is None; at pads, hidden states and weights are zero."""

    logits: Tensor  # [B, kept tokens, vocabulary], or [B, labels] from a classifier
    last_hidden_state: Tensor  # [B, T, W], what the logits are computed from
    loss: Tensor | None = None
    aux_loss: Tensor | None = None  # load balancing, unweighted
    z_loss: Tensor | None = None  # unweighted
    hidden_states: tuple[Tensor, ...] | None = None  # each layer's input, then last_hidden_state
    attentions: tuple[Tensor, ...] | None = None  # [B, heads, T, keys] for each attention layer
    router_logits: tuple[Tensor, ...] | None = None  # [B, T, experts] for each routed layer

    def __getitem__(self, name: str) -> Any:
        return {field.name: getattr(self, field.name) for field in fields(self)}[name]


class Calls:
    """How `Model.step` calls the model's pieces. The engine overrides these to call compiled versions."""

    def embed(
        self,
        model: "Model",
        tokens: Tensor,
        counts: Tensor,
        lengths: Tensor,
        max_length: int | Tensor,
        prefix: Tensor | None,
        generated: bool | Tensor,
        positions: Tensor | None,
    ) -> tuple[Tensor, Context]:
        """The first layer's input, and where its tokens stand. The cache's `lengths` move past them."""
        context = locate(lengths, counts, tokens.shape[1], max_length, prefix, generated)
        if positions is not None:
            context.positions = positions
        lengths += counts
        return model.embed(tokens, context), context

    def layer(self, model: "Model", layer: Layer, x: Tensor, states: Sequence[State], context: Context) -> Tensor:
        if model.gradient_checkpointing and torch.is_grad_enabled():
            return checkpointed(layer, x, states, context)
        return layer(x, states, context)


PLAIN_CALLS = Calls()


class Model(ModelModules, Metadata):
    """A plain module. `build` and `load` make one; the constructor leaves its tensors unset.

    A checkpoint's `generation` settings and its `tokenizer_folder` travel with it, for the engine and for `save`.
    """

    def __init__(self, spec: ModelSpec) -> None:
        ModelModules.__init__(self, spec)
        Metadata.__init__(self)
        self.gradient_checkpointing = False  # whether the backward pass runs each layer again, to save memory
        routed = [block for block in spec.blocks.values() if isinstance(block, RoutedSpec)]
        self._weighs_routers = any(block.balance_loss_weight or block.z_loss_weight for block in routed)

    def with_state_dict(self, tensors: Mapping[str, Tensor]) -> "Model":
        """A new, unsharded model of the same spec, whose tensors are those of the given `state_dict`."""
        with torch.device("meta"):
            model = Model(self.spec).to(self.dtype)
        assign_tensors(model, tensors)
        model.copy_metadata_from(self)
        return model.train(self.training)

    def embed(self, tokens: Tensor, context: Context) -> Tensor:
        """The first layer's input, from ids [B, T] or embeddings [B, T, W]."""
        dtype = activation_dtype(self.dtype, tokens.device)
        x = tokens.to(dtype) if tokens.ndim == 3 else self.embedding(tokens, dtype=dtype)
        x = scaled(x, self.spec.embedding_scale)
        return x if self.positions is None else x + self.positions.lookup(context.positions, dtype)

    def add_spout(self, spout: Tensor, cache: Cache) -> None:
        """Make the spout [B, size] the first entry of an empty cache."""
        assert self.spout is not None
        cache.lengths += 1
        shares = self.spout(spout.to(activation_dtype(self.dtype, self.device)))
        residuals = self.residuals
        for branch, block, share in zip(self.spec.branches, self.branches, shares, strict=True):
            if share.shape[-1]:
                state = branch.own_state(cache.states[branch.placement])
                block.take_spout(self.to_device(share, residuals[branch.placement].device), state)

    def step(
        self,
        tokens: Tensor,
        counts: Tensor,
        cache: Cache,
        prefix: Tensor | None = None,
        generated: bool | Tensor = False,
        *,
        positions: Tensor | None = None,
        head_mask: Tensor | None = None,
        record: Record | None = None,
        layer_inputs: list[Tensor] | None = None,
        advances: bool = True,
        last_only: bool = False,
        calls: Calls = PLAIN_CALLS,
    ) -> tuple[Tensor, Context]:
        """Run right-padded tokens [B, T], `counts` [B] of them real, through all layers, and advance the cache.

        Training, the engine and export all go through here, with input that they have checked. It returns the last
        layer's output and the tokens' context, and appends each layer's input to `layer_inputs`.
        With `last_only`, the spec's `stateless_tail` runs only on each row's last token, and then T is 1 in the result.
        """
        x, context = calls.embed(self, tokens, counts, cache.lengths, cache.max_length, prefix, generated, positions)
        context.advances = advances
        if record is not None:
            context.record = record
        here, start = context, 0
        for index, layer in enumerate(self.layers):
            if layer_inputs is not None:
                layer_inputs.append(x)
            residuals = list(layer.children())
            device = cast(Residual, residuals[0]).device
            if x.device != device:
                x, here = self.to_device(x, device), replace(context_on(device, context), record=here.record)
            if last_only and index == self.spec.stateless_tail.start:
                x, here = last_tokens(x, here)
                context = here
            if head_mask is not None:
                here = replace(here, head_mask=head_mask[index].to(device))
            states: list[State] = [*cache.states[start : start + len(residuals)]]
            if (sharing := cast(Layer, layer).sharing_kv) is not None:
                here = with_new_record(here)
                states[0] = with_borrowed(sharing, cache.states) if advances else states[0]
            x = calls.layer(self, cast(Layer, layer), x, states, here)
            start += len(residuals)
        return x, context

    def logits(self, x: Tensor) -> Tensor:
        """From the last layer's output, on the head's device."""
        return self.head.logits(self.head(x), self.embedding)

    def pool(self, x: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
        """What a classifier reads of right-padded x [B, T, ...]: each row's last token that is not a pad."""
        column, pad = torch.arange(x.shape[1], device=x.device), self.spec.head.pad_token_id
        real = column < counts.unsqueeze(1)
        if pad is not None and tokens.ndim == 2:
            real = real & (tokens != pad)
        return x[torch.arange(len(x), device=x.device), (real * column).argmax(1)]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        cache: Cache | None = None,
        token_type_ids: Tensor | None = None,
        spout: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        head_mask: Tensor | None = None,
        generated: int = 0,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        output_router_logits: bool = False,
    ) -> Output:
        """Run [B, T] tokens. With a `cache` they continue its rows, it advances in place, and no gradients are kept."""
        spec, device = self.spec, self.device
        if cache is not None and not isinstance(cache, Cache):
            raise InputError(f"cache must come from model.new_cache, not be a {type(cache).__name__}")
        tokens, mask = inputs.as_tokens(spec, input_ids, inputs_embeds, attention_mask, device, cache is not None)
        rows, length = shape = tokens.shape[0], tokens.shape[1]
        padding = RightPadding(mask, rows, length, device, cache.max_length if cache else None)
        if position_ids is not None:
            position_ids = inputs.as_tensor("position_ids", position_ids, device, shape, (1, length)).expand(shape)
            inputs.check_indices("position_ids", padding.apply(position_ids), spec.learned_positions)
            one_document_only = {
                "a cache": cache is not None,
                "a spout": spout is not None,
                "a classifier": spec.head.num_labels is not None,
                "output_attentions": output_attentions,
            }
            _split_documents(padding, position_ids, [name for name, used in one_document_only.items() if used])
            position_ids = padding.apply(position_ids).long()
        tokens = padding.apply(tokens)
        if input_ids is not None:
            tokens = inputs.check_indices("input_ids", tokens, spec.vocab_size)
        prefix = inputs.as_prefix(spec, token_type_ids, device, shape)
        prefix = None if prefix is None else padding.apply(prefix)
        spout = inputs.as_spout(spec, spout, device, rows)
        head_mask = inputs.as_head_mask(spec, head_mask, device)
        if self.shard.tensor_parallel > 1 and (head_mask is not None or output_attentions):
            raise InputError(
                "with tensor_parallel, no rank has all the heads that head_mask and output_attentions need"
            )
        require_count("generated", generated, minimum=0)
        is_generated: bool | Tensor = False
        if generated > 0:
            is_generated = padding.apply(torch.arange(length, device=device).expand(shape) >= length - generated)
        kept = inputs.as_kept_columns(logits_to_keep, device, length)
        labels = None if labels is None else inputs.as_labels(spec, labels, device, padding, shape)
        self._check_cache(cache, padding.counts, prefix, spout is not None, position_ids is None)

        with torch.set_grad_enabled(torch.is_grad_enabled() and cache is None and self.shard.ranks == 1):
            advances = cache is not None
            if cache is None:
                cache = self._cache(len(tokens), tokens.shape[1] + (spout is not None))
            if spout is not None:
                self.add_spout(spout, cache)
            needs_routes = output_router_logits or (labels is not None and self._weighs_routers)
            record = Record([] if output_attentions else None, [] if needs_routes else None)
            layer_inputs: list[Tensor] | None = [] if output_hidden_states else None
            x, context = self.step(
                tokens,
                padding.counts,
                cache,
                prefix,
                is_generated,
                positions=position_ids,
                head_mask=head_mask,
                record=record,
                layer_inputs=layer_inputs,
                advances=advances,
            )

            if record.routings:
                record.routings = [Routing(r.spec, r.logits.to(device), r.choices.to(device)) for r in record.routings]
            hidden = self.to_device(self.head(self.to_device(x, self.head_device)), device)
            output = self._output(hidden, tokens, padding, context, labels, kept)
            if layer_inputs is not None:
                earlier = [padding.undo(self.to_device(x, device)) for x in layer_inputs]
                output.hidden_states = (*earlier, output.last_hidden_state)
            if record.attentions is not None:
                output.attentions = tuple(padding.undo_attention(w.to(device), context) for w in record.attentions)
            if output_router_logits:
                output.router_logits = tuple(padding.undo(routing.logits) for routing in record.routings or ())
            return output

    def _check_cache(
        self, cache: Cache | None, counts: Tensor, prefix: Tensor | None, has_spout: bool, counts_positions: bool
    ) -> None:
        """Refuse `counts` [B] more tokens that cannot follow what the cache holds, or that have no room."""
        if torch.compiler.is_compiling():
            return
        if cache is not None:
            made_for = cache.spec, cache.dtype, cache.lengths.device, cache.shard
            if made_for != (self.spec, self.dtype, self.device, self.shard):
                raise InputError("the cache was made for another spec, dtype or device: use this model's new_cache")
            if cache.batch_size != len(counts):
                raise InputError(f"the cache has {cache.batch_size} rows, but the input has {len(counts)}")
            if has_spout and cache.lengths.any():
                raise InputError("a spout is the first entry of a row: give it only in the first call on a cache")
            if prefix is not None and prefix[cache.lengths > 0].any():
                raise InputError("cached tokens cannot see a later prefix: give a row's whole prefix in the first call")
            counts = counts + cache.lengths
        inputs.check_room(
            int(counts.max()) + has_spout,
            "the tokens and the spout" if has_spout else "the tokens",
            cache.max_length if cache else None,
            self.spec.learned_positions if counts_positions else None,
        )

    def _output(
        self,
        hidden: Tensor,
        tokens: Tensor,
        padding: RightPadding,
        context: Context,
        labels: Tensor | None,
        kept: slice | Tensor,
    ) -> Output:
        """Logits and losses, from the right-padded last hidden state."""
        head, last_hidden_state, loss = self.spec.head, padding.undo(hidden), None
        if head.num_labels is not None:
            logits = self._logits(self.pool(hidden, tokens, context.counts))
            loss = None if labels is None else losses.classifier_loss(logits, labels, head)
        elif labels is None:
            logits = self._logits(last_hidden_state[:, kept])
        else:
            logits = self._logits(last_hidden_state)
            loss = losses.language_model_loss(padding.apply(logits), labels, context.mask)
            logits = logits[:, kept]
        output = Output(logits, last_hidden_state, loss)
        if context.record.routings:
            output.aux_loss, output.z_loss, weighted = losses.router_losses(context.record.routings, context.mask)
            output.loss = None if loss is None else loss + weighted
        return output

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.to_device(self.head.logits(self.to_device(hidden, self.head_device), self.embedding), self.device)


def _split_documents(padding: RightPadding, position_ids: Tensor, obstacles: Sequence[str]) -> None:
    """Where positions restart, a new document begins, which must not see the one before it."""
    starts = inputs.document_starts(padding.apply(position_ids), padding.counts)
    refusal = "position_ids restart, which marks several documents in one row, and that does not work with"
    if torch.compiler.is_compiling():
        assert_in_graph(~starts.any(), f"{refusal} a traced model")
    elif starts.any():
        if obstacles:
            raise InputError(f"{refusal} {obstacles[0]}: give each document a row of its own")
        padding.split_documents(starts)
