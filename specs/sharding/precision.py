"""Which parts of a model get quantised weights. It decides their size, so a plan must know it too."""

from collections.abc import Mapping

from blockloom.common.errors import InputError

from ..block import BLOCK_SPECS
from ..model import ModelSpec
from ..weight_formats import INT8, LAYOUTS, WeightLayout

Quantize = str | Mapping[str, str | None] | None
"""A recipe, or exceptions to one by block name or kind, `embedding` or `head`: `{"*": "int4", "ssm": None}`."""

# Each recipe's format for most of the model, for the head, and for the blocks that are sensitive to rounding.
RECIPES = {
    "int8": ("int8", "int8", None),
    "int8-all": ("int8", "int8", "int8"),
    "int4": ("int4", "int8", "int8"),
    "int4-all": ("int4", "int4", "int4"),
}
BASE = "*"  # in a mapping, the key of the recipe
_ENDS = ("embedding", "head")


def chosen_layouts(spec: ModelSpec, quantize: Quantize) -> dict[str, WeightLayout | None]:
    """The layout of each named block, the embedding and the head; None for those that are not quantised."""
    overrides = dict(quantize) if isinstance(quantize, Mapping) else {}
    recipe = overrides.pop(BASE, INT8.name) if isinstance(quantize, Mapping) else quantize
    if recipe not in (None, *RECIPES):
        raise InputError(
            f"quantize must be {', '.join(RECIPES)}, or a mapping from blocks to int8, int4 or none, not {recipe!r}"
        )
    for key, value in overrides.items():
        if key not in (*spec.blocks, *BLOCK_SPECS, *_ENDS):
            raise InputError(f"quantize: {key!r} is no block kind, nor one of: {', '.join([*spec.blocks, *_ENDS])}")
        if value not in (*LAYOUTS, "none", None):
            raise InputError(f"quantize: {key} must be int8, int4 or none, not {value!r}")
    usual, head, sensitive = RECIPES.get(str(recipe), (None, None, None))

    def chosen(default: str | None, *keys: str) -> WeightLayout | None:
        return LAYOUTS.get(next((overrides[key] for key in keys if key in overrides), default) or "none")

    layouts = {
        f"blocks.{name}": chosen(usual if block.quantize_by_default else sensitive, name, block.kind)
        for name, block in spec.blocks.items()
    }
    if spec.head.tied:  # one matrix serves both ends
        return layouts | dict.fromkeys(_ENDS, chosen(head, *_ENDS))
    return layouts | {"embedding": chosen(usual, "embedding"), "head": chosen(head, "head")}
