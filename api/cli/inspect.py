"""The commands that only read specs: `inspect` and `schema`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from blockloom.specs import ModelSpec, estimate, load_spec
from blockloom.specs.cost import dtype_name
from blockloom.specs.model import SLOTS
from blockloom.specs.schema import json_schema

from . import options
from .output import plain, print_json, print_table, size

_LAYERS_PER_LINE = 32


def inspect(
    source: options.Source,
    context: Annotated[int, Option(help="Tokens in each row of the cache.")] = 4096,
    batch_size: Annotated[int, Option(help="Rows in the cache.")] = 1,
    dtype: Annotated[str, Option(help="The dtype of the weights, keys and values.")] = "bfloat16",
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's layer schedule and what it costs."""
    spec = load_spec(source).replace(options.overrides(sets))
    cost = estimate(spec, context, batch_size, dtype)
    if as_json:
        layers = [{"mixer": layer.mixer_name, "ffn": layer.ffn_name} for layer in spec.layers]
        settings = {"name": spec.name, "context": context, "batch_size": batch_size, "dtype": dtype_name(dtype)}
        print_json(settings | asdict(cost) | {"layers": layers, "spec": spec.to_dict()})
        return

    print(
        plain(
            f"{spec.name}: {spec.num_layers} layers, hidden size {spec.hidden_size:,}, vocabulary {spec.vocab_size:,}\n"
        )
    )
    _print_schedule(spec)
    rows = f"{batch_size} × {context:,} tokens"
    print_table(
        [
            ("parameters", f"{cost.parameters:,}", f"{size(cost.weight_bytes)} in {dtype_name(dtype)}"),
            ("active parameters", f"{cost.active_parameters:,}", "for one token"),
            ("KV cache", size(cost.kv_cache_bytes), f"for {rows}"),
            ("recurrent state", size(cost.state_bytes), "at any length"),
            ("FLOPs", f"{cost.flops_per_token:,}", f"for one token after {context:,}"),
        ],
        right=[1],
    )


def schema(as_json: options.Json = True) -> None:
    """Print the JSON Schema of specs, with which editors complete and check them."""
    print_json(json_schema())


def _print_schedule(spec: ModelSpec) -> None:
    """A line for each block, with a mark under each layer that holds it."""
    blocks = {placed.name: placed.block for slot in SLOTS for placed in spec.placements if placed.slot == slot}
    for start in range(0, spec.num_layers, _LAYERS_PER_LINE):
        layers = spec.layers[start : start + _LAYERS_PER_LINE]
        rows = []
        for name, block in blocks.items():
            marks = "".join("#" if name in (layer.mixer_name, layer.ffn_name) else "." for layer in layers)
            grouped = " ".join(marks[at : at + 8] for at in range(0, len(marks), 8))
            rows.append((name, block.kind, grouped, f"{block.parameters(spec.hidden_size):,}"))
        ruler = " ".join(f"{index:<8}" for index in range(start, start + len(layers), 8)).rstrip()
        print_table(rows, ("block", "kind", ruler, "parameters each"), right=[3])
        print()
