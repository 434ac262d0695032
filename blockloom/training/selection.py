"""Choosing the parts of a model that are trained."""

from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from blockloom.common.errors import InputError
from blockloom.graphs.model import Model
from blockloom.specs.schedule import layer_range


def train_only(model: Model, names: Sequence[str], changed: Sequence[int] | None = None) -> None:
    """Freeze all but the named parts. A block comes with its norm, and with the position table that it adds.

    `changed` are the indices in `model.residuals` of the blocks that differ from a teacher's.
    """
    modules = [module for name in names for module in _named(model, name, changed)]
    chosen = {parameter for module in modules for parameter in module.parameters()}
    if not all(parameter.is_floating_point() for parameter in chosen):
        raise InputError("quantised weights cannot be trained: start from a model that is not quantised")
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in chosen)


def _named(model: Model, name: str, changed: Sequence[int] | None) -> Sequence[nn.Module]:
    """A block's own name comes before any other meaning."""
    spec, residuals = model.spec, model.residuals
    meanings: dict[str, list[nn.Module]] = {
        "embedding": [module for module in (model.embedding, model.positions) if module is not None],
        "head": [model.head, model.embedding] if spec.head.tied else [model.head],
    }
    by_kind: dict[str, list[nn.Module]] = defaultdict(list)
    by_name: dict[str, list[nn.Module]] = defaultdict(list)
    for branch, block in zip(spec.branches, model.branches, strict=True):
        module = residuals[branch.placement] if branch.position is None else block  # in parallel, without the norm
        by_kind[branch.block.kind].append(module)
        by_name[branch.name].append(module)
    meanings |= by_kind | by_name
    if name in meanings:
        return meanings[name]
    if name == "changed":
        if changed is None:
            raise InputError("only: 'changed' means the blocks that differ from a teacher's, and there is no teacher")
        if not changed:
            raise InputError("only: no block of the student differs from the teacher's")
        return [residuals[index] for index in changed]
    if layers := layer_range(name, spec.num_layers):
        return [model.layers[index] for index in layers]
    raise InputError(
        f"only: {spec.name} has no {name!r}; it has {', '.join(meanings)} and layers 0-{spec.num_layers - 1}"
    )
