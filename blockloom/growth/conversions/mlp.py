"""From one dense MLP to another: the same, wider or narrower."""

from types import EllipsisType

from einops import rearrange
from torch import Tensor

from blockloom.blocks.mlp import FeedForward
from blockloom.blocks.ops import upcast
from blockloom.specs import BlockSpec, ModelSpec
from blockloom.specs.kinds import RoutedSpec
from blockloom.specs.kinds.feed_forward import ACTIVATION_FIELDS, FeedForwardSpec

from ..comparing import differences
from ..fitting import fit_linear, inputs_of
from ..registry import Conversion, register_conversion


@register_conversion("mlp", "mlp")
@register_conversion("mlp", "ext")
@register_conversion("ext", "mlp")
@register_conversion("ext", "ext")
def dense_to_dense(old: FeedForwardSpec, new: FeedForwardSpec, model: ModelSpec) -> Conversion | None:
    before, after = old.intermediate_size, new.intermediate_size
    if old.gated != new.gated:
        return None
    if after >= before:
        return Conversion(_copy_dense, f"widened from {before}" if after > before else "", mlp_changes(old, new))
    changes = [f"intermediate_size was {before} and is {after}", *mlp_changes(old, new)]
    return Conversion(_keep_most_used_units, f"the {after} most used of {before} units", changes, calibrated=True)


def _copy_dense(source: FeedForward, target: FeedForward, inputs: None) -> None:
    copy_mlp(source, target)


def _keep_most_used_units(source: FeedForward, target: FeedForward, inputs: Tensor) -> None:
    """Keep the units that add most to the output. Then refit `down`, so that they stand in for the others."""
    hidden = inputs_of(source.down, source, inputs)
    contribution = hidden.square().mean((0, 1)) * source.down.weight.square().sum(0)
    kept = contribution.topk(target.spec.intermediate_size).indices.sort().values
    _by_unit(target, target.up.weight).copy_(_by_unit(source, source.up.weight)[kept])
    target.down.weight.copy_(source.down.weight[:, kept])
    if source.up.bias is not None and target.up.bias is not None:
        _by_unit(target, target.up.bias).copy_(_by_unit(source, source.up.bias)[kept])
    if source.down.bias is not None and target.down.bias is not None:
        target.down.bias.copy_(source.down.bias)
    fit_linear(target.down, inputs_of(target.down, target, inputs), source.down(hidden))


def _by_unit(mlp: FeedForward, rows: Tensor) -> Tensor:
    """A view of the weight or bias of `up` with the hidden units first. A gated MLP has two rows for each unit."""
    return rearrange(rows, "(part unit) ... -> unit part ...", unit=mlp.spec.intermediate_size)


def copy_mlp(
    source: FeedForward,
    target: FeedForward,
    factor: float = 1,
    source_expert: int | EllipsisType = ...,
    target_expert: int | EllipsisType = ...,
) -> None:
    """Make `target`, or one expert of it, compute `factor` times what `source`, or one expert of it, computes.

    Any extra hidden units keep their fresh input weights, and get zero output weights.
    """
    size = source.spec.intermediate_size
    _by_unit(target, target.up.weight[target_expert])[:size] = _by_unit(source, source.up.values(source_expert))
    down = target.down.weight[target_expert]
    down[:, :size] = upcast(source.down.values(source_expert)) * factor
    down[:, size:] = 0
    if source.up.bias is not None and target.up.bias is not None:
        _by_unit(target, target.up.bias[target_expert])[:size] = _by_unit(source, source.up.bias[source_expert])
    if source.down.bias is not None and target.down.bias is not None:
        target.down.bias[target_expert] = upcast(source.down.bias[source_expert]) * factor


def can_hold(new: FeedForwardSpec, old: FeedForwardSpec) -> bool:
    """Whether `copy_mlp` can copy the old MLP into the new one."""
    return new.gated == old.gated and new.intermediate_size >= old.intermediate_size


def mlp_changes(old: FeedForwardSpec, new: FeedForwardSpec) -> list[str]:
    """Why such a copy computes something else. A new bias starts at zero, and so changes nothing."""
    fields = (*ACTIVATION_FIELDS, "bias") if old.bias else ACTIVATION_FIELDS
    return differences({name: getattr(old, name) for name in fields}, {name: getattr(new, name) for name in fields})


def advice(old: BlockSpec, new: BlockSpec) -> str:
    """For the report on a dropped dense block: what would have let its weights be kept."""
    if not isinstance(old, FeedForwardSpec) or not isinstance(new, FeedForwardSpec) or isinstance(old, RoutedSpec):
        return ""
    needs = f"activation: {old.activation}, gated: {old.gated}, bias: {old.bias}".lower()
    if isinstance(new, RoutedSpec):
        needs += f" and an intermediate_size of at least {old.intermediate_size}"
    return f"; to keep it, its successor needs {needs}"
