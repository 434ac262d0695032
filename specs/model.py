"""The spec of a whole model."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, ValidationError, model_validator

from blockloom.common.errors import SpecError

from . import kinds  # importing them registers them
from .base import MAX_BLOCKS, MAX_LAYERS, Flag, Frozen, FrozenDict, Length, Positive, Size, Text
from .block import SLOTS as SLOTS
from .block import BlockSpec, Slot, parse_block
from .drawing import draw
from .explaining import describe as describe
from .explaining import explain
from .layers import Branch as Branch
from .layers import LayerSpec as LayerSpec
from .layers import Placement as Placement
from .layers import place
from .limits import MAX_DEPTH
from .options import HeadSpec, NormSpec, SpoutSpec
from .problems import Conflicts, FieldPath, Problem, clip, listed, printable, refuse, report, shown, suggest
from .salvage import hidden_conflicts
from .schedule import Names, Rule, Schedule, resolve

_Block = Annotated[SerializeAsAny[BlockSpec], BeforeValidator(parse_block)]


def _not_too_many(blocks: Any) -> Any:
    """Count the blocks before validating them. pydantic's `max_length` would validate them all first."""
    if isinstance(blocks, Mapping) and len(blocks) > MAX_BLOCKS:
        refuse([Problem((), f"more than {MAX_BLOCKS:,} blocks", "let layers that are alike use one name")])
    return blocks


