"""Which matrices are quantised and how, and applying that to a skeleton or to a copy of a built model."""

import copy

from torch import Tensor, nn

from blockloom.blocks import Linear
from blockloom.blocks.torch_internals import forward_hook_options, forward_hooks
from blockloom.blocks.weight_formats import FORMATS, WeightFormat
from blockloom.common.errors import InputError
from blockloom.graphs.devices import require_memories
from blockloom.graphs.model import Model
from blockloom.graphs.modules import linear_layers
from blockloom.specs.sharding.precision import Quantize as Quantize
from blockloom.specs.sharding.precision import chosen_layouts
from blockloom.specs.weight_formats import fitting


def targets(model: Model, quantize: Quantize) -> dict[Linear, WeightFormat]:
    """The layers that are still to be quantised, with their formats."""
    layouts = chosen_layouts(model.spec, quantize)
    parts: list[tuple[str, nn.Module]] = [("embedding", model.embedding), ("head", model.head)]
    branches = zip(model.spec.branches, model.branches, strict=True)
    parts += [(f"blocks.{branch.name}", block) for branch, block in branches if branch.owns_weights]
    chosen = {}
    for name, part in parts:
        for linear in linear_layers(part).values():
            if (wanted := layouts[name]) is None or linear.precise:
                continue
            layout = fitting(wanted, linear.shape[-1])
            if linear.format is None:
                chosen[linear] = FORMATS[layout.name]
            elif linear.format.layout.per_byte < layout.per_byte:
                raise InputError(
                    f"{name} is {linear.format.name} already, and rounding twice loses quality: "
                    f"make {layout.name} from weights that are not quantised"
                )
    return chosen


def prepare_skeleton(model: Model, quantize: Quantize) -> None:
    """Give the chosen matrices their formats before they are filled, so that their full-size form never exists."""
    for linear, format in targets(model, quantize).items():
        linear.use_format(format)


def require_plain_structure(model: Model) -> None:
    """Refuse a model whose modules are no longer those that its spec describes."""
    if any(hasattr(module, "enable_adapters") for module in model.modules()):  # a copy would miss peft's switches
        raise InputError("the model holds peft's adapters: merge them first, with `merge_and_unload()`")
    if len(model.residuals) != len(model.spec.placements):
        counts = f"{len(model.residuals)} blocks, but its spec has {len(model.spec.placements)}"
        raise InputError(f"the model has {counts}: to change a design, use `grow`")


def inference_copy(model: Model, quantize: Quantize) -> Model:
    """A copy of the model's modules, in eval mode. It shares the hooks, and every tensor that it doesn't quantise."""
    require_plain_structure(model)
    kept = [value for name, value in vars(model).items() if not name.startswith("_")]  # its spec, tokenizer and so on
    for module in model.modules():
        kept += [*forward_hooks(module), *forward_hook_options(module)]
    shared: dict[int, object] = {id(value): value for value in kept}
    shared |= {id(buffer): buffer.detach() for buffer in model.buffers()}
    shared |= {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    for module in model.modules():  # such as the weight that pruning computes, which could not be copied
        shared |= {id(value): value.detach() for value in vars(module).values() if isinstance(value, Tensor)}
    result = copy.deepcopy(model, shared).eval()
    chosen = targets(result, quantize)
    if any("weight" not in dict(linear.named_parameters()) for linear in chosen):
        raise InputError(
            "a pruned or parametrised weight cannot be quantised: make it permanent first, with torch's `remove`"
        )
    sizes = ((linear.weight.device, format.layout.bytes(linear.shape)) for linear, format in chosen.items())
    require_memories("a quantised copy of the weights", sizes, "quantise while loading instead")
    for linear, format in chosen.items():
        round_to_nearest(linear, format)
    return result


def round_to_nearest(linear: Linear, format: WeightFormat) -> None:
    values = linear.values()
    linear.use_format(format)
    linear.assign(values)
