"""The torch half of the block contract.

Shapes, here and in every block: B rows, T tokens in this call, S cache entries, W hidden size.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blockloom.specs import BlockSpec, register_spec
from blockloom.specs.kinds import RoutedSpec

State = Mapping[str, Tensor]


@dataclass(frozen=True)
class Routing:
    """What one router decided."""

    spec: RoutedSpec
    logits: Tensor  # [B, T, experts]
    choices: Tensor  # [B, T, experts per token]

    @property
    def probabilities(self) -> Tensor:
        """The router's scores, scaled to sum to one over all experts."""
        return (F.logsigmoid(self.logits) if self.spec.scores_by_sigmoid else self.logits).softmax(-1)


class Record:
    """The outputs that a caller asked for, each a list that blocks append to; None if nobody asked.

    This must not be a dataclass: FSDP copies a module's dataclass arguments, and the router losses would be lost.
    """

    def __init__(self, attentions: list[Tensor] | None = None, routings: list[Routing] | None = None) -> None:
        self.attentions = attentions  # each [B, heads, T, S]
        self.routings = routings
        # What layers leave for those that read their keys and values, by block name and group of heads.
        self.shared_kv: dict[tuple[str, str], Any] = {}


@dataclass
class Context:
    """Where this call's tokens stand. In every row the real tokens come first and the pads last."""

    mask: Tensor  # [B, T], true for real tokens
    counts: Tensor  # [B], real tokens in each row
    lengths: Tensor  # [B], the entries that each row took before this call
    positions: Tensor  # [B, T]
    slots: Tensor  # [B, T], the cache entry that each token fills; distinct within a row
    kv_end: Tensor  # [B, T], each token reads the cache entries below this
    in_prompt: Tensor  # [B, T], true for real tokens that the caller gave, false for generated ones
    head_mask: Tensor | None = None  # [heads], for the layer that is running
    record: Record = field(default_factory=Record)
    advances: bool = True  # false in a call without a cache, whose state nobody will read


class Block(nn.Module):
    """A branch of a residual layer, built as `Block(spec, width, eps)`.

    It is built on the meta device, so whatever it holds besides `Linear` layers gets its values in
    `reset_parameters`. Its forward has no branch on a tensor's values, so that it compiles to one graph.
    """

    lends_kv_as: str | None = None  # the block's name, if other blocks read its keys and values

    def __init__(self, spec: Any, width: int, eps: float) -> None:
        super().__init__()
        self.spec = spec

    def __call__(self, x: Tensor, state: State, context: Context) -> Any:
        """Without a cache it works on a copy of the state, so that activation checkpointing can run it twice."""
        return super().__call__(x, state if context.advances else {k: v.clone() for k, v in state.items()}, context)

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        """Map [B, T, W] to the same, advancing in place the `state` that the spec declares. Pads leave it untouched."""
        raise NotImplementedError

    def reads_whole_cache(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether a compiled step attends over the empty entries too, because no kernel takes this block."""
        return False

    def take_spout(self, vector: Tensor, state: State) -> None:
        """Store [B, spout_size] as the first cache entry. Needed only where the spec gives a `spout_size`."""
        raise NotImplementedError


BLOCKS: dict[str, type[Block]] = {}

_B = TypeVar("_B", bound=type[Block])


def register_block(spec: type[BlockSpec]) -> Callable[[_B], _B]:
    """A class decorator that makes the module the implementation of `spec`, and the spec's kind a valid one."""

    def decorate(module: _B) -> _B:
        BLOCKS[register_spec(spec).model_fields["kind"].default] = module
        return module

    return decorate


def build_block(spec: BlockSpec, width: int, eps: float) -> Block:
    return BLOCKS[spec.kind](spec, width, eps)
