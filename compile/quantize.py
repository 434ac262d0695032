"""Weight-only int8: which matrices get it, and applying it to a skeleton or to a copy of a built model."""

import copy
from collections.abc import Iterator

from torch import Tensor, nn

from blockloom.blocks import Linear
from blockloom.blocks.torch_internals import forward_hook_options, forward_hooks
from blockloom.common.errors import InputError
from blockloom.graphs.devices import require_memories
from blockloom.graphs.model import Model
from blockloom.specs.sharding.precision import Quantize as Quantize
from blockloom.specs.sharding.precision import int8_choices


def _targets(model: Model, quantize: Quantize) -> Iterator[Linear]:
    choices = int8_choices(model.spec, quantize)
    parts: list[tuple[str, nn.Module]] = [("embedding", model.embedding), ("head", model.head)]
    branches = zip(model.spec.branches, model.branches, strict=True)
    parts += [(f"blocks.{branch.name}", block) for branch, block in branches if branch.owns_weights]
    for name, part in parts:
        if choices[name]:
            yield from (m for m in part.modules() if isinstance(m, Linear) and not m.precise and m.scale is None)


def prepare_skeleton(model: Model, quantize: Quantize) -> None:
    """Make the chosen matrices int8 before they are filled, so that their full-size form never exists."""
    for linear in _targets(model, quantize):
        linear.use_int8()


def inference_copy(model: Model, quantize: Quantize) -> Model:
    """A copy of the model's modules, in eval mode. It shares the hooks, and every tensor that it doesn't quantise."""
    if any(hasattr(module, "enable_adapters") for module in model.modules()):  # a copy would miss peft's switches
        raise InputError("the model holds peft's adapters: merge them first, with `merge_and_unload()`")
    if len(model.residuals) != len(model.spec.placements):
        counts = f"{len(model.residuals)} blocks, but its spec has {len(model.spec.placements)}"
        raise InputError(f"the model has {counts}: to change a design, use `grow`")
    kept = [value for name, value in vars(model).items() if not name.startswith("_")]  # its spec, tokenizer and so on
    for module in model.modules():
        kept += [*forward_hooks(module), *forward_hook_options(module)]
    shared: dict[int, object] = {id(value): value for value in kept}
    shared |= {id(buffer): buffer.detach() for buffer in model.buffers()}
    shared |= {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    for module in model.modules():  # such as the weight that pruning computes, which could not be copied
        shared |= {id(value): value.detach() for value in vars(module).values() if isinstance(value, Tensor)}
    result = copy.deepcopy(model, shared).eval()
    targets = list(_targets(result, quantize))
    if any("weight" not in dict(linear.named_parameters()) for linear in targets):
        raise InputError(
            "a pruned or parametrised weight cannot be quantised: make it permanent first, with torch's `remove`"
        )
    sizes = ((linear.weight.device, linear.weight.numel()) for linear in targets)
    require_memories("an int8 copy of the weights", sizes, "quantise while loading instead")
    for linear in targets:
        values = linear.values()
        linear.use_int8()
        linear.assign(values)
    return result
