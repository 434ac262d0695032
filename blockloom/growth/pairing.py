"""Which block of a source layer each block of a grown layer continues."""

from collections.abc import Callable
from functools import cache

from blockloom.specs import BlockSpec, LayerSpec, ModelSpec

from .registry import find_conversion

_RENAMED_PENALTY = 2**-14  # so small that names only break ties

LayerPairs = dict[int, tuple[int, float]]
"""From a position in the new layer's `names` to one in the old layer's, with how much is kept, from 0 to 1."""


def layer_pairing(source: ModelSpec, spec: ModelSpec) -> Callable[[LayerSpec, LayerSpec], LayerPairs]:
    """A function that pairs the blocks of a layer of `source` with those of a layer of `spec`, best matches first."""

    @cache
    def score(old: BlockSpec, new: BlockSpec, renamed: bool) -> float:
        if old.slot != new.slot or (conversion := find_conversion(old, new, source)) is None:
            return 0
        if conversion.changes:
            return 0.25 if conversion.calibrated else 0.5
        return 1 - _RENAMED_PENALTY if renamed and old == new else 1

    @cache
    def pair(old: LayerSpec, new: LayerSpec) -> LayerPairs:
        scores = {
            (here, there): score(source.blocks[old_name], spec.blocks[name], old_name != name)
            for here, name in enumerate(new.names)
            for there, old_name in enumerate(old.names)
        }
        pairs: LayerPairs = {}
        for (here, there), kept in sorted(scores.items(), key=lambda item: -item[1]):
            if kept and here not in pairs and all(there != taken for taken, _ in pairs.values()):
                pairs[here] = there, kept
        return pairs

    return pair
