"""What a traced graph assumed, in a form that another process can check without importing Dynamo.

Dynamo lists every Python value that it looked at, each as an expression over the function's arguments, `L`, and its
globals, `G`. We keep a description of each value. A graph applies wherever all the descriptions are the same, and
Dynamo's conditions on shapes hold.
"""

import functools
import importlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType

import torch
from torch import Tensor, nn

from blockloom.blocks import torch_internals

Locals = Mapping[str, object]

_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device}


@dataclass(frozen=True)
class Guards:
    """`fixed` and `varying` map expressions to descriptions of their values."""

    fixed: dict[str, str]  # code, and whatever is in the first argument, a module: checked once for each module
    varying: dict[str, str]  # the other arguments and global settings: checked at every call
    shapes: list[str]  # expressions that must be true, at every call

    @classmethod
    def of(cls, trace: torch_internals.Trace, function: Callable[..., object], local: Locals) -> "Guards":
        module = f"L[{next(iter(local))!r}]"
        fixed: dict[str, object] = {}
        varying: dict[str, object] = {}
        for expression, value in zip(trace.guarded, evaluator(trace.guarded, function)(local), strict=True):
            is_code = callable(value) or isinstance(value, ModuleType)
            (fixed if is_code or module in expression else varying)[expression] = value
        described = [dict(zip(group, describe_all(group.values()), strict=True)) for group in (fixed, varying)]
        return cls(described[0], described[1], trace.shape_conditions)


class GuardCheck:
    def __init__(self, guards: Guards, function: Callable[..., object]) -> None:
        self._fixed = evaluator(guards.fixed, function), list(guards.fixed.values())
        self._varying = evaluator(guards.varying, function), list(guards.varying.values())
        self._shapes = evaluator(guards.shapes, function)

    def fits_module(self, local: Locals) -> bool:
        return _agrees(*self._fixed, local)

    def fits_call(self, local: Locals) -> bool:
        """Only for a module that fits."""
        try:
            return _agrees(*self._varying, local) and all(self._shapes(local))
        except (AttributeError, IndexError):  # the trace saw a view, and this tensor has another base or none
            return False


def _agrees(evaluate: Callable[[Locals], Sequence[object]], expected: list[str], local: Locals) -> bool:
    try:
        return describe_all(evaluate(local)) == expected
    except (AttributeError, LookupError, TypeError, ImportError):  # something that the trace read is not there
        return False


def evaluator(expressions: Iterable[str], function: Callable[..., object]) -> Callable[[Locals], list[object]]:
    """A function from the arguments of `function`, by name, to the values of these expressions."""
    names = {"G": _Globals(function), "math": math, "torch": torch}
    evaluate: Callable[[Locals], list[object]] = eval(f"lambda L: [{', '.join(expressions)}]", names)
    return evaluate


class _Globals:
    """A function's globals, with the other modules that Dynamo adds to them."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._own = function.__globals__

    def __getitem__(self, name: str) -> object:
        return _aliased_module(name) or self._own[name]


@functools.cache
def _aliased_module(alias: str) -> ModuleType | None:
    name = torch_internals.module_behind(alias)
    return None if name is None else importlib.import_module(name)


def describe_all(values: Iterable[object]) -> list[str]:
    """A tensor's description says where it first occurs, since a graph takes the same tensor only once."""
    first: dict[int, int] = {}
    return [
        f"tensor {first.setdefault(id(value), index)} {value.dtype} {value.device} {value.ndim} {type(value)}"
        if isinstance(value, Tensor)
        else _describe(value)
        for index, value in enumerate(values)
    ]


def _describe(value: object) -> str:
    """An object that holds others is described without them, since Dynamo lists each one that it read."""
    kind: type = type(value)
    if kind in _PLAIN:
        return repr(value)
    if isinstance(value, tuple | list):
        return f"{kind} {describe_all(value)}"
    if isinstance(value, Mapping):  # Python adds keys such as `__slotnames__` to a class as it goes
        return f"{kind} {[key for key in value if not str(key).startswith('__')]}"
    if isinstance(value, set | frozenset):
        return f"{kind} {sorted(map(_describe, value))}"
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type):
        return _describe_class(value)
    if isinstance(value, nn.Module):
        return f"{_describe_class(kind)} {sorted(name for name, own in vars(value).items() if callable(own))}"
    if isinstance(value, MethodType):
        return _describe(value.__func__)
    if isinstance(value, FunctionType):  # by its code's own name too, since a wrapper may copy the other names
        return f"{value.__module__}.{value.__qualname__} {value.__code__.co_qualname}"
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, *value.keywords.items()))
    if kind.__module__.startswith("blockloom."):
        return _describe_class(kind)
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{kind} {value.__qualname__}"
    return repr(value)  # if that holds an address, no other process will match it


@functools.cache
def _describe_class(kind: type) -> str:
    """With the methods of our own classes, since Dynamo assumes that nobody replaces those."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("blockloom.")]
    methods = [_describe(own) for base in ours for own in vars(base).values() if isinstance(own, FunctionType)]
    return f"{kind} {methods}"
