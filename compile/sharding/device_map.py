"""Device maps: whole layers on the several devices of one process."""

import re
from collections.abc import Mapping

import torch

from blockloom.common.errors import BackendError, InputError
from blockloom.graphs.devices import Device, free_memory, resolve_device
from blockloom.graphs.model import Model
from blockloom.specs import ModelSpec
from blockloom.specs.schedule import layer_range
from blockloom.specs.sharding.plan import balance, device_map_problem, fill, parse_bytes, units

DeviceMap = Device | Mapping[str, Device]
MaxMemory = Mapping[Device, int | str]

# transformers' names for our units. The final norm belongs to the head.
_ALIASES = dict.fromkeys(("embed_tokens", "embeddings", "wte", "wpe"), "embedding")
_ALIASES |= dict.fromkeys(("lm_head", "final_layernorm", "norm", "norm_f", "ln_f"), "head")


def place_units(model: Model, device_map: DeviceMap, max_memory: MaxMemory | None) -> dict[str, torch.device]:
    """The device of each of a skeleton's units."""
    if device_map in ("balanced", "balanced_low_0", "sequential"):  # transformers' other strategies
        raise InputError(f'there is no device map {device_map!r}: use "auto", and steer it with max_memory')
    if device_map == "auto":
        devices = _automatic(model, max_memory)
    else:
        devices = _explicit(model.spec, device_map if isinstance(device_map, Mapping) else {"": device_map})
    if problem := device_map_problem(model.spec, devices):
        raise InputError(f"{problem}: write a device_map that keeps them together, or use tensor_parallel")
    return devices


def _device(name: Device) -> torch.device:
    device = resolve_device(int(name) if isinstance(name, str) and name.isdecimal() else name)
    if device.type == "meta":
        raise InputError("a device map cannot name meta, which holds no weights")
    return device


def _automatic(model: Model, max_memory: MaxMemory | None) -> dict[str, torch.device]:
    """Fill the same share of each accelerator, so each has memory left for its cache. A CPU takes only the overflow."""
    if max_memory is None:
        devices = list(map(_device, range(torch.accelerator.device_count()))) or [torch.device("cpu")]
        capacities = {device: min(free_memory(device), 2.0**60) for device in devices}
    elif isinstance(max_memory, Mapping) and max_memory:
        capacities = {_device(name): parse_bytes(f"max_memory[{name!r}]", size) for name, size in max_memory.items()}
    else:
        raise InputError(f'max_memory maps devices to sizes, such as {{0: "70GiB"}}, and is not {max_memory!r}')
    weights = model.unit_bytes()
    devices = sorted(capacities, key=lambda device: device.type == "cpu")
    accelerators = [capacities[device] for device in devices if device.type != "cpu"]
    held: list[dict[str, int]] | None
    if accelerators and fill(weights, accelerators):
        held = balance(weights, accelerators)
    else:
        held = fill(weights, [capacities[device] for device in devices])
    if held is None:
        raise BackendError(
            f"{model.spec.name} needs {sum(weights.values()) / 2**30:,.1f} GiB, in whole layers of up to "
            f"{max(weights.values()) / 2**30:,.1f}, but {', '.join(map(str, devices))} can take "
            f'{sum(capacities.values()) / 2**30:,.1f}; try quantisation, or more max_memory, as for "cpu"'
        )
    return {unit: device for device, own in zip(devices, held, strict=False) for unit in own}


def _explicit(spec: ModelSpec, device_map: Mapping[str, Device]) -> dict[str, torch.device]:
    """A key that names fewer units wins over one that names more."""
    chosen: dict[str, tuple[str, torch.device]] = {}  # for each unit, the key that placed it, and where
    named = {key: _units_named(spec, key) for key in device_map}
    for key in sorted(named, key=lambda key: -len(named[key])):
        device = _device(device_map[key])
        for unit in named[key]:
            other_key, other_device = chosen.get(unit, (key, device))
            if other_device != device and len(named[other_key]) == len(named[key]):
                raise InputError(f"device_map: {other_key!r} and {key!r} put {unit} on different devices")
            chosen[unit] = key, device
    if missing := [unit for unit in units(spec) if unit not in chosen]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise InputError(f'device_map has no device for {", ".join(missing[:3])}{more}; the key "" takes all the rest')
    return {unit: chosen[unit][1] for unit in units(spec)}


def _units_named(spec: ModelSpec, key: str) -> list[str]:
    name = re.sub(r"^(model|backbone|transformer)\.", "", str(key))
    if not name:
        return units(spec)
    if (name := _ALIASES.get(name, name)) in ("embedding", "head"):
        return [name]
    stem, dot, text = name.partition(".")
    if stem in ("layers", "h") and (layers := layer_range(text, spec.num_layers) if dot else range(spec.num_layers)):
        return [f"layers.{index}" for index in layers]
    raise InputError(
        f"device_map: {key!r} names no part of {spec.name}; there are embedding, head, layers.0 to "
        f'layers.{spec.num_layers - 1}, ranges such as layers.0-{spec.num_layers - 1}, and "" for all the rest'
    )
