"""The spec of a whole model."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, ValidationError, model_validator

from . import kinds  # importing them registers them
from .base import MAX_LAYERS, Flag, Frozen, FrozenDict, Positive, Size
from .block import BlockSpec, Slot, parse_block
from .errors import SpecError
from .options import HeadSpec, NormSpec, SpoutSpec
from .schedule import Schedule, resolve

SLOTS: tuple[Slot, ...] = ("mixer", "ffn")

# In the words of a YAML file, where pydantic would speak of Python's types.
_MESSAGES = {
    "extra_forbidden": "unknown field",
    "model_type": "Input should be a mapping",
    "dict_type": "Input should be a mapping",
    "tuple_type": "Input should be a list",
}

_Block = Annotated[SerializeAsAny[BlockSpec], BeforeValidator(parse_block)]


@dataclass(frozen=True)
class LayerSpec:
    """One layer of the resolved schedule. An empty slot has None for its block and its name."""

    mixer: BlockSpec | None
    ffn: BlockSpec | None
    mixer_name: str | None
    ffn_name: str | None


@dataclass(frozen=True)
class Placement:
    """One block in one slot of one layer."""

    layer: int
    slot: Slot
    name: str
    block: BlockSpec


class ModelSpec(Frozen):
    """A model: its sizes, its named blocks, and the schedule that places them."""

    version: Literal[1] = 1
    """The version of the spec format."""
    name: str = "model"
    """What reports call the model."""
    vocab_size: Size
    """Tokens in the vocabulary."""
    hidden_size: Size
    """The width of the residual stream."""
    num_layers: Annotated[int, Field(strict=True, gt=0, le=MAX_LAYERS)]
    """Layers, each with a mixer, a feed-forward block, or both."""
    blocks: Annotated[dict[str, _Block], AfterValidator(lambda blocks: FrozenDict(blocks))]
    """Blocks by name."""
    schedule: Schedule
    """Where the blocks stand."""
    norm: NormSpec = NormSpec()
    """The norms' type and placement."""
    learned_positions: Size | None = None
    """Add a learned table of this many positions to the embedding. No sequence can be longer."""
    prefix_lm: Flag = False
    """Let every token attend to those whose `token_type_ids` is 1, even when they come later."""
    spout: SpoutSpec | None = None
    """Accept a steering vector."""
    head: HeadSpec = HeadSpec()
    """The output head."""
    embedding_scale: Positive = 1.0
    """Multiplies the tokens' embeddings, `inputs_embeds` too, before positions are added."""
    residual_scale: Positive = 1.0
    """Multiplies every branch before it is added to the residual stream."""
    init_std: Positive = 0.02
    """The standard deviation of fresh weights."""

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        """The resolved schedule."""
        mixers, ffns = (resolve(getattr(self.schedule, slot), self.num_layers) for slot in SLOTS)
        block: dict[str | None, BlockSpec | None] = {None: None} | dict(self.blocks)
        return tuple(LayerSpec(block[m], block[f], m, f) for m, f in zip(mixers, ffns, strict=True))

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        """Every block of the model, in the order that they run."""
        return tuple(
            Placement(index, slot, name, self.blocks[name])
            for index, layer in enumerate(self.layers)
            for slot, name in zip(SLOTS, (layer.mixer_name, layer.ffn_name), strict=True)
            if name is not None
        )

    @property
    def has_experts(self) -> bool:
        return any(isinstance(placed.block, kinds.RoutedSpec) for placed in self.placements)

    @property
    def extra_positions_layer(self) -> int | None:
        """The layer before which the second position table is added, if there is one."""
        if self.learned_positions is None:
            return None
        return next((placed.layer for placed in self.placements if placed.block.adds_positions), None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        # The schedule can be resolved only once its names are sound.
        problems = list(self._block_problems()) or list(self._layer_problems())
        if problems:
            raise ValueError("\n".join(problems))
        return self

    def _block_problems(self) -> Iterator[str]:
        for key, block in self.blocks.items():
            try:
                block.check(self.hidden_size)
            except ValueError as error:
                yield f"blocks.{key}: {error}"
        for slot in SLOTS:
            for number, rule in enumerate(getattr(self.schedule, slot)):
                for name in dict.fromkeys(name for name in rule.names if name is not None):
                    where = f"schedule.{slot}.{number}"
                    if name not in self.blocks:
                        yield f"{where}: no block is named {name!r}; the blocks are: {', '.join(self.blocks)}"
                    elif (block := self.blocks[name]).slot != slot:
                        yield f"{where}: {name!r} is of kind {block.kind}, which belongs under schedule.{block.slot}"

    def _layer_problems(self) -> Iterator[str]:
        empty = [index for index, layer in enumerate(self.layers) if not (layer.mixer or layer.ffn)]
        if empty:
            yield f"schedule: no rule puts a block in layer {empty[0]} ({len(empty)} of {self.num_layers} are empty)"
        used = [placed.block for placed in self.placements]
        if self.prefix_lm and not any(block.reads_prefix for block in used):
            yield "prefix_lm: needs an attention layer without a window, since nothing else can look ahead"
        if self.spout and not any(block.spout_size(self.hidden_size) for block in used):
            yield "spout: needs an attention layer, since the spout becomes a key and a value"

    def to_dict(self) -> dict[str, Any]:
        """Every field as plain data, which `load_spec` reads back to an equal spec."""
        return self.model_dump(mode="json")

    def replace(self, changes: Mapping[str, Any]) -> "ModelSpec":
        """A validated copy with the values at dotted paths, such as `blocks.experts.top_k`, replaced."""
        data = self.to_dict()
        for path, value in changes.items():
            assign_path(data, path, deepcopy(value))
        return parse_spec(data, self.name)


def assign_path(data: dict[str, Any], path: str, value: Any) -> None:
    node: Any = data
    keys = path.split(".")
    for depth, key in enumerate(keys):
        if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
            index: int | str = int(key)
        elif isinstance(node, dict):
            index = key
            if node.get(key) is None:
                node[key] = {}
        else:
            raise SpecError(f"cannot set {path}: {'.'.join(keys[:depth])} has no entry {key!r}")
        if depth == len(keys) - 1:
            node[index] = value
        node = node[index]


def describe(error: ValidationError, origin: str) -> SpecError:
    """One error that lists every problem, each with the path of its field."""
    lines: list[str] = []
    for problem in error.errors(include_url=False):
        path = ".".join(map(str, problem["loc"]))
        message = _MESSAGES.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
        about_value = problem["type"] not in ("missing", "value_error", "extra_forbidden")
        if about_value and not isinstance(problem["input"], dict | list):
            message += f", not {problem['input']!r:.60}"
        lines += (f"{path}: {message}" if path else message).splitlines()
    return SpecError(f"{origin}: {lines[0]}" if len(lines) == 1 else "\n  ".join([f"{origin}:", *lines]))


def parse_spec(data: Any, origin: str) -> ModelSpec:
    """Validate plain data. `origin` names it in errors."""
    try:
        return ModelSpec.model_validate(data)
    except ValidationError as error:
        raise describe(error, origin) from None
