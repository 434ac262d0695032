"""Sharing a kernel's work among threads that run at different speeds, as on a shared host or on unlike cores.

Every part of a launch owns the same number of *items*, and does them in order. Then it helps the next part, from that
one's last item backwards, until the two meet. So a thread knows which item will probably come next, and can prefetch
for it. An item's result must not depend on who does it.

A kernel gets its `claims` from the argument `runtime.CLAIMS`. They hold two counts for each part: its items that are
taken, and the threads that have left it. The second to leave sets both to zero, so that the launch can be replayed.
"""

from llvmlite import ir

from .simd import I64, INT, Pointer, divide_up, kernel, offset, primitive
from .target import CLAIM_WORDS, LANES

NO_ITEM = -1


@primitive(INT, None)
def increment(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    """Add one atomically, and return the old value."""
    return builder.atomic_rmw("add", counter, I64(1), "acq_rel")


@kernel
def blocks_per_part(count: int, block: int, parts: int) -> int:
    """The blocks that cover the largest `share(count, LANES, part, parts)`. A smaller share may end in an empty one."""
    return divide_up(divide_up(count, LANES * parts) * LANES, block)


@kernel
def next_item(claims: Pointer, part: int, parts: int, items: int, previous: int) -> int:
    """The item to do after `previous`. NO_ITEM comes before the first and after the last.

    Part `p` owns those from `p * items` on.
    """
    helped = (part + 1) % parts
    if previous == NO_ITEM or previous // items == part:
        if _take(claims, part, items):
            return part * items if previous == NO_ITEM else previous + 1
        previous = (helped + 1) * items
    return previous - 1 if _take(claims, helped, items) else NO_ITEM


@kernel
def _take(claims: Pointer, owner: int, items: int) -> bool:
    counts = offset(claims, owner * CLAIM_WORDS)
    if increment(counts) < items:
        return True
    if increment(offset(counts, 1)) == 1:
        counts[0] = counts[1] = 0
    return False