class ModelSpec(Frozen):
    """A model: its sizes, its named blocks, and the schedule that places them."""

    version: Literal[1] = 1
    """The version of the spec format. Any other is refused."""
    name: Text = "model"
    """What reports call the model."""
    vocab_size: Size
    """Tokens in the vocabulary."""
    hidden_size: Size
    """The width of the residual stream."""
    num_layers: Annotated[int, Field(strict=True, gt=0, le=MAX_LAYERS)]
    """Layers, each with a mixer, a feed-forward block, or both."""
    blocks: Annotated[
        dict[Text, _Block], BeforeValidator(_not_too_many), AfterValidator(lambda blocks: FrozenDict(blocks))
    ]
    """Blocks by name, each with a `kind`. A layer has its own weights, unless the block has `weight_sets`."""
    schedule: Schedule
    """Where the blocks stand."""
    norm: NormSpec = NormSpec()
    """The norms' type and placement."""
    learned_positions: Length | None = None
    """Add a learned table of this many positions to the embedding. No sequence can be longer."""
    prefix_lm: Flag = False
    """Every token attends to those whose `token_type_ids` is 1, even later ones. Needs heads without a `window`."""
    spout: SpoutSpec | None = None
    """Accept a steering vector. Needs attention."""
    head: HeadSpec = HeadSpec()
    """The output head."""
    embedding_scale: Positive = 1.0
    """Multiplies the tokens' embeddings, `inputs_embeds` too, before positions are added."""
    residual_scale: Positive = 1.0
    """Multiplies every branch before it is added to the residual stream."""
    init_std: Positive = 0.02
    """The standard deviation of the initial weights."""

    @cached_property
    def _names(self) -> tuple[list[Names], list[Names]]:
        return resolve(self.schedule.mixer, self.num_layers), resolve(self.schedule.ffn, self.num_layers)

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        """The resolved schedule."""
        pairs = list(zip(*self._names, strict=True))
        distinct = {pair: LayerSpec.of(self.blocks, *pair) for pair in set(pairs)}
        return tuple(map(distinct.__getitem__, pairs))

    @cached_property
    def uses(self) -> Mapping[str, int]:
        """How many layers hold each block that any does: the mixers first, each slot's in order of appearance."""
        mixers, ffns = self._names
        return FrozenDict(Counter(chain.from_iterable(mixers + ffns)))

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        """Every slot that holds a block, in the order that they run."""
        return tuple(place(self.layers, self.blocks))

    @cached_property
    def branches(self) -> tuple[Branch, ...]:
        """Every named block of every layer, in the order that they run: one for each placement, or several."""
        return tuple(branch for placed in self.placements for branch in placed.branches)

    @cached_property
    def shares_weights(self) -> bool:
        return any((self.blocks[name].weight_sets or count) < count for name, count in self.uses.items())

    @cached_property
    def shares_kv(self) -> bool:
        return any(self.blocks[name].kv_source is not None for name in self.uses)

    @cached_property
    def stateless_tail(self) -> range:
        """In a model that shares keys and values, the last layers, if they keep nothing in the cache.

        No later token depends on what they compute. So prefill needs them only for a prompt's last token.
        """
        with_state = (b.layer for b in reversed(self.branches) if b.block.state(self.hidden_size, 1))
        return range(next(with_state) + 1 if self.shares_kv else self.num_layers, self.num_layers)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(self.blocks[name], kinds.RoutedSpec) for name in self.uses)

    @property
    def extra_positions_layer(self) -> int | None:
        """The layer before which the second position table is added, if there is one."""
        if self.learned_positions is None:
            return None
        adding = [name for name in self.uses if self.blocks[name].adds_positions]
        return next((branch.layer for branch in self.branches if branch.name in adding), None) if adding else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse(self.conflicts())
        return self

    def conflicts(self) -> Iterator[Problem]:
        """The problems between fields. A spec that passed validation has none."""
        blocks_are_valid = True
        for problems in self._block_conflicts(), self._name_conflicts():
            for problem in problems:
                blocks_are_valid = False
                yield problem
        schedule: tuple[FieldPath, ...] = ("schedule",), ("num_layers",)
        if ((), ()) in zip(*self._names, strict=True):
            empty = [index for index, pair in enumerate(zip(*self._names, strict=True)) if pair == ((), ())]
            message = f"no rule puts a block in layer {empty[0]} ({len(empty)} of {self.num_layers} are empty)"
            yield Problem(("schedule",), message, "start a list with a rule for all layers, `{use: NAME}`", schedule)
        if not blocks_are_valid:
            return
        yield from self._kv_conflicts()
        if self.prefix_lm and not any(self.blocks[name].reads_prefix for name in self.uses):
            message = "needs an attention layer without a window, or with global_kv_heads: nothing else can look ahead"
            yield Problem(("prefix_lm",), message, "add one, or set it false", (("prefix_lm",), ("blocks",), *schedule))
        if self.spout and not any(self.blocks[name].spout_size(self.hidden_size) for name in self.uses):
            message = "needs an attention layer, since the spout becomes a key and a value"
            involves = ("spout",), ("blocks",), ("hidden_size",), *schedule
            yield Problem(("spout",), message, "add one, or set it null", involves)

    def _block_conflicts(self) -> Iterator[Problem]:
        width: FieldPath = ("hidden_size",)
        for name, block in self.blocks.items():
            at: FieldPath = ("blocks", name)
            try:
                block.check(self.hidden_size)
            except Conflicts as error:
                for problem in error.problems:
                    involves = tuple(field if field == width else at + field for field in problem.involves)
                    yield problem._replace(path=at + problem.path, involves=involves)
            except ValueError as error:
                yield Problem(at, str(error), None, (at, width))

    def _kv_conflicts(self) -> Iterator[Problem]:
        """Only blocks in use are checked, so that a spec stays valid when it loses the layers that share."""
        for name in self.uses:
            if (source := self.blocks[name].kv_source) is None:
                continue
            at: FieldPath = ("blocks", name, "kv_from")
            involves: tuple[FieldPath, ...] = (at[:2], ("blocks", source), ("hidden_size",))
            if source not in self.blocks:
                fix = suggest(source, self.blocks) or f"the blocks are: {listed(self.blocks)}"
                yield Problem(at, f"no block is named {shown(source)}", fix, involves)
                continue
            for reason in self.blocks[name].source_conflicts(self.blocks[source], self.hidden_size):
                yield Problem(at, f"cannot read the keys and values of {shown(source)}", reason, involves)
            involves = (at, ("schedule",), ("num_layers",))
            layers = [index for index, names in enumerate(self._names[0]) if name in names]
            if not any(source in names for names in self._names[0][: min(layers, default=0)]):
                message = f"no layer before layer {min(layers, default=0)} holds {shown(source)}"
                yield Problem(at, message, "put that block in an earlier layer", involves)
            elif both := [index for index in layers if source in self._names[0][index]]:
                message = f"layer {both[0]} holds {shown(source)} too"
                yield Problem(at, message, "keys and values pass only to later layers, so part the two", involves)

    def _name_conflicts(self) -> Iterator[Problem]:
        for slot in SLOTS:
            for number, rule in enumerate(getattr(self.schedule, slot)):
                yield from self._rule_conflicts(rule, slot, ("schedule", slot, number))

    def _rule_conflicts(self, rule: Rule, slot: Slot, at: FieldPath) -> Iterator[Problem]:
        field: FieldPath = (*at, "pattern" if rule.pattern else "use")
        for name in rule.names:
            if name not in self.blocks:
                fix = suggest(name, self.blocks) or f"the blocks are: {listed(self.blocks)}"
                if set(parts := re.split(r" ?[,+] ?", name)) <= self.blocks.keys():
                    fix = f"for blocks in parallel, write a list: [{listed(parts)}]"
                yield Problem(at, f"no block is named {shown(name)}", fix, (field, ("blocks", name, "kind")))
        for names in dict.fromkeys(rule.entries):
            if not names or not all(name in self.blocks for name in names):
                continue
            # A feed-forward block may run beside a mixer, in the mixer's slot.
            name = next((name for name in names if self.blocks[name].slot == "mixer"), names[0])
            if (block := self.blocks[name]).slot != slot:
                message = f"{shown(name)} is of kind {block.kind}, which belongs under schedule.{block.slot}"
                fix = "move the rule there" + (", and leave schedule.ffn empty" if slot == "ffn" and names[1:] else "")
                yield Problem(at, message, fix, (field, ("blocks", name, "kind")))
            first = self.blocks[names[0]]
            for name in names[1:]:
                if (own := self.blocks[name].norm_placement) and own != first.norm_placement:
                    message = f"blocks in parallel share the norms of the first, so {shown(name)} cannot have its own"
                    fix = f"set norm_placement: {own} in {shown(names[0])}, or remove it from {shown(name)}"
                    yield Problem(at, message, fix, (field, ("blocks", name), ("blocks", names[0])))

    def _repr_svg_(self) -> str:
        """Notebooks show the schedule."""
        return draw([self])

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
    if not isinstance(path, str) or len(keys := path.split(".")) > MAX_DEPTH:
        raise SpecError(f"cannot set {shown(path)}: a path is text, of at most {MAX_DEPTH} names with dots between")
    for depth, key in enumerate(keys):
        if isinstance(node, list) and key.isdecimal() and len(key) < 10 and int(key) < len(node):
            index: int | str = int(key)
        elif isinstance(node, dict):
            index = key
            if isinstance(node.get(key), bool | None):  # as `rope: true` stands for a section
                node[key] = {}
        else:
            section = clip(".".join(keys[:depth]), 200)
            raise SpecError(printable(f"cannot set {clip(path, 200)}: {section} has no entry {shown(key)}"))
        if depth == len(keys) - 1:
            node[index] = value
        node = node[index]


def parse_spec(data: Any, origin: str) -> ModelSpec:
    """Validate plain data. `origin` names it in errors."""
    try:
        return ModelSpec.model_validate(data)
    except ValidationError as error:
        problems = explain(error, ModelSpec, data)
        if error.errors(include_url=False)[0]["loc"]:  # then the model's own check has not run
            problems += hidden_conflicts(ModelSpec, ModelSpec.conflicts, data, problems)
        raise report(problems, origin) from None
