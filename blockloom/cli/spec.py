"""The `spec` command."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from blockloom.common.errors import InputError
from blockloom.common.files import has_mark, with_mark, write_file
from blockloom.common.quantities import parse_quantity
from blockloom.specs import estimate, load_spec
from blockloom.specs.solving import Unreachable, solve_width
from blockloom.specs.writing import brief, spec_yaml, with_short_schedule

from . import options
from .output import note, plain, print_json


def spec(
    source: options.Source,
    output: Annotated[Path | None, Option(metavar="FILE", help="Write this .yaml file, in place of stdout.")] = None,
    parameters: Annotated[str | None, Option(help="Change one width to reach this count, such as 300M.")] = None,
    solve: Annotated[str | None, Option(metavar="PATH", help="That width; hidden_size by default.")] = None,
    multiple_of: Annotated[
        int | None, Option(min=1, max=2**20, help="Keep that width a multiple of this: 16, or 1 for a num_ field.")
    ] = None,
    revision: options.Revision = None,
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Write any source as a short spec to edit, and optionally size it for a number of parameters."""
    if output and output.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--output takes the file to write, which ends in .yaml, not {output}")
    if solve and parameters is None:
        raise InputError("--solve needs the count to reach: add --parameters, such as --parameters 300M")
    design = with_short_schedule(load_spec(source, revision=revision).replace(options.overrides(sets)))
    if parameters is not None:
        path = solve or "hidden_size"
        multiple_of = multiple_of or (1 if path.rpartition(".")[2].startswith("num_") else 16)
        try:
            design = solve_width(design, path, _count(parameters), multiple_of)
        except Unreachable as error:
            raise Unreachable(f"{error}; try another --solve, a lower --multiple-of, or --set num_layers=N") from None
    note(f"{estimate(design).parameters:,} parameters")
    if output:
        write_file(output, with_mark(spec_yaml(design), ".yaml"), has_mark)
        note(f"Wrote {output}")
    if as_json:
        print_json(brief(design))
    elif not output:
        print(plain(spec_yaml(design)), end="")


def _count(text: str) -> int:
    with suppress(ValueError, OverflowError):
        return round(float(text))
    with suppress(ValueError, OverflowError):
        return round(float(str(parse_quantity(text))))
    raise InputError(f"--parameters takes a count, such as 7000000, 300M or 1.5B, not {text!r:.60}")
