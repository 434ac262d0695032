"""Checks of the arguments of public calls."""

from typing import SupportsIndex, cast

from .errors import InputError
from .quantities import parse_length

Length = int | str
"""A number of tokens, or a text such as `32k`."""


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuse an argument that is not a whole number of at least `minimum`."""
    is_whole = isinstance(value, int) or hasattr(value, "__index__")  # Dynamo can trace only the first test
    if isinstance(value, bool) or not is_whole or value < minimum:  # type: ignore[operator]
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def as_length(name: str, value: Length, minimum: int = 1) -> int:
    """The number of tokens that an argument gives, which must be at least `minimum`."""
    count = parse_length(value)
    if isinstance(count, str):
        raise InputError(f"{name} must be a whole number, or a text such as '32k', not {value!r:.60}")
    require_count(name, count, minimum)
    return int(cast(SupportsIndex, count))
