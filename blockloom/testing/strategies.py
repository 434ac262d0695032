"""Hypothesis strategies for tiny specs and batches.

Specs are drawn from their classes' fields, so a newly registered kind is covered with no edit here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import torch
from hypothesis import reject
from hypothesis import strategies as st
from pydantic import BaseModel

from blockloom.specs import BLOCK_SPECS, BlockSpec, ModelSpec, load_spec
from blockloom.specs.base import NormPlacement
from blockloom.specs.block import COMMON_FIELDS
from blockloom.specs.kinds import AttentionSpec
from blockloom.specs.options import NormSpec, SpoutSpec
from blockloom.specs.schedule import Names, Rule, resolve

Strategy = st.SearchStrategy[Any]

WIDTH = 24
MAX_TOKENS = 40  # a drawn model has room for this many positions

_PADDINGS = ("holes", "left", "right", "none")

# Values by field name. Dimensions that could be mistaken for each other come from different sets.
_VALUES: dict[str, list[Any]] = {
    "intermediate_size": [17, 19],
    "head_dim": [10, 14, 11],
    "num_heads": [6, 4, 2, 3, 1],
    "num_kv_heads": [2, 1, 3],
    "state_size": [5, 7],
    "dt_rank": [3, 9],
    "conv_size": [4, 3, 2, 1],
    "expand": [2, 3, 1],
    "num_experts": [6, 5, 3, 1],
    "expert_groups": [1, 1, 2, 3],
    "top_groups": [1, 1, 2],
    "shared_size": [21],
    "latent_size": [15],
    "num_groups": [2, 1, 3],
    "num_key_heads": [2, 1, 3],
    "value_dim": [9, 13],
    "kv_rank": [15, 27],
    "q_rank": [21],
    "rope_dim": [8, 4, 7, 0],
    "gate_rank": [5],
    "score_cap": [1.5, 30.0],
    "latent_norm_eps": [1e-3],
    "window": [3, 5, 2, 1],
    "sink_tokens": [2, 0, 0, 0, 1],
    "global_kv_heads": [0, 1, 0, 0, 2],
    "fraction": [1.0, 0.6, 0.3],
    "min_step": [0.0, 0.25],
    "max_step": [1.0],
    "low_freq_factor": [0.25, 1.0],
    "high_freq_factor": [2.0, 0.5],
    "beta_slow": [0.25, 1.0],
    "beta_fast": [2.0, 8.0],
    "top_k": [2, 3, 1],
    "expert_capacity": [2, 1, 3],
    "size": [13],
    "depth": [2, 0],
    "eps": [1e-5, 1e-2],
    "theta": [10.0, 10000.0],
    "original_length": [16, 64],
}
_DEFAULT_VALUES: dict[type, list[Any]] = {int: [2, 3, 4, 1], float: [0.25, 0.5], bool: [True, False], NoneType: [None]}
# A 16-bit router turns the last bit's noise into another route, which no tolerance covers.
_CHOICES = {"router_dtype": ["float32", "float64"]}


def _values(name: str, annotation: Any) -> Strategy:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _values(name, arguments[0])
    if origin in (Union, UnionType):
        return st.one_of([_values(name, argument) for argument in arguments])
    if origin is Literal:
        return st.sampled_from(_CHOICES.get(name, arguments))
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return instances(annotation)
    if annotation in (int, float) and name in _VALUES:
        return st.sampled_from(_VALUES[name])
    return st.sampled_from(_DEFAULT_VALUES[annotation]) if annotation in _DEFAULT_VALUES else st.from_type(annotation)


def instances(cls: type[BaseModel], check: Callable[[Any], None] = lambda instance: None, **fixed: Any) -> Strategy:
    """Valid instances of a spec class, with every field drawn that is not `fixed`."""

    def validated(data: dict[str, Any]) -> BaseModel | None:
        try:
            instance = cls.model_validate(data | fixed)
            check(instance)
        except ValueError:
            return None
        return instance

    fields = {name: _values(name, field.annotation) for name, field in cls.model_fields.items() if name not in fixed}

    @st.composite
    def valid(draw: st.DrawFn) -> Any:
        # `filter` gives up after three tries, which would make the kinds with many constraints rare.
        for _ in range(20):
            if (instance := validated(draw(st.fixed_dictionaries(fields)))) is not None:
                return instance
        return reject()

    return valid()


def block_specs(kind: str, width: int = WIDTH, **fixed: Any) -> Strategy:
    """Blocks of a registered kind that have a meaning at this width."""
    defaults = {name: BlockSpec.model_fields[name].default for name in COMMON_FIELDS}  # `model_specs` draws these
    if "kv_from" in BLOCK_SPECS[kind].model_fields:
        defaults["kv_from"] = None
    return instances(BLOCK_SPECS[kind], lambda block: block.check(width), **(defaults | fixed))


def _common_fields() -> Strategy:
    """Values for some of the fields that every block has, or for none."""
    some = {
        "norm_placement": st.sampled_from(get_args(NormPlacement)),
        "input_scale": st.just(0.7),
        "output_scale": st.just(1.3),
        "weight_sets": st.sampled_from([1, 1, 2]),
    }
    return st.fixed_dictionaries({}, optional=some) | st.just({})


@st.composite
def _in_parallel(draw: st.DrawFn, first: str, blocks: Mapping[str, BlockSpec]) -> list[str]:
    """The named block, and up to two others that can run beside it."""
    own = blocks[first]
    others = [
        name
        for name, block in blocks.items()
        if name != first and block.slot in ("ffn", own.slot) and block.norm_placement in (None, own.norm_placement)
    ]
    return [first, *draw(st.permutations(others))[: draw(st.integers(1, 2))]]


@st.composite
def _rules(draw: st.DrawFn, names: list[str], num_layers: int) -> Any:
    """One rule of any form; it may empty a slot."""
    name, layer = st.sampled_from([*names, None]), st.integers(-num_layers, num_layers)
    rule = draw(st.fixed_dictionaries({"use": name}) | st.fixed_dictionaries({"pattern": st.lists(name, min_size=1)}))
    period, start = draw(st.integers(1, 3)), draw(layer)
    forms: list[dict[str, Any]] = [
        {"period": period, "offset": start % period},
        {"start": start, "stop": start + period},
        {"layers": draw(st.lists(layer, max_size=3))},
        {},
    ]
    return rule | draw(st.sampled_from(forms))


@st.composite
def model_specs(
    draw: st.DrawFn, kind: str | None = None, max_layers: int = 3, fields: Mapping[str, Any] | None = None, **fixed: Any
) -> ModelSpec:
    """Language models with any mixture of blocks. One of `kind`, if given, is in use.

    `fields` are set in that block, and `fixed` in the model.
    """
    layer_counts = [max_layers, *range(max_layers, 0, -1)]
    width, num_layers = draw(st.sampled_from([WIDTH, 36])), draw(st.sampled_from(layer_counts))
    kinds = _some_kinds(draw, "mixer", [2, 2, 2, 1, 0]) + _some_kinds(draw, "ffn", [3, 2, 2, 1, 0])
    kind = kind or draw(st.sampled_from(kinds or sorted(BLOCK_SPECS)))
    given: dict[str, Mapping[str, Any]] = {name: {} for name in [kind, *kinds]}
    given[kind] = fields or {}
    blocks = {
        f"my_{name}": draw(block_specs(name, width, **(draw(_common_fields()) | dict(own))))
        for name, own in given.items()
    }

    schedule: dict[str, list[Any]] = {}
    for slot in ("mixer", "ffn"):
        if names := [name for name, block in blocks.items() if block.slot == slot]:
            overrides = draw(st.sampled_from([0, 0, 1, 2]))
            pattern = {"pattern": draw(st.permutations(names))}
            schedule[slot] = [pattern, *(draw(_rules(names, num_layers)) for _ in range(overrides))]
    # The first block takes the layers that the rules left empty, and at least one.
    first, layers = next(iter(blocks)), list(zip(*(_placed(r, num_layers) for r in schedule.values()), strict=True))
    taken = [index for index, names in enumerate(layers) if (first,) in names or not any(names)]
    schedule[blocks[first].slot].append({"use": first, "layers": taken or [0]})
    if draw(st.booleans()):
        schedule[blocks[first].slot].append({"use": draw(_in_parallel(first, blocks)), "layers": (taken or [0])[::2]})
    if draw(st.sampled_from([True, True, False])):
        _share_keys_and_values(draw, blocks, schedule.get("mixer", []), num_layers)
    data: dict[str, Any] = {
        "vocab_size": 29,
        "hidden_size": width,
        "num_layers": num_layers,
        "blocks": blocks,
        "schedule": schedule,
    }

    used = [placed.block for placed in load_spec(data).placements]
    if any(block.reads_prefix for block in used):
        data["prefix_lm"] = draw(st.sampled_from([True, True, False]))
    if any(block.spout_size(width) for block in used):
        data["spout"] = draw(instances(SpoutSpec) | st.none())
    data["norm"] = draw(instances(NormSpec))
    data["learned_positions"] = draw(st.sampled_from([MAX_TOKENS + 1, None]))
    head: dict[str, Strategy] = {
        "tied": st.booleans(),
        "projection": st.sampled_from(["silu", None]),
        "logit_bias": st.booleans(),
    }
    head |= {"logit_divisor": st.sampled_from([1.0, 3.0]), "logit_softcap": st.sampled_from([None, 2.0])}
    data["head"] = draw(st.fixed_dictionaries(head))
    data["embedding_scale"], data["residual_scale"] = draw(st.sampled_from([(1.0, 1.0), (1.5, 0.6)]))
    return load_spec(data | fixed)


def _share_keys_and_values(draw: st.DrawFn, blocks: dict[str, BlockSpec], rules: list[Any], num_layers: int) -> None:
    """If a layer before the last has attention, add a block that reads its keys and values to a later layer."""
    mixers = _placed(rules, num_layers)
    placed = ((layer, name) for layer, names in enumerate(mixers[:-1]) for name in names)
    if source := next(((layer, name) for layer, name in placed if isinstance(blocks[name], AttentionSpec)), None):
        layer, name = source
        own = {"kv_from": name, "output_gate": draw(st.booleans()), "sink_logits": draw(st.booleans())}
        blocks["my_reader"] = blocks[name].bare().model_copy(update=own)
        later = draw(st.integers(layer + 1, num_layers - 1))
        others = () if name in mixers[later] else mixers[later]  # the source cannot stay beside its reader
        rules.append({"use": [*others, "my_reader"], "layers": [later]})


def _some_kinds(draw: st.DrawFn, slot: str, counts: list[int]) -> list[str]:
    kinds = [kind for kind in sorted(BLOCK_SPECS) if BLOCK_SPECS[kind].slot == slot]
    return draw(st.permutations(kinds))[: draw(st.sampled_from(counts))]


def _placed(rules: list[Any], num_layers: int) -> list[Names]:
    return resolve([Rule.model_validate(rule) for rule in rules], num_layers)


@st.composite
def masks(draw: st.DrawFn, rows: int, length: int, paddings: Sequence[str] = _PADDINGS) -> torch.Tensor:
    """Boolean [rows, length], each row padded its own way and with at least one real token."""
    mask = torch.zeros(rows, length, dtype=torch.bool)
    for row in mask:
        count, padding = length - draw(st.integers(0, length - 1)), draw(st.sampled_from(paddings))
        if padding == "holes":
            row[draw(st.permutations(range(length)))[:count]] = True
        else:
            row[{"left": slice(-count, None), "right": slice(count), "none": slice(None)}[padding]] = True
    return mask


def splits(length: int, first: int = 1) -> Strategy:
    """Slices that cover `length` columns in order, the first of them at least `first` long."""
    cuts = st.sets(st.integers(max(first, 1), length), min_size=1, max_size=4)
    return cuts.map(lambda cuts: [slice(*ends) for ends in pairwise(sorted({0, *cuts, length}))])


@dataclass
class ModelInputs:
    """A model's inputs, by the names of its arguments."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    token_type_ids: torch.Tensor | None = None
    spout: torch.Tensor | None = None

    @property
    def prefix_end(self) -> int:
        """The columns that must be given in one call."""
        columns = [] if self.token_type_ids is None else self.token_type_ids.nonzero()[:, 1].tolist()
        return max(columns, default=-1) + 1

    @property
    def entries(self) -> int:
        """The smallest `max_length` that holds the batch."""
        return int(self.attention_mask.sum(1).max()) + (self.spout is not None)

    def inputs(self, columns: slice = slice(0, None)) -> dict[str, Any]:
        """Keyword arguments for a run of columns. The spout goes with the first."""
        data = {name: value[:, columns] for name, value in vars(self).items() if value is not None and name != "spout"}
        return data | ({"spout": self.spout} if self.spout is not None and not columns.start else {})

    def alone(self, row: int) -> dict[str, Any]:
        """Keyword arguments for one row, without its pads."""
        real = self.attention_mask[row]
        data = {name: value[[row]] for name, value in self.inputs().items() if name != "attention_mask"}
        return {name: value if name == "spout" else value[:, real] for name, value in data.items()}


@st.composite
def batches(
    draw: st.DrawFn, spec: ModelSpec, max_rows: int = 3, max_length: int = 9, paddings: Sequence[str] = _PADDINGS
) -> ModelInputs:
    """Padded inputs for `spec`, with a prefix in each row and a spout where it takes them."""
    rows, length = (draw(st.sampled_from(range(most, 0, -1))) for most in (max_rows, max_length))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    mask = draw(masks(rows, length, paddings))
    batch = ModelInputs(torch.randint(spec.vocab_size, (rows, length), generator=generator), mask)
    if spec.prefix_lm and draw(st.sampled_from([True, True, False])):
        ends = torch.randint(length + 1, (rows, 1), generator=generator)
        batch.token_type_ids = (torch.arange(length) < ends).long()
        if draw(st.booleans()):  # a prefix need not be one run
            batch.token_type_ids *= torch.randint(2, (rows, length), generator=generator)
    if spec.spout and draw(st.sampled_from([True, True, False])):
        batch.spout = torch.randn(rows, spec.spout.size, generator=generator)
    return batch
