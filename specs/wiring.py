"""How the blocks of a design are wired, in the words and marks that `inspect` and its picture show."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from string import ascii_letters

from .layers import Branch
from .problems import clip, printable

_LETTERS = ascii_letters.swapcase()  # capitals first


def weight_set_letters(branches: Sequence[Branch]) -> dict[tuple[int, str], str]:
    """By layer and name, a letter for the weights of each block that shares them. After 52 sets, letters repeat."""
    shared = {branch.name for branch in branches if not branch.owns_weights}
    return {(b.layer, b.name): _LETTERS[b.weight_set % len(_LETTERS)] for b in branches if b.name in shared}


def wiring_notes(branches: Sequence[Branch]) -> dict[str, str]:
    """By name, a short note on each block that is not wired in the default way."""
    uses: dict[str, list[Branch]] = defaultdict(list)
    for branch in branches:
        uses[branch.name].append(branch)
    slots: dict[int, list[str]] = defaultdict(list)
    for branch in branches:
        slots[branch.placement].append(branch.name)
    notes = {name: "; ".join(_remarks(own, slots)) for name, own in uses.items()}
    return {name: printable(clip(note, 120)) for name, note in notes.items() if note}


def _remarks(uses: Sequence[Branch], slots: dict[int, list[str]]) -> Iterator[str]:
    name, block = uses[0].name, uses[0].block
    beside = Counter(other for use in uses for other in slots[use.placement] if other != name)
    for other, count in beside.items():
        yield f"beside {other}" if count == len(uses) else f"beside {other} in {count} of {len(uses)} uses"
    if (sets := sum(use.owns_weights for use in uses)) < len(uses):
        yield f"{sets} sets of weights" if sets > 1 else "1 set of weights"
    if block.kv_source is not None:
        yield f"keys and values from {block.kv_source}"
    if block.norm_placement:
        yield f"{block.norm_placement} norm"
