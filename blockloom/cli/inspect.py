"""The commands that show specs: `inspect` and `schema`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blockloom.common.errors import InputError
from blockloom.common.files import write_file
from blockloom.common.hub import fetch
from blockloom.common.reading import read_bytes
from blockloom.specs import Cost, ModelSpec, estimate, load_spec
from blockloom.specs.cost import dtype_name
from blockloom.specs.drawing import draw
from blockloom.specs.formats import FORMATS, format_problem
from blockloom.specs.loading import CONFIG, MANIFEST, is_checkpoint, read_description
from blockloom.specs.problems import printable
from blockloom.specs.schema import json_schema
from blockloom.specs.wiring import weight_set_letters, wiring_notes

from . import options
from .inspect_devices import DeviceMemory, Devices, device_report, print_device_report
from .output import note, print_json, print_table, size

_LAYERS_PER_LINE = 32


def inspect(
    sources: Annotated[list[str], Argument(help="Presets, spec files, checkpoint folders or hub ids, to compare.")],
    context: Annotated[int, Option(parser=options.length, max=2**40, help="Tokens in each row of the cache.")] = 4096,
    batch_size: Annotated[int, Option(max=2**40, help="Rows in the cache.")] = 1,
    dtype: Annotated[str, Option(help="The dtype of the weights, keys and values.")] = "bfloat16",
    svg: Annotated[Path | None, Option(metavar="FILE", help="Draw the schedules in this .svg file.")] = None,
    devices: Devices = None,
    device_memory: DeviceMemory = None,
    quantize: options.Quantise = None,
    revision: options.Revision = None,
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's layer schedule, what it costs and which formats it fits, or several models side by side."""
    if svg and svg.suffix.lower() != ".svg":  # `--svg a.yaml b.yaml` must not overwrite a spec
        raise InputError(f"--svg takes the file to write, which ends in .svg, not {svg}")
    overrides, dtype = options.overrides(sets), dtype_name(dtype)
    specs = [load_spec(source, revision=revision).replace(overrides) for source in sources]
    costs = [estimate(spec, context, batch_size, dtype, options.quantization(quantize)) for spec in specs]
    for source in sources:
        if not quantize and _is_quantized(source, revision):
            note(f"{source} holds quantised weights, but is counted in {dtype}: give its recipe with --quantize")
    names = [spec.name for spec in specs]
    titles = names if len(set(names)) == len(names) else sources
    layouts = [
        device_report(spec, devices, device_memory, context, batch_size, dtype, options.quantization(quantize))
        for spec in (specs if devices or device_memory else ())
    ]
    if svg:
        write_file(svg, draw(specs, titles), _is_drawing)
        note(f"Wrote {svg}")
    if as_json:
        settings = {"context": context, "batch_size": batch_size, "dtype": dtype}
        results = [_as_data(spec, settings, cost) for spec, cost in zip(specs, costs, strict=True)]
        for result, layout in zip(results, layouts, strict=False):
            result["devices"] = layout
        print_json(results if len(results) > 1 else results[0])
        return

    for spec, title in zip(specs, titles, strict=True):
        sizes = f"{spec.num_layers} layers, hidden size {spec.hidden_size:,}, vocabulary {spec.vocab_size:,}"
        print(f"{printable(title)}: {sizes}\n")
        _print_schedule(spec)
    _print_costs(specs, titles, costs, context, batch_size, f"{quantize} and {dtype}" if quantize else dtype)
    _print_formats(specs, titles)
    for title, layout in zip(titles, layouts, strict=False):
        if len(specs) > 1:
            print(f"\n{printable(title)}:")
        print_device_report(layout)


def schema(as_json: options.Json = True) -> None:
    """Print the JSON Schema of specs, with which editors complete and check them."""
    print_json(json_schema())


def _is_quantized(source: str, revision: str | None) -> bool:
    if not is_checkpoint(source):
        return False
    return bool(read_description(fetch(source, [MANIFEST, CONFIG], revision), source).data.get("weight_formats"))


def _is_drawing(path: Path) -> bool:
    """Whether `draw` made the file, which labels each cell with its layer. An image editor rewrites the opening tag."""
    content = read_bytes(path, 2**20)
    return content.startswith(b'<svg xmlns="http://www.w3.org/2000/svg" width=') and b"><title>layer 0: " in content


def _as_data(spec: ModelSpec, settings: dict[str, Any], cost: Cost) -> dict[str, Any]:
    layers = [{"mixer": layer.mixer_name, "ffn": layer.ffn_name} for layer in spec.layers]
    data = {"name": spec.name} | settings | asdict(cost)
    problems = {format: format_problem(spec, format) for format in FORMATS}
    data["formats"] = {format: {"fits": problem is None, "problem": problem} for format, problem in problems.items()}
    return data | {"layers": layers, "spec": spec.to_dict()}


def _print_formats(specs: Sequence[ModelSpec], titles: Sequence[str]) -> None:
    print()
    for spec, title in zip(specs, titles, strict=True):
        fitting = [format for format in FORMATS if format_problem(spec, format) is None]
        print(f"{printable(title)} can be saved as: {', '.join(fitting)}")


def _print_costs(
    specs: Sequence[ModelSpec],
    titles: Sequence[str],
    costs: Sequence[Cost],
    context: int,
    batch_size: int,
    weights: str,
) -> None:
    """A column for each spec."""
    rows = [
        ("parameters", *(f"{cost.parameters:,}" for cost in costs), ""),
        ("active parameters", *(f"{cost.active_parameters:,}" for cost in costs), "for one token"),
        ("weights", *(size(cost.weight_bytes) for cost in costs), f"in {weights}"),
        ("KV cache", *(size(cost.kv_cache_bytes) for cost in costs), f"for {batch_size} × {context:,} tokens"),
        ("recurrent state", *(size(cost.state_bytes) for cost in costs), "at any length"),
        ("FLOPs", *(f"{cost.flops_per_token:,}" for cost in costs), f"for one token after {context:,}"),
    ]
    several = len(specs) > 1
    if several:
        counts = [Counter(branch.block.kind for branch in spec.branches) for spec in specs]
        kinds = dict.fromkeys(spec.blocks[name].kind for spec in specs for name in spec.uses)
        rows = [(kind, *(str(count[kind] or "-") for count in counts), "layers") for kind in kinds] + rows
    print_table(rows, ("", *titles, "") if several else (), right=range(1, len(specs) + 1))


def _print_schedule(spec: ModelSpec) -> None:
    """A line for each block, with a mark under each layer that holds it."""
    letters, notes = weight_set_letters(spec.branches), wiring_notes(spec.branches)
    for start in range(0, spec.num_layers, _LAYERS_PER_LINE):
        layers = range(start, min(start + _LAYERS_PER_LINE, spec.num_layers))
        rows = []
        for name in spec.uses:
            marks = "".join(letters.get((at, name), "#") if name in spec.layers[at].names else "." for at in layers)
            if marks.strip("."):
                block, grouped = spec.blocks[name], " ".join(marks[at : at + 8] for at in range(0, len(marks), 8))
                rows.append((name, block.kind, grouped, f"{block.parameters(spec.hidden_size):,}", notes.get(name, "")))
        ruler = " ".join(f"{index:<8}" for index in layers[::8]).rstrip()
        print_table(rows, ("block", "kind", ruler, "parameters each", "wiring" if notes else ""), right=[3])
        print()
