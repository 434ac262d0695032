"""Keys and values that later layers read from an earlier one.

Only the earlier layer, the *source*, has state. A *reader* gets the source's tensors as its own state. Some calls
attend over tensors that the cache does not keep: in training, and when several tokens pass through a window's ring.
Then the source leaves those tensors in the context's `record`, and its readers take them from there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from blockloom.blocks import Context, Record
from blockloom.specs.layers import Placement

_V = TypeVar("_V")


def with_borrowed(placed: Placement, states: Sequence[Mapping[str, _V]]) -> dict[str, _V]:
    """A slot's state, with the tensors that its readers borrow. `states` has the state of every slot."""
    state = dict(states[placed.branches[0].placement])
    for branch in placed.branches:
        if (source := branch.kv_source) is not None:
            state.update(branch.slot_state(source.own_state(states[source.placement])))
    return state


def with_new_record(context: Context) -> Context:
    """A context whose keys and values a source can replace, while those of the earlier layers' contexts stay.

    Gradient checkpointing runs those layers again, and each must then find what it found the first time.
    """
    record = Record(context.record.attentions, context.record.routings)
    record.shared_kv = dict(context.record.shared_kv)
    return replace(context, record=record)
