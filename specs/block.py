"""The torch-free half of the block contract, and the registry of block kinds."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from inspect import get_annotations
from typing import ClassVar, Literal, Self, TypeVar

from .base import Frozen, NormPlacement, Positive, Size, omitted_at
from .problems import Problem, conflict, conflicts_error, refuse, shown, suggest

Slot = Literal["mixer", "ffn"]
SLOTS: tuple[Slot, ...] = ("mixer", "ffn")


@dataclass(frozen=True)
class StateSpec:
    """One fixed-shape tensor that a block keeps for each row of a batch. It starts as zeros."""

    shape: tuple[int, ...]
    dtype: Literal["weights", "float32", "int64"]
    """`weights` follows the model's dtype. `float32` is a minimum: a float64 model uses float64."""
    token_axis: int | None = None
    """The axis with one entry per token, filled from its start. None for state that each token overwrites."""
    wraps: bool = False
    """Whether, once that axis is full, new entries replace the oldest."""
    ring_sinks: int | None = None
    """With `wraps`, a promise that entries stand as in `blocks.window.Ring`, after this many sink tokens. Speculation
    can then undo a token without running the block again."""

    @property
    def is_per_token(self) -> bool:
        """Whether token n stays at entry n, so that later tokens overwrite nothing."""
        return self.token_axis is not None and not self.wraps

    def dtype_name(self, weights: str) -> str:
        """The dtype of this state in a model whose weights have the named dtype."""
        if self.dtype == "weights" or (self.dtype == "float32" and weights == "float64"):
            return weights
        return self.dtype


class BlockSpec(Frozen):
    """A block's settings and what they cost. `width` is always the model's hidden size."""

    slot: ClassVar[Slot]
    quantize_by_default: ClassVar[bool] = True

    kind: str
    norm_placement: NormPlacement | None = omitted_at(None)
    """Where this block's norms stand, in place of the model's `norm.placement`."""
    input_scale: Positive = omitted_at(1.0)
    """Multiplies the block's input, after any norm."""
    output_scale: Positive = omitted_at(1.0)
    """Multiplies the block's output, before any norm."""
    weight_sets: Size | None = omitted_at(None)
    """The layers that use the block share this many sets of weights, taking them in turn. Unset, each has its own."""

    def bare(self) -> Self:
        """The block with the `COMMON_FIELDS` at their defaults."""
        return self.model_copy(update={name: BlockSpec.model_fields[name].default for name in COMMON_FIELDS})

    def check(self, width: int) -> None:
        """Raise ValueError if the block has no meaning at this width."""
        refuse(self.conflicts(width))

    def conflicts(self, width: int) -> Iterator[Problem]:
        """Override this in place of `check` to report several problems at once, each with its fields and a fix."""
        return iter(())

    def parameters(self, width: int) -> int:
        raise NotImplementedError

    def active_parameters(self, width: int) -> int:
        """The parameters that one token uses."""
        return self.parameters(width)

    def float32_parameters(self, width: int) -> int:
        """The parameters that stay in float32 in a 16-bit model."""
        return 0

    def flops(self, width: int, context: int) -> int:
        """Floating-point operations for one token that follows `context` others."""
        return 2 * self.active_parameters(width)

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        return {}

    def spout_size(self, width: int) -> int:
        """How many numbers of the projected spout the block takes as its first cache entry."""
        return 0

    @property
    def kv_source(self) -> str | None:
        """The name of the block whose keys and values this one reads, in place of having its own."""
        return None

    def source_conflicts(self, source: "BlockSpec", width: int) -> Iterator[str]:
        """Why this block cannot read the keys and values of `source`, which its `kv_source` names."""
        return iter(())

    @property
    def reads_prefix(self) -> bool:
        """Whether a token can see the prefix tokens that come after it."""
        return False

    @property
    def reads_in_prompt(self) -> bool:
        """Whether it uses `context.in_prompt`. If so, the state after a reply cannot serve a prompt that quotes it."""
        return False

    @property
    def maskable_heads(self) -> int:
        """How many factors of a `head_mask` the block applies."""
        return 0

    @property
    def adds_positions(self) -> bool:
        """Whether a second table of learned positions is added before the first layer that holds this block."""
        return False


COMMON_FIELDS = ("norm_placement", "input_scale", "output_scale", "weight_sets")
"""Every kind has these. The layer around a block applies them, so a block's module never reads them."""

BLOCK_SPECS: dict[str, type[BlockSpec]] = {}

_S = TypeVar("_S", bound=type[BlockSpec])


def register_spec(cls: _S) -> _S:
    """Register a block spec under the default value of its `kind` field, so that specs can use that kind."""
    spec: type[BlockSpec] = cls
    kind = spec.model_fields["kind"].default
    own_fields = {name for base in spec.__mro__ if base is not BlockSpec for name in get_annotations(base)}
    if taken := own_fields.intersection(COMMON_FIELDS):
        raise ValueError(f"every block has the field {min(taken)}, which its layer applies: rename that of {kind!r}")
    if BLOCK_SPECS.setdefault(kind, cls) is not cls:
        raise ValueError(f"the block kind {kind!r} is already registered")
    return cls


def _installed() -> EntryPoints:
    """Each entry point's name is a kind, and its value the module that registers it."""
    return _entry_points(tuple((folder, os.path.getmtime(folder)) for folder in sys.path if os.path.exists(folder)))


@lru_cache(maxsize=1)
def _entry_points(folders: tuple[tuple[str, float], ...]) -> EntryPoints:
    """A scan takes milliseconds, so it is repeated only once the folders on the path have changed."""
    return entry_points(group="blockloom.blocks")


def known_kinds() -> list[str]:
    return sorted({*BLOCK_SPECS, *_installed().names})


def spec_class(kind: object) -> type[BlockSpec]:
    """The class of a kind. A spec can only name one: what gets imported is up to the installed packages."""
    if isinstance(kind, str) and kind not in BLOCK_SPECS:
        for entry in _installed().select(name=kind):
            try:
                entry.load()
            except Exception as error:
                raise ValueError(f"the kind {kind!r} is installed, but {entry.value} failed: {error!r}") from error
    if isinstance(kind, str) and kind in BLOCK_SPECS:
        return BLOCK_SPECS[kind]
    kinds = known_kinds()
    message = f"unknown kind {shown(kind)}; the kinds are: {', '.join(kinds)}, and any that you install or import first"
    raise conflicts_error([conflict("kind", message, suggest(kind, kinds) or "choose one of them")])


def parse_block(value: object) -> BlockSpec:
    """Validate a block with the class of its `kind`."""
    if isinstance(value, BlockSpec):
        return value
    if not isinstance(value, Mapping) or "kind" not in value:
        message = f"a block is a mapping with a `kind`, one of: {', '.join(known_kinds())}"
        raise conflicts_error(
            [Problem((), message, "add its `kind`, or check its name if it should change another block")]
        )
    return spec_class(value["kind"]).model_validate(value)
