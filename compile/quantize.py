"""Weight-only int8: which matrices get it, and applying it to a skeleton or to a copy of a built model."""

import copy
from collections.abc import Iterator, Mapping

from torch import nn

from blockloom.blocks import Linear
from blockloom.graphs.devices import require_memory
from blockloom.graphs.model import Model
from blockloom.specs import BLOCK_SPECS, ModelSpec
from blockloom.specs.errors import InputError

Quantize = str | Mapping[str, str | None] | None
"""`"int8"`, `"int8-all"`, or overrides of `"int8"` by block name or kind, `embedding` or `head`: `{"ssm": "int8"}`."""

_ENDS = ("embedding", "head")


def _choices(spec: ModelSpec, quantize: Quantize) -> dict[str, bool]:
    """Whether each named block, the embedding and the head are quantised."""
    if not isinstance(quantize, Mapping) and quantize not in (None, "int8", "int8-all"):
        raise InputError(f"quantize must be int8, int8-all or a mapping from blocks to int8 or none, not {quantize!r}")
    overrides = quantize if isinstance(quantize, Mapping) else {}
    for key, value in overrides.items():
        if key not in (*spec.blocks, *BLOCK_SPECS, *_ENDS):
            raise InputError(f"quantize: {key!r} is no block kind, nor one of: {', '.join([*spec.blocks, *_ENDS])}")
        if value not in ("int8", "none", None):
            raise InputError(f"quantize: {key} must be int8 or none, not {value!r}")

    def chosen(default: bool, *keys: str) -> bool:
        override = [overrides[key] == "int8" for key in keys if key in overrides]
        return quantize is not None and (override[0] if override else default or quantize == "int8-all")

    shared = _ENDS if spec.head.tied else ()  # one matrix serves both ends
    blocks = {name: chosen(block.quantize_by_default, name, block.kind) for name, block in spec.blocks.items()}
    return {f"blocks.{name}": value for name, value in blocks.items()} | {e: chosen(True, e, *shared) for e in _ENDS}


def _targets(model: Model, quantize: Quantize) -> Iterator[Linear]:
    choices = _choices(model.spec, quantize)
    parts: list[tuple[str, nn.Module]] = [("embedding", model.embedding), ("head", model.head)]
    parts += [
        (f"blocks.{p.name}", residual) for p, residual in zip(model.spec.placements, model.residuals, strict=True)
    ]
    for name, part in parts:
        if choices[name]:
            yield from (m for m in part.modules() if isinstance(m, Linear) and not m.precise and m.scale is None)


def prepare_skeleton(model: Model, quantize: Quantize) -> None:
    """Make the chosen matrices int8 before they are filled, so that their full-size form never exists."""
    for linear in _targets(model, quantize):
        linear.use_int8()


def inference_copy(model: Model, quantize: Quantize) -> Model:
    """The model in eval mode, as new modules that share its tensors' memory, except those that they quantise."""
    shared: dict[int, object] = {id(model.spec): model.spec} | {
        id(buffer): buffer.detach() for buffer in model.buffers()
    }
    shared |= {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    twin = copy.deepcopy(model, shared).eval()
    targets = list(_targets(twin, quantize))
    size = sum(linear.weight.numel() for linear in targets)
    require_memory("an int8 copy of the weights", size, model.device, "quantise while loading instead")
    for linear in targets:
        values = linear.values()
        linear.use_int8()
        linear.assign(values)
    return twin
