"""From a spec to a model with memory behind it: a skeleton on the meta device, allocated, then filled."""

from collections.abc import Callable
from itertools import chain

import psutil
import torch
from torch import nn

from blockloom.blocks import Linear
from blockloom.specs import ModelSpec
from blockloom.specs.cost import dtype_name
from blockloom.specs.errors import BackendError, InputError

from .model import Model

Dtype = torch.dtype | str
Device = torch.device | str | int
Prepare = Callable[[Model], None]
"""Changes a skeleton before it gets memory, as quantisation does."""


def resolve_dtype(dtype: Dtype) -> torch.dtype:
    resolved: torch.dtype = getattr(torch, dtype_name(dtype))
    return resolved


def resolve_device(device: Device | None) -> torch.device:
    """The device, if this machine has it. None is the CPU."""
    try:
        resolved = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError):
        raise InputError(f"{device!r} is not a device; try cpu or cuda") from None
    if resolved.type not in ("cpu", "meta"):
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None or found.type != resolved.type or (resolved.index or 0) >= torch.accelerator.device_count():
            raise BackendError(f"torch {torch.__version__} finds no {resolved} device on this machine; try cpu")
    return resolved


def require_memory(what: str, size: int, device: torch.device, advice: str) -> None:
    """Refuse an allocation that the device cannot hold, since the system would kill the process without a word."""
    if device.type == "cpu":
        free = psutil.virtual_memory().available + psutil.swap_memory().free
    elif device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        return
    if size > free:
        raise BackendError(f"{what} needs {size / 2**30:,.1f} GiB, but {device} has {free / 2**30:,.1f} free; {advice}")


def skeleton(spec: ModelSpec, dtype: Dtype) -> Model:
    """The model on the meta device: every shape and dtype, and no memory."""
    with torch.device("meta"):
        return Model(spec).to(resolve_dtype(dtype))


def allocate(model: Model, device: Device | None) -> Model:
    """Give a skeleton memory. Every tensor gets its fresh value, except those of the `Linear` maps."""
    device = resolve_device(device)
    size = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
    require_memory(model.spec.name, size, device, "try a 16-bit dtype, int8 quantisation or a smaller spec")
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(module, name, nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty)
    for module in reversed(list(model.modules())):  # children first, so that a parent has the last word
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return model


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
