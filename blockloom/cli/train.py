"""The `train` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from blockloom.specs import load_spec

from . import options
from .output import print_json, print_table, progress


def train(
    source: options.Source,
    data: Annotated[
        list[str], Argument(help="Text, JSON Lines or Parquet, as files, folders or globs; or mqar or selective-copy.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the trained model. A run there resumes.")],
    steps: Annotated[int | None, Option(help="Updates in all; 1000 by default.")] = None,
    minutes: Annotated[float | None, Option(help="Train for this long, instead of or as well as --steps.")] = None,
    batch_size: Annotated[int | None, Option(help="Sequences in each update; 16 by default.")] = None,
    micro_batch_size: Annotated[
        int | None, Option(help="Sequences in each forward pass; gradients accumulate over the batch.")
    ] = None,
    length: Annotated[
        int | None, Option(parser=options.length, help="Tokens in each sequence; 128 by default.")
    ] = None,
    learning_rate: Annotated[
        float | None, Option("--learning-rate", "--lr", help="The peak; 1e-3, or 1e-4 for a checkpoint with a teacher.")
    ] = None,
    warmup: Annotated[float | None, Option(help="The share of the steps that warm up; 0.05 by default.")] = None,
    weight_decay: Annotated[float | None, Option(help="0.1 by default, and 0 with a teacher.")] = None,
    only: Annotated[
        list[str] | None,
        Option(help="Train only this block, kind, range of layers (30-31), embedding, head or changed."),
    ] = None,
    teacher: Annotated[str | None, Option(help="A checkpoint folder or hub id to distil from.")] = None,
    matching: Annotated[
        float | None, Option(help="The share of the budget that matches changed blocks to the teacher's; 0.25.")
    ] = None,
    matching_learning_rate: Annotated[float | None, Option(help="The peak while matching; 1e-3 by default.")] = None,
    text_field: Annotated[str | None, Option(help="The field with the text or messages; found by default.")] = None,
    eval_data: Annotated[list[str] | None, Option(help="Held-out data; by default drawn from DATA.")] = None,
    eval_tokens: Annotated[
        int | None,
        Option(parser=options.length, help="The most tokens in a held-out score; 32768, or 4096 with --minutes."),
    ] = None,
    pairs: Annotated[int | None, Option(help="The pairs to recall or tokens to copy; 8 by default.")] = None,
    tokenizer: Annotated[str | None, Option(help="A tokenizer; by default the checkpoint's, or else bytes.")] = None,
    precision: Annotated[str | None, Option(help="Of matrix products: float32, or bfloat16 as on GPUs.")] = None,
    gradient_checkpointing: Annotated[
        bool, Option("--gradient-checkpointing", help="Save memory by running each layer twice.")
    ] = False,
    eval_every: Annotated[int | None, Option(help="Steps between held-out scores; a tenth of all by default.")] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write the metrics for TensorBoard.")] = False,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Train a spec from fresh weights, fine-tune a checkpoint, or distil from a teacher. Ctrl-C saves the run."""
    load_spec(source, revision=revision)  # a bad source fails here, before torch is imported

    import torch

    from blockloom import training

    if threads:
        torch.set_num_threads(threads)
    given = {
        "steps": steps,
        "minutes": minutes,
        "batch_size": batch_size,
        "micro_batch_size": micro_batch_size,
        "length": length,
        "learning_rate": learning_rate,
        "warmup": warmup,
        "weight_decay": weight_decay,
        "only": [part for parts in only for part in parts.split(",")] if only else None,
        "matching": matching,
        "matching_learning_rate": matching_learning_rate,
        "text_field": text_field,
        "eval_tokens": eval_tokens,
        "pairs": pairs,
        "tokenizer": tokenizer,
        "precision": precision,
        "gradient_checkpointing": gradient_checkpointing,
        "seed": seed,
    }
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    with progress() as say:
        result = training.train(
            source,
            data[0] if len(data) == 1 else [Path(name) for name in data],
            output,
            teacher=teacher,
            eval_data=[Path(name) for name in eval_data] if eval_data else None,
            tensorboard=tensorboard,
            device=device,
            dtype=dtype,
            revision=revision,
            overrides=options.overrides(sets),
            eval_every=eval_every,
            progress=say,
            **settings,
        )
    if not options.is_first_rank():
        return
    if as_json:
        summary = {
            "model": result.model.spec.name,
            "path": str(output),
            "trained_parameters": result.trained_parameters,
        }
        print_json(summary | {"history": [at.model_dump(exclude_none=True) for at in result.history]})
        return
    header = ["step", "held-out loss", "accuracy"]
    rows = [[f"{at.step:,}", f"{at.loss:.4f}", f"{at.accuracy:.1%}"] for at in result.history]
    if teacher:
        header.append("KL")
        rows = [[*row, f"{at.kl:.4f}"] for row, at in zip(rows, result.history, strict=True)]
    print_table(rows, header, right=range(len(header)))
    print_table([(f"Trained {result.trained_parameters:,} parameters; the model is in {output}",)])
