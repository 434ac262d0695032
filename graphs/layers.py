"""The parts that a model puts around its blocks."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from blockloom.blocks import ACTIVATIONS, MLP, Block, Context, Embedding, Linear, Norm, State, build_block
from blockloom.blocks.ops import upcast
from blockloom.blocks.parallel import Parallel, run_scaled, scaled
from blockloom.blocks.torch_internals import has_forward_hooks
from blockloom.specs import BlockSpec, ModelSpec
from blockloom.specs.layers import Placement
from blockloom.specs.parallel import ParallelSpec

_MLP_FORWARD = MLP.forward  # to notice when someone replaces it on the class


def _norm(spec: ModelSpec) -> Norm:
    norm = spec.norm
    return Norm(spec.hidden_size, norm.eps, centered=norm.type == "layer", zero_centered=norm.zero_centered)


def position_table(spec: ModelSpec) -> Embedding | None:
    return Embedding(spec.learned_positions, spec.hidden_size, precise=True) if spec.learned_positions else None


class Vocabulary(Embedding):
    """The token embeddings. Called with ids, it looks them up; called with hidden states, it is the tied head."""

    def forward(self, x: Tensor, choices: Tensor | None = None, *, dtype: torch.dtype | None = None) -> Tensor:
        if x.is_floating_point():
            return self.scores(x)
        return self.lookup(x, dtype or self.quantized_from or self.weight.dtype)

    def scores(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden)


class Residual(nn.Module):
    """One slot's block with its norms and skip connection. With `adds_positions`, learned positions are added first.

    A sandwich has `norm` before the block and `post_norm` after it. Every other placement has only `norm`.
    """

    def __init__(self, spec: ModelSpec, block: BlockSpec, adds_positions: bool) -> None:
        super().__init__()
        self.placement, self.branch_scale = spec.norm.placement_for(block), spec.residual_scale
        self.positions = position_table(spec) if adds_positions else None
        self.norm = _norm(spec)
        sizes = spec.hidden_size, spec.norm.eps
        self.block = Parallel(block, *sizes) if isinstance(block, ParallelSpec) else build_block(block, *sizes)
        self.post_norm = _norm(spec) if self.placement == "sandwich" else None
        self.block_spec = block

    @property
    def branches(self) -> list[Block]:
        """The block, or each of several in parallel."""
        return cast(list[Block], list(self.block.branches)) if isinstance(self.block, Parallel) else [self.block]

    @property
    def norm_after(self) -> Norm | None:
        """The norm of the block's output, before that is added to the residual stream."""
        return self.norm if self.placement == "post_branch" else self.post_norm

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        if self.positions is not None:
            x = x + self.positions.lookup(context.positions, x.dtype)
        y = self.norm(x) if self.placement in ("pre", "sandwich") else x
        if isinstance(self.block, MLP) and self._only_adds():
            return self.block.transform(y, residual=x)
        y = run_scaled(self.block, self.block_spec, y, state, context)
        if self.norm_after is not None:
            y = self.norm_after(y)
        x = x + scaled(y, self.branch_scale)
        return self.norm(x) if self.placement == "post" else x

    def _only_adds(self) -> bool:
        """Whether nothing scales, normalises or watches the block's output, so that its last product can add it."""
        scales = self.branch_scale, self.block_spec.input_scale, self.block_spec.output_scale
        is_plain = type(self.block) is MLP and MLP.forward is _MLP_FORWARD
        is_watched = has_forward_hooks(self.block) or torch.is_grad_enabled()
        return self.placement == "pre" and scales == (1, 1, 1) and is_plain and not is_watched


class Layer(nn.ModuleDict):
    """A mixer, a feed-forward block or both, by slot. It is called as one module, so that its hooks run."""

    sharing_kv: Placement | None = None  # its mixer slot, if that lends or borrows keys and values

    def forward(self, x: Tensor, states: Sequence[State], context: Context) -> Tensor:
        for residual, state in zip(self.values(), states, strict=True):
            x = residual(x, state, context)
        return x


class Spout(nn.Module):
    """Projects GPTSAN's steering vector to each block's first cache entry. `shares` has each block's width."""

    def __init__(self, size: int, depth: int, shares: list[int]) -> None:
        super().__init__()
        self.shares = shares
        self.layers = nn.ModuleList(Linear(size, size, precise=True, std=size**-0.5) for _ in range(depth))
        self.out = Linear(size, sum(shares), precise=True)

    def forward(self, vector: Tensor) -> tuple[Tensor, ...]:
        for layer in self.layers:
            vector = torch.tanh(layer(vector))
        return tuple(self.out(vector).split(self.shares, dim=-1))


class Head(nn.Module):
    """From the last layer's output to the last hidden state, and from that to logits."""

    logit_bias: Tensor | None

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        head, width = spec.head, spec.hidden_size
        outputs = head.num_labels or spec.vocab_size
        self.activation, self.logit_scale = head.projection or "", 1 / head.logit_divisor
        self.softcap = head.logit_softcap
        self.norm = _norm(spec) if spec.norm.final else None
        self.projection = Linear(width, width, bias=True) if head.projection else None
        self.out = None if head.tied else Linear(width, outputs, precise=head.num_labels is not None)
        self.register_buffer("logit_bias", torch.empty(outputs) if head.logit_bias else None)

    def reset_parameters(self) -> None:
        if self.logit_bias is not None:
            self.logit_bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        if self.norm is not None:
            x = self.norm(x)
        return x if self.projection is None else ACTIVATIONS[self.activation](self.projection(x))

    def logits(self, hidden: Tensor, embedding: Vocabulary) -> Tensor:
        logits = embedding.scores(hidden) if self.out is None else self.out(hidden)
        logits = scaled(logits, self.logit_scale)
        if self.logit_bias is not None:
            logits = logits + self.logit_bias
        if self.softcap is None:
            return logits
        return (torch.tanh(upcast(logits) / self.softcap) * self.softcap).to(logits.dtype)
