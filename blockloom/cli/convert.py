"""The `convert` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from blockloom.common.errors import InputError
from blockloom.common.files import expand_home
from blockloom.specs import load_spec
from blockloom.specs.formats import check_format

from . import options
from .output import plain, print_json, progress


def convert(
    source: options.Source,
    target: Annotated[Path, Argument(help="The folder to write; for gguf, the file.")],
    format: Annotated[
        str | None, Option(help="blockloom, remote-code, transformers or gguf; by default gguf for a .gguf file.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="A tokenizer to store; the checkpoint's by default.")] = None,
    seed: options.Seed = 0,
    dtype: options.Dtype = None,
    quantize: options.Quantise = None,
    calibration: Annotated[
        list[str] | None, Option(metavar="DATA", help="Text, as for training, that makes int4 better. Repeatable.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, Option(parser=options.length, min=2, help="Tokens of it to use; 16k by default.")
    ] = None,
    text_field: Annotated[str | None, Option(help="The field of each row that holds its text or messages.")] = None,
    revision: options.Revision = None,
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint in another format, dtype or quantisation.

    A spec gets random weights, which never replace trained ones.
    """
    chosen = format or ("gguf" if target.suffix.lower() == ".gguf" else "blockloom")
    check_format(chosen)
    recipe = options.quantization(quantize)
    if calibration and recipe is None:
        raise InputError("--calibration goes with --quantize int4")
    if not calibration and (calibration_tokens is not None or text_field):
        raise InputError("--calibration-tokens and --text-field go with --calibration DATA")
    load_spec(source, revision=revision)  # a bad source fails here, before torch is imported

    from blockloom.graphs.checkpoints import ownership, save
    from blockloom.graphs.tokenizers import load_tokenizer
    from blockloom.models import obtain
    from blockloom.training.folder import RECORD

    if (expand_home(target) / RECORD).exists():
        raise InputError(f"{target}: holds a training run, which converting would overwrite; give another folder")
    new_tokenizer = load_tokenizer(tokenizer) if tokenizer else None
    while_loading = None if calibration else recipe
    model = obtain(source, options.overrides(sets), dtype, None, while_loading, seed=seed, revision=revision)
    with progress() as say:
        if calibration:
            from blockloom.calibration import CALIBRATION_TOKENS
            from blockloom.calibration import quantize as calibrated

            model = calibrated(
                model,
                recipe,
                calibration,
                calibration_tokens=CALIBRATION_TOKENS if calibration_tokens is None else calibration_tokens,
                text_field=text_field,
                tokenizer=new_tokenizer,
                progress=say,
            )
        say(f"Writing {target}")
        save(model, target, chosen, new_tokenizer, random_weights=ownership.gives_random_weights(source))
    if as_json:
        print_json({"model": model.spec.name, "format": chosen, "path": str(target)})
    else:
        print(plain(target))
