"""What all specs share: the frozen base class, the field types and their limits."""

from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from blockloom.common.quantities import LENGTH_PATTERN, parse_length

MAX_LAYERS = 4096
MAX_BLOCKS = 2 * MAX_LAYERS
MAX_PARALLEL = 8
MAX_SIZE = 2**26


def _length(value: object) -> object:
    length = parse_length(value)
    if isinstance(length, str) and length[:1].isdecimal() and length[-1].isalpha():
        raise ValueError(f"should be a whole number, alone or with k or M as in 32k, not {length!r:.60}")
    return length


Size = Annotated[int, Field(strict=True, gt=0, le=MAX_SIZE)]
Length = Annotated[Size, BeforeValidator(_length, Size | Annotated[str, Field(pattern=LENGTH_PATTERN)])]
Index = Annotated[int, Field(strict=True, ge=0, le=MAX_SIZE)]
LengthOrZero = Annotated[Index, BeforeValidator(_length, Index | Annotated[str, Field(pattern=LENGTH_PATTERN)])]
LayerIndex = Annotated[int, Field(strict=True, ge=-MAX_SIZE, le=MAX_SIZE)]  # -1 is the last layer
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
Weight = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Rate = Annotated[float, Field(strict=True, ge=0, lt=1)]
Text = Annotated[str, Field(max_length=MAX_SIZE)]  # with a bound, pydantic also refuses lone surrogates
Flag = Annotated[bool, Field(strict=True)]
Activation = Literal["silu", "relu", "relu2", "gelu", "gelu_tanh", "quick_gelu", "tanh"]
NormPlacement = Literal["pre", "post_branch", "post", "sandwich"]
DtypeName = Literal["float64", "float32", "bfloat16", "float16"]

DTYPE_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int64": 8}

_V = TypeVar("_V")


class Frozen(BaseModel):
    """An immutable, hashable model that refuses unknown keys. Attribute docstrings describe its fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)


class FrozenDict(dict[str, _V]):
    """A dict that can be hashed, copied and pickled, but not changed."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a spec is frozen: use spec.replace({...}) for a changed copy")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def omitted_at(default: object) -> Any:
    """A field that `to_dict` leaves out while it has its default, so that specs which don't use it stay as stored."""
    return Field(default=default, exclude_if=lambda value: value == default)


def linear_size(inputs: int, outputs: int, bias: bool = False) -> int:
    """The parameters of a linear layer."""
    return outputs * inputs + (outputs if bias else 0)
