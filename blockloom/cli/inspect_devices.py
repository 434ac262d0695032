"""`blockloom inspect --devices`: what each device would hold, in every layout that the model allows."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from blockloom.common.arguments import require_count
from blockloom.specs import ModelSpec
from blockloom.specs.sharding import Shard
from blockloom.specs.sharding.plan import (
    DeviceUsage,
    balance,
    device_map_problem,
    device_usage,
    parse_bytes,
    weight_bytes,
)
from blockloom.specs.sharding.precision import Quantize
from blockloom.specs.sharding.shard import MAX_RANKS

from .output import plain, print_table, size

Devices = Annotated[int | None, Option(min=1, max=MAX_RANKS, help="Show what each of this many devices would hold.")]
DeviceMemory = Annotated[str | None, Option(help="Each device's memory, such as 80GiB, for the longest context.")]


def device_report(
    spec: ModelSpec,
    devices: int | None,
    device_memory: str | int | None,
    context: int = 4096,
    batch_size: int = 1,
    dtype: str = "bfloat16",
    quantize: Quantize = None,
) -> dict[str, Any]:
    """Plain data, for `print_device_report` or as JSON. Without a number of devices, there is one."""
    devices = 1 if devices is None else devices
    for name, count in (("devices", devices), ("context", context), ("batch_size", batch_size)):
        require_count(name, count)
    memory = None if device_memory is None else parse_bytes("--device-memory", device_memory)

    def held(shard: Shard, weights: dict[str, int]) -> DeviceUsage:
        return device_usage(spec, shard, weights, memory, context, batch_size, dtype)

    layouts, refused = [], []
    for experts in (n for n in range(1, devices + 1) if devices % n == 0 and (n == 1 or spec.has_experts)):
        shard = Shard(devices // experts, experts)
        sizes = {"--tensor-parallel": shard.tensor_parallel, "--expert-parallel": experts}
        options = " ".join(f"{option} {count}" for option, count in sizes.items() if count > 1)
        if problem := shard.problem(spec):
            refused.append({"options": options, "problem": problem})
        else:  # every rank holds the same amount
            layouts.append(_layout(options, [held(shard, weight_bytes(spec, shard, dtype, quantize))] * devices))
    if devices > 1:
        spread = balance(weight_bytes(spec, Shard(), dtype, quantize), [1] * devices)
        if problem := device_map_problem(spec, {unit: index for index, own in enumerate(spread) for unit in own}):
            refused.append({"options": "--device-map auto", "problem": problem})
        else:
            layouts.append(_layout("--device-map auto", [held(Shard(), weights) for weights in spread]))
    return {"devices": devices, "device_memory": memory, "layouts": layouts, "refused": refused}


def _layout(options: str, usages: list[DeviceUsage]) -> dict[str, Any]:
    limits = [each.longest_context for each in usages if each.longest_context is not None]
    return {"options": options, "longest_context": min(limits, default=None), "devices": list(map(asdict, usages))}


def print_device_report(report: dict[str, Any]) -> None:
    memory, rows = report["device_memory"], []
    for layout in report["layouts"]:
        by_layer = layout["options"].startswith("--device-map")
        fullest = (max(each[key] for each in layout["devices"]) for key in ("weight_bytes", "cache_bytes"))
        longest = _context(layout["longest_context"], memory)
        rows.append(
            (layout["options"] or "one device", "fullest" if by_layer else "each", *map(size, fullest), longest)
        )
        for index, each in enumerate(layout["devices"] if by_layer else ()):
            sizes = size(each["weight_bytes"]), size(each["cache_bytes"])
            rows.append((f"  {_units(each['units'])}", index, *sizes, _context(each["longest_context"], memory)))
    print()
    header = "layout", "device", "weights", "cache", "" if memory is None else f"longest context in {size(memory)}"
    print_table(rows, header, right=range(1, 5))
    for layout in report["refused"]:
        print(plain(f"Not {layout['options']}: {layout['problem']}."))
    print("\nActivations and the runtime need room too.")


def _context(longest: int | None, memory: int | None) -> str:
    if memory is None:
        return ""
    if longest is None:
        return "no limit"
    return f"{longest:,}" if longest else "does not fit"


def _units(units: list[str]) -> str:
    """The parts of the model on one device, as `--device-map` spells them."""
    layers = [unit.removeprefix("layers.") for unit in units if unit.startswith("layers.")]
    names = []
    if "embedding" in units:
        names.append("embedding")
    if layers:
        names.append(f"layers.{layers[0]}-{layers[-1]}" if len(layers) > 1 else f"layers.{layers[0]}")
    if "head" in units:
        names.append("head")
    return ", ".join(names) or "nothing"
