"""From a spec to a model with memory behind it: a skeleton on the meta device, allocated, then filled."""

from collections.abc import Callable

import torch
from torch import nn

from blockloom.blocks import Linear
from blockloom.blocks.linear import empty_weight
from blockloom.specs import ModelSpec

from .devices import Device, Dtype, require_memory, resolve_device, resolve_dtype, tensor_bytes
from .model import Model

Prepare = Callable[[Model], None]
"""Changes a skeleton before it gets memory, as quantisation does."""


def skeleton(spec: ModelSpec, dtype: Dtype) -> Model:
    """The model on the meta device: every shape and dtype, and no memory."""
    with torch.device("meta"):
        return Model(spec).to(resolve_dtype(dtype))


def allocate(model: Model, device: Device | None) -> Model:
    """Give a skeleton memory. Every tensor gets its fresh value, except those of the `Linear` maps."""
    device = resolve_device(device)
    require_memory(
        model.spec.name, tensor_bytes(model), device, "try a 16-bit dtype, int8 quantisation or a smaller spec"
    )
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            empty = empty_weight(tensor.shape, tensor.dtype, device)
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(module, name, nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty)
    reset_parameters(model)
    return model


def reset_parameters(model: Model) -> None:
    for module in reversed(list(model.modules())):  # children first, so that a parent has the last word
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()


def build(
    spec: ModelSpec,
    seed: int | None = 0,
    dtype: Dtype = torch.float32,
    device: Device | None = None,
    prepare: Prepare | None = None,
) -> Model:
    """A model with fresh weights, in eval mode. With a seed, torch's own random state is left as it was."""
    model, device = skeleton(spec, dtype), resolve_device(device)
    if prepare:
        prepare(model)
    if device.type == "meta":
        return model.eval()
    accelerators = [] if device.type == "cpu" else range(torch.accelerator.device_count())
    with torch.random.fork_rng(accelerators, enabled=seed is not None):
        if seed is not None:
            (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
        for module in allocate(model, device).modules():
            if isinstance(module, Linear):
                module.draw(spec.init_std)
    return model.eval()
