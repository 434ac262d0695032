"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from blockloom.specs import load_spec
from blockloom.specs.loading import is_checkpoint

from . import options
from .output import note, plain, print_json, progress


def export(
    source: options.Source,
    target: Annotated[Path, Argument(help="The .pt2 file to write.")],
    batch_size: Annotated[int, Option(min=1, help="The rows that the programs take.")] = 1,
    max_length: Annotated[
        int, Option(parser=options.length, min=1, help="The most tokens in a row, prompt and new ones together.")
    ] = 4096,
    prefill_chunk: Annotated[
        int, Option(parser=options.length, min=1, help="The prompt columns that one call of prefill takes.")
    ] = 64,
    aot: Annotated[bool, Option("--aot", help="Compile the programs with AOTInductor, for this machine.")] = False,
    seed: options.Seed = 0,
    dtype: options.Dtype = None,
    device: options.Device = "cpu",
    quantize: options.Quantise = None,
    revision: options.Revision = None,
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Write prefill and decode programs that run with torch alone. A spec gets random weights."""
    target = target.expanduser()
    load_spec(source, revision=revision)  # a bad source fails here, before torch is imported

    from blockloom.compile import export as exporting
    from blockloom.graphs.checkpoints.ownership import gives_random_weights
    from blockloom.models import obtain

    model = obtain(
        source, options.overrides(sets), dtype, device, options.quantization(quantize), seed=seed, revision=revision
    )
    untrained = gives_random_weights(source)
    if not is_checkpoint(source):
        note(f"{model.spec.name} is a spec with no trained weights, so the file gets random ones.")
    with progress() as say:
        metadata = exporting.export(
            model, target, batch_size, max_length, prefill_chunk, aot, progress=say, random_weights=untrained
        )
    if as_json:
        print_json({"path": str(target), "bytes": target.stat().st_size} | metadata)
    else:
        print(plain(target))
