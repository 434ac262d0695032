"""Checks that a saved model will load, and will compute what the model in memory does."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from types import MethodType

import torch
from torch import Tensor, nn

from blockloom.common.errors import InputError
from blockloom.specs import BlockSpec

from ..building import skeleton
from ..model import Model
from ..modules import formats_of, linear_layers
from .stored import TensorToWrite

_TRAINING_ONLY = {"std", "dropout", "router_jitter", "balance_loss_weight", "z_loss_weight"}
_SHOWN = 5


def require_matches_spec(model: Model) -> None:
    """A checkpoint holds only the spec and the tensors, so any other change to the model would be lost."""
    tensors = model.state_dict()
    if any(tensor.is_meta for tensor in tensors.values()):
        raise InputError("a model on the meta device has no weights to save")
    if model.shard.ranks > 1:
        raise InputError(f"with {model.shard} a rank holds only its part of the model: load it whole to save it")
    expected = _expected(model, torch.float32)
    problems = [*_changed_modules(model, expected), *_changed_tensors(tensors, expected.state_dict())]
    if not problems:
        return
    if len(problems) > _SHOWN:
        problems[_SHOWN:] = [f"and {len(problems) - _SHOWN} more"]
    if any("lora_" in name for name in tensors):
        advice = "Merge the adapters into the weights first, with peft's `merge_and_unload()`."
    else:
        advice = "Undo the change, or build a model from a spec that describes it (see `grow`)."
    title = f"the model no longer matches its spec, {model.spec.name}, so its checkpoint would not load as it is now:"
    raise InputError("\n  ".join([title, *problems]) + f"\n{advice}")


def checkpoint_dtype(model: Model) -> torch.dtype:
    """The dtype in which the checkpoint loads: the model's, or a wider one if some layers were cast to that."""
    expected = _expected(model, model.dtype).state_dict()
    cast = {tensor.dtype for name, tensor in model.state_dict().items() if tensor.dtype != expected[name].dtype}
    return reduce(torch.promote_types, cast, model.dtype)


def checked(tensor: TensorToWrite) -> TensorToWrite:
    """The tensor, with its pieces cast to its dtype as they are written. An overflow raises an error."""
    return replace(tensor, pieces=(cast_checked(piece, tensor.dtype, tensor.name) for piece in tensor.pieces))


def cast_checked(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """`values` in `dtype`, unless one is too large for it. In float16, an infinity is taken for an earlier overflow."""
    result = values.to(dtype)
    if dtype != values.dtype or dtype == torch.float16:
        overflowed = result.isinf() if dtype == torch.float16 else result.isinf() & values.isfinite()
        if overflowed.any():
            raise InputError(
                f"{name} overflows {str(dtype).removeprefix('torch.')}: it holds {values[overflowed].abs().max():g}, "
                f"and the largest number of that dtype is {torch.finfo(dtype).max:g}; use a dtype with more range"
            )
    return result


def _expected(model: Model, dtype: torch.dtype) -> Model:
    """The skeleton that a load would fill."""
    expected = skeleton(model.spec, dtype)
    formats = formats_of(model)
    for name, linear in linear_layers(expected).items():
        if name in formats:
            linear.use_format(formats[name])
    return expected


def _changed_modules(model: Model, expected: Model) -> Iterator[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, wanted in expected.named_modules(remove_duplicate=False):
        module = modules.get(name)
        if not name:  # the model itself may be a subclass, and may hold helpers that it never calls
            continue
        if module is None:
            yield f"{name} is missing"
        elif not isinstance(module, type(wanted)) or type(module).forward is not type(wanted).forward:
            kind = f"{type(module).__module__}.{type(module).__name__}"
            yield f"{name} is a {kind}, where the spec has Blockloom's {type(wanted).__name__}"
        elif _has_patched_forward(module) and not _has_patched_forward(wanted):
            yield f"{name}.forward was replaced"
        else:
            added = dict(module.named_children()).keys() - dict(wanted.named_children()).keys()
            yield from (f"{name}.{child} is not in the spec" for child in sorted(added))
            yield from _changed_settings(name, module, wanted)


def _has_patched_forward(module: nn.Module) -> bool:
    """A patch that was undone by assigning the original method again does not count."""
    return "forward" in vars(module) and module.forward != MethodType(type(module).forward, module)


def _changed_settings(name: str, module: nn.Module, wanted: nn.Module) -> Iterator[str]:
    """A block's spec, and numbers such as a norm's `eps`. Other packages' blocks may keep state in such numbers."""
    is_built_in = type(wanted).__module__.startswith("blockloom.")
    for key, value in vars(wanted).items():
        actual = getattr(module, key, None)
        if isinstance(value, BlockSpec) and isinstance(actual, BlockSpec):
            pairs = {f"{key}.{field}": (getattr(actual, field, None), setting) for field, setting in value}
        elif is_built_in and isinstance(value, float | str):
            pairs = {key: (actual, value)}
        else:
            continue
        for path, (found, described) in pairs.items():
            if found != described and path.rpartition(".")[2] not in _TRAINING_ONLY:
                yield f"{name}.{path} is {found!r}, where the spec has {described!r}"


def _changed_tensors(tensors: dict[str, Tensor], expected: dict[str, Tensor]) -> Iterator[str]:
    for name, wanted in expected.items():
        if name not in tensors:
            yield f"{name} is missing"
        elif tensors[name].shape != wanted.shape:
            yield f"{name} has the shape {list(tensors[name].shape)}, where the spec has {list(wanted.shape)}"
        elif tensors[name].is_floating_point() != wanted.is_floating_point():
            yield f"{name} is {tensors[name].dtype}, where the spec has {wanted.dtype}"
    yield from (f"{name} is not in the spec" for name in tensors if name not in expected)
