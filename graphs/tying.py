"""Layers that share weights hold the same modules. A state dict lists those once, under the first layer's names."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from blockloom.specs import ModelSpec

from .layers import Residual


def tie_weights(model: nn.Module, spec: ModelSpec, residuals: Sequence[Residual]) -> None:
    """Give each layer the modules of the first with the same weights. The `Residual`s stay distinct, for hooks."""
    blocks: dict[tuple[str, int], nn.Module] = {}
    norm_owners: dict[tuple[str, int], Residual] = {}
    for placed, residual in zip(spec.placements, residuals, strict=True):
        for branch, block in zip(placed.branches, residual.branches, strict=True):
            model.set_submodule(branch.path, blocks.setdefault((branch.name, branch.weight_set), block))
        first = placed.branches[0]
        owner = norm_owners.setdefault((first.name, first.weight_set), residual)
        residual.norm, residual.post_norm = owner.norm, owner.post_norm
    model.register_state_dict_post_hook(_drop_repeats)
    model.register_load_state_dict_pre_hook(_restore_repeats)


def _repeated_tensors(model: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    """Each further name of a shared tensor, with its first name."""
    first_paths: dict[nn.Module, str] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if (first := first_paths.setdefault(module, path)) != path:
            for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                yield f"{prefix}{path}.{name}", f"{prefix}{first}.{name}"


def _drop_repeats(model: nn.Module, tensors: dict[str, Tensor], prefix: str, *_: object) -> None:
    for repeat, _first in _repeated_tensors(model, prefix):
        tensors.pop(repeat, None)


def _restore_repeats(model: nn.Module, tensors: dict[str, Tensor], prefix: str, *_: object) -> None:
    """torch loads a module once for each of its names, and would miss the tensors under all but the first."""
    for repeat, first in _repeated_tensors(model, prefix):
        if first in tensors:
            tensors[repeat] = tensors[first]
