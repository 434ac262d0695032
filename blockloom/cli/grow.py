"""The `grow` command."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from blockloom.common.errors import InputError
from blockloom.common.hub import fetch, is_hub_id
from blockloom.specs import load_spec
from blockloom.specs.loading import CONFIG, MANIFEST
from blockloom.specs.schedule import layer_range

from . import options
from .output import plain, print_json, progress


def grow(
    source: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    target: Annotated[Path, Argument(help="The folder to write.")],
    spec: Annotated[str | None, Option(help="The spec to grow into; by default the source's own.")] = None,
    sets: options.Sets = None,
    append: Annotated[
        list[str] | None, Option(metavar="BLOCK:COUNT", help="Add layers with this block or kind, as in ext:2.")
    ] = None,
    layers: Annotated[
        str | None, Option(help="Where each layer comes from, as in 0-14,new,15-29; by default, the best match.")
    ] = None,
    data: Annotated[
        list[Path] | None,
        Option(help="Text to calibrate and measure on: a file, folder or glob. Repeatable. By default it is sampled."),
    ] = None,
    text_field: Annotated[str | None, Option(help="The field of each row that holds its text or messages.")] = None,
    calibration_tokens: Annotated[
        int, Option(parser=options.length, min=1, help="Tokens to calibrate conversions on.")
    ] = 8192,
    length: Annotated[int, Option(parser=options.length, min=2, help="Tokens in each row of calibration text.")] = 512,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Build a changed spec from a checkpoint, keeping as much as possible of what it has learnt."""
    base = load_spec(spec) if spec else load_spec(source, revision=revision)
    changed = base.replace(options.overrides(sets))
    appended = _appended(append or [])
    origins = None if layers is None else _origins(layers, load_spec(source, revision=revision).num_layers)

    from blockloom import growth
    from blockloom.graphs.checkpoints import ownership, save
    from blockloom.training.folder import RECORD

    source_folder = fetch(source, [MANIFEST, CONFIG], revision) if is_hub_id(source) else Path(source).expanduser()
    target_folder = target.expanduser()
    if source_folder.exists() and target_folder.exists() and target_folder.samefile(source_folder):
        raise InputError(f"{target}: is the source, which growing would overwrite; give another folder")
    if (target_folder / RECORD).exists():
        raise InputError(f"{target}: holds a training run, which growing would overwrite; give another folder")
    # What grows from the random weights that `convert` gave a spec is random too, and never replaces trained weights.
    is_untrained = not is_hub_id(source) and not ownership.has_trained_weights(source_folder)

    with progress() as say:
        say(f"Growing {source}")
        model, report = growth.grow(
            source,
            changed,
            append=appended,
            layers=origins,
            data=data,
            text_field=text_field,
            calibration_tokens=calibration_tokens,
            length=length,
            dtype=dtype,
            seed=seed,
            revision=revision,
            progress=say,
        )
        say(f"Writing {target}")
        save(model, target, random_weights=is_untrained)
    if as_json:
        print_json({"model": model.spec.name, "path": str(target)} | report.to_dict())
    else:
        print(plain(report))


def _appended(items: list[str]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for item in items:
        found = re.fullmatch(r"([^:]+)(?::(\d{1,9}))?", item)
        if not found or found[1] in counts:
            raise InputError(f"--append takes BLOCK:COUNT, such as ext:2, and each block once; not {item!r}")
        counts[found[1]] = int(found[2] or 1)
    return counts


def _origins(text: str, num_layers: int) -> list[int | None]:
    origins: list[int | None] = []
    for item in text.replace(",", " ").split():
        if item == "new":
            origins.append(None)
        elif layers := layer_range(item, num_layers):
            origins += layers
        else:
            allowed = f"the source's layers, from 0 to {num_layers - 1}, and `new`"
            raise InputError(f"--layers takes {allowed}, as in 0-14,new,15-29, not {item!r}")
    return origins
