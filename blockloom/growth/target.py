"""The spec to grow into, and which layer of the source each of its layers continues."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise

from blockloom.common.errors import InputError, SpecError
from blockloom.specs import ModelSpec, load_spec
from blockloom.specs.block import known_kinds, spec_class
from blockloom.specs.kinds.feed_forward import FeedForwardSpec
from blockloom.specs.loading import SpecSource
from blockloom.specs.model import SLOTS, LayerSpec

from .pairing import layer_pairing

Origins = list[int | None]
"""For each layer of the grown model, its layer in the source, or None if it is new."""

_WHOLE_SPEC = {name for name, field in ModelSpec.model_fields.items() if field.is_required()}


def plan(
    source: ModelSpec, changes: SpecSource | None, append: Mapping[str, int] | None, layers: Sequence[int | None] | None
) -> tuple[ModelSpec, Origins]:
    spec = _changed(source, changes)
    if spec.hidden_size != source.hidden_size:
        raise SpecError(f"hidden_size must stay {source.hidden_size}: at {spec.hidden_size}, no weight could be kept")
    if spec.vocab_size < source.vocab_size:
        raise SpecError(f"vocab_size must be at least {source.vocab_size}: the source's tokenizer may give any such id")
    origins = _align(source, spec) if layers is None else _checked(layers, source, spec)
    if not isinstance(append, Mapping | None):
        raise InputError(f"append maps block names or kinds to numbers of layers, as in {{'ext': 2}}, not {append!r}")
    for name, count in (append or {}).items():
        spec = _appended(spec, name, count)
    return spec, origins + [None] * (spec.num_layers - len(origins))


def _changed(source: ModelSpec, changes: SpecSource | None) -> ModelSpec:
    if changes is None:
        return source
    if isinstance(changes, Mapping):
        is_whole_spec = changes.keys() >= _WHOLE_SPEC or "model_type" in changes or "extends" in changes
        if not is_whole_spec:
            return source.replace(changes)
    return load_spec(changes)


def _appended(spec: ModelSpec, wanted: str, count: int) -> ModelSpec:
    """`count` more layers like the last, but with the wanted block in its slot."""
    if type(count) is not int or count < 1:
        raise InputError(f"append: the number of {wanted} layers must be a whole number from 1, not {count!r}")
    of_kind = (name for name, block in reversed(spec.blocks.items()) if block.kind == wanted)
    name = wanted if wanted in spec.blocks else next(of_kind, wanted)
    data = spec.to_dict()
    if name in spec.blocks:
        kind = type(spec.blocks[name])
    elif name in known_kinds():
        kind = spec_class(name)
        data["blocks"][name] = {"kind": name}
        if issubclass(kind, FeedForwardSpec):
            data["blocks"][name]["intermediate_size"] = 4 * spec.hidden_size
    else:
        known = ", ".join(dict.fromkeys([*spec.blocks, *known_kinds()]))
        raise InputError(f"append: {wanted!r} is neither a block nor a kind; those are: {known}")
    for slot in SLOTS:
        names = [name] if slot == kind.slot else spec.layers[-1].names_in(slot)
        own = [_with_own_weights(data["blocks"], each) for each in names]
        use = own if len(own) > 1 else next(iter(own), None)
        rules = [rule.counted_from_start(spec.num_layers) for rule in getattr(spec.schedule, slot)]  # or -1 would move
        data["schedule"][slot] = [*(rule.model_dump() for rule in rules), {"use": use, "start": spec.num_layers}]
    return load_spec(data | {"num_layers": spec.num_layers + count})


def _with_own_weights(blocks: dict[str, dict[str, object]], name: str) -> str:
    """The name of a block like this one whose layers share no weights. If there is none, it is added to `blocks`."""
    if not blocks[name].get("weight_sets"):
        return name
    unshared, name = {key: value for key, value in blocks[name].items() if key != "weight_sets"}, f"{name}_own"
    while blocks.setdefault(name, unshared) != unshared:
        name += "_"
    return name


def _checked(layers: Sequence[int | None], source: ModelSpec, spec: ModelSpec) -> Origins:
    if not isinstance(layers, Sequence) or len(layers) != spec.num_layers:
        raise InputError(
            f"layers must list one entry for each of the {spec.num_layers} layers, not counting any appended"
        )
    count, used = source.num_layers, [layer for layer in layers if layer is not None]
    if any(type(layer) is not int or not -count <= layer < count for layer in used):
        raise InputError(f"layers: each entry is a layer of the source, from 0 to {count - 1}, or new")
    if any(first % count >= second % count for first, second in pairwise(used)):
        raise InputError("layers: the source's layers must stay in order, each at most once")
    return [None if layer is None else layer % count for layer in layers]


def _align(source: ModelSpec, spec: ModelSpec) -> Origins:
    """Pair every layer of the shallower model with one of the deeper, in order, so that the most is kept.

    Among equal pairings, the layers that are left over come last.
    """

    pair_blocks = layer_pairing(source, spec)

    @cache
    def layer_score(old: LayerSpec, new: LayerSpec) -> float:
        return sum(kept for _, kept in pair_blocks(old, new).values())

    paired, spare = min(spec.num_layers, source.num_layers), abs(spec.num_layers - source.num_layers)

    def pair(index: int, skipped: int) -> tuple[int, int]:
        """The old and the new layer of pair `index`, after `skipped` layers of the deeper model were left over."""
        return (index, index + skipped) if spec.num_layers >= source.num_layers else (index + skipped, index)

    # Dynamic programming: best[index][skipped] is the most that the pairs from `index` on can score.
    best = [[0.0] * (spare + 2) for _ in range(paired + 1)]

    def score_if_paired(index: int, skipped: int) -> float:
        old, new = pair(index, skipped)
        return layer_score(source.layers[old], spec.layers[new]) + best[index + 1][skipped]

    for index in reversed(range(paired)):
        for skipped in reversed(range(spare + 1)):
            best[index][skipped] = max(score_if_paired(index, skipped), best[index][skipped + 1])

    origins: Origins = [None] * spec.num_layers
    skipped = 0
    for index in range(paired):
        while score_if_paired(index, skipped) < best[index][skipped]:
            skipped += 1
        old, new = pair(index, skipped)
        origins[new] = old
    return origins
