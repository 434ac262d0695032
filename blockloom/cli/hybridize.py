"""`blockloom hybridize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options
from .output import plain, print_json, print_table, progress

_LIMITS, _CHOOSING, _DISTILLING, _MEASURING = "Limits", "Choosing", "Distillation", "The last measurement"
_POOR_PERPLEXITY = 1.25  # times the source's


def hybridize(
    source: Annotated[str, Argument(help="A trained model: a checkpoint folder or a hub id.")],
    data: Annotated[str, Argument(help="A file, a folder, or a glob in quotes: text, JSON Lines or Parquet.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The folder to write.", show_default="the source's name + -hybrid")
    ] = None,
    max_cache: Annotated[
        str | None,
        Option(help="As a share of the source's, such as 30%.", show_default="30%", rich_help_panel=_LIMITS),
    ] = None,
    max_parameters: Annotated[str | None, Option(help="As a share of the source's.", rich_help_panel=_LIMITS)] = None,
    min_speedup: Annotated[
        float | None, Option(help="Of decoding at the end of the context, measured here.", rich_help_panel=_LIMITS)
    ] = None,
    context: Annotated[
        int | None,
        Option(
            parser=options.length,
            help="The length at which all is measured.",
            show_default="8192",
            rich_help_panel=_LIMITS,
        ),
    ] = None,
    format: Annotated[
        str, Option(help="blockloom, remote-code, transformers or gguf.", rich_help_panel=_LIMITS)
    ] = "blockloom",
    candidates: Annotated[
        Path | None, Option(help="A YAML file of blocks to try, by name.", rich_help_panel=_CHOOSING)
    ] = None,
    by_head: Annotated[
        bool, Option(help="Let some heads of a windowed layer see everything.", rich_help_panel=_CHOOSING)
    ] = True,
    spacing: Annotated[
        str, Option(help="best, or even to keep evenly spaced layers, as a baseline.", rich_help_panel=_CHOOSING)
    ] = "best",
    passages: Annotated[
        int | None, Option(help="Long passages to score on.", show_default="3 to 8", rich_help_panel=_CHOOSING)
    ] = None,
    steps: Annotated[int | None, Option(help="Steps; 0 trains nothing.", rich_help_panel=_DISTILLING)] = None,
    minutes: Annotated[float | None, Option(help="Minutes, besides choosing.", rich_help_panel=_DISTILLING)] = None,
    length: Annotated[
        int | None,
        Option(
            parser=options.length, help="Tokens in a step.", show_default="2048 or more", rich_help_panel=_DISTILLING
        ),
    ] = None,
    learning_rate: Annotated[
        float | None, Option("--learning-rate", "--lr", help="The peak rate.", rich_help_panel=_DISTILLING)
    ] = None,
    eval_data: Annotated[
        str | None, Option(help="Text of another source.", show_default="held out", rich_help_panel=_MEASURING)
    ] = None,
    eval_tokens: Annotated[
        int, Option(parser=options.length, help="How much of it to read.", rich_help_panel=_MEASURING)
    ] = 50_000,
    recall_passages: Annotated[int, Option(help="Facts to ask at each distance.", rich_help_panel=_MEASURING)] = 16,
    text_field: Annotated[str | None, Option(help="The field of each row that holds its text.")] = None,
    seed: Annotated[int, Option(min=0, help="The seed of the splits, the passages and the batches.")] = 0,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = "cpu",
    backend: options.Backend = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Turn a trained transformer into a hybrid with a smaller cache, and report what that cost."""
    backend = options.set_up(backend, device, threads)

    from blockloom import hybridizing
    from blockloom.hybridizing.folder import PAGE, SPEC
    from blockloom.hybridizing.settings import HybridizeOptions

    settings = HybridizeOptions(
        max_cache=max_cache,
        max_parameters=max_parameters,
        min_speedup=min_speedup,
        context=context,
        format=format,
        by_head=by_head,
        spacing=spacing,  # type: ignore[typeddict-item]
        passages=passages,
        seed=seed,
        steps=steps,
        minutes=minutes,
        length=length,
        eval_tokens=eval_tokens,
        recall_passages=recall_passages,
    )
    if learning_rate is not None:
        settings["learning_rate"] = learning_rate
    output = output or Path(f"{Path(source).expanduser().resolve().name}-hybrid")
    with progress() as say:
        report = hybridizing.hybridize(
            source,
            data,
            output,
            eval_data=eval_data,
            text_field=text_field,
            candidates=candidates,
            revision=revision,
            dtype=dtype,
            device=device,
            backend=backend,
            progress=say,
            **settings,
        ).report
    if as_json:
        print_json({"path": str(output)} | report.to_dict())
        return
    evaluation = report.evaluation
    print(plain(f"At {evaluation.length:,} tokens, on {evaluation.tokens:,} unseen tokens of {evaluation.data}\n"))
    print_table(report.summary(), ["", "teacher", "student", "against the teacher"], right=(1, 2, 3))
    print("\nIn brackets: 95% confidence intervals.")
    if report.distillation and not report.distillation.is_kept:
        print("Distillation did not bring the student closer to the teacher, so the untrained one was saved.")
    if (report.student.perplexity_ratio or 1) > _POOR_PERPLEXITY:
        print("The hybrid is much worse than its source. Loosen the limits, or distil it with --minutes.")
    print(plain(f"Wrote the checkpoint {output}, with its {SPEC} and {PAGE}."))
