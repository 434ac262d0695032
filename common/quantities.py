"""Numbers that users write with a unit, such as 7M parameters, 512 MiB or 32k tokens."""

import re

_UNITS = {"k": 1e3, "m": 1e6, "b": 1e9, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}

LENGTH_PATTERN = r"^[0-9]{1,9}[kKM]$"


def parse_length(value: object) -> object:
    """A text such as `32k` or `1M` as a number of tokens, where k is 1,024. Any other value is returned."""
    if isinstance(value, str) and re.fullmatch(LENGTH_PATTERN, value):
        return int(value[:-1]) * (2**20 if value[-1] == "M" else 2**10)
    return value


def parse_quantity(value: object) -> object:
    """A text with a unit as a float. Any other text raises ValueError, and a value that is no text is returned."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", value.lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f"should be a number, or one with a unit such as 200k, 7M, 3B or 512 MiB, not {value!r:.60}")
    return float(match[1]) * _UNITS[match[2]]
