"""The commands that run a model: `generate` and `verify`."""

import io
import itertools
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from blockloom.common.errors import InputError
from blockloom.specs import load_spec
from blockloom.specs.loading import parse_yaml

from . import options
from .loading import drop_unimplemented, load_model
from .options import is_first_rank, progress
from .output import plain, print_json, print_table


def generate(
    source: options.Source,
    text: Annotated[str | None, Argument(metavar="[PROMPT]", help="The text to continue; - reads stdin.")] = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="The same, as an option.")] = None,
    ids: Annotated[str | None, Option(help="Token ids to continue, such as 1,2,3, in place of text.")] = None,
    chat: Annotated[
        bool, Option("--chat", help="Send the prompt as a user's message, through the chat template.")
    ] = False,
    prefix: Annotated[str | None, Option(help="Text before the prompt, which a prefix LM reads both ways.")] = None,
    spout: Annotated[Path | None, Option(help="A JSON or YAML file that holds a spout vector.")] = None,
    fill_masks: Annotated[bool, Option("--fill-masks", help="Fill each <|inputmask|> in the prompt.")] = False,
    tokenizer: options.TokenizerSource = None,
    max_new_tokens: Annotated[int, Option("--max-new-tokens", "-n", parser=options.length, min=0)] = 128,
    max_length: Annotated[
        int | None, Option(parser=options.length, min=1, help="The cache's length; just enough by default.")
    ] = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    stop: Annotated[list[str] | None, Option(help="End the text before this string. Repeatable.")] = None,
    seed: options.SamplingSeed = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False,
    plain_decoding: options.Plain = False,
    dtype: options.Dtype = None,
    device: options.Device = "cpu",
    tensor_parallel: options.TensorParallel = 1,
    expert_parallel: options.ExpertParallel = 1,
    device_map: options.DeviceMap = None,
    max_memory: options.MaxMemory = None,
    backend: options.Backend = None,
    quantize: options.Quantise = None,
    speculate: options.Speculate = None,
    threads: options.Threads = None,
    revision: options.Revision = None,
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Continue a prompt. A spec, which has no weights, gets random ones."""
    if sum(given is not None for given in (text, prompt, ids)) > 1:
        raise InputError("give one prompt: as an argument, with --prompt or with --ids")
    text = prompt if text is None else text
    piped = text == "-"
    text = _read_stdin() if piped and is_first_rank() else "" if text is None and prefix is not None else text
    if fill_masks and text is None:
        raise InputError("--fill-masks needs a text")
    vector = parse_yaml(spout.read_bytes(), str(spout)) if spout else None
    if spout and vector is None:
        raise InputError(f"{spout}: holds no spout vector; write one as a list of numbers")
    load_spec(source, revision=revision)  # a bad source fails here, before torch is imported
    where = options.placement(device, tensor_parallel, expert_parallel, device_map, max_memory)
    backend = options.set_up(backend, device, threads, default="auto")

    from blockloom.compile.sharding.collectives import broadcast_text
    from blockloom.engine import Engine, GenerateOptions
    from blockloom.engine.prompts import as_texts, encode
    from blockloom.graphs.tokenizers import load_tokenizer

    model = load_model(source, sets, dtype, quantize, revision, **where)
    drop_unimplemented(model, plain_decoding)
    text = broadcast_text(text or "", model.device) if piped else text
    reader = load_tokenizer(tokenizer) if tokenizer else None if text is None else model.quick_tokenizer()
    if text is None or reader is None:
        tokens = options.integers("--ids", [ids]) if ids is not None else [model.generation.bos_token_id or 0]
    else:
        tokens = encode(reader, as_texts(text, chat)[0], prefix, {}).ids

    with progress() as say:
        length = max_length or len(tokens) + max_new_tokens + 1
        engine = Engine(
            model, 1, length, backend, tokenizer=reader, prefix_cache_bytes=0, speculate=speculate, progress=say
        )
        settings = GenerateOptions(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            stop_strings=stop or None,
            seed=seed,
            ignore_eos=ignore_eos,
            chat=chat,
            prefix_text=prefix,
            spout=vector,
        )
        pieces: Iterator[str]
        if fill_masks:
            pieces = iter([engine.fill_masks(f"{prefix or ''}{text}", vector)])
        elif text is None:
            pieces = (f" {int(token)}" for token in engine.stream([tokens], max_new_tokens, **settings))
        else:
            pieces = engine.stream(text, max_new_tokens, **settings)
        pieces = itertools.chain(list(itertools.islice(pieces, 2)), pieces)  # any wait at the start ends by the second

    if not is_first_rank():
        list(pieces)  # it takes every step with the others
        return
    if as_json:
        new = {"tokens": [int(step) for step in pieces]} if text is None else {"text": "".join(pieces)}
        if backend == "auto":
            backend = "inductor" if engine.is_compiled else "eager"
        print_json({"model": model.spec.name, "backend": backend, "prompt_tokens": len(tokens)} | new)
        return
    for number, piece in enumerate(pieces):
        if text is None and number == 0:
            piece = piece.lstrip()
        print(plain(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()


def _read_stdin() -> str:
    try:
        return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"the prompt on stdin is not UTF-8 ({error.reason} at byte {error.start})") from None


def verify(
    source: options.Source,
    length: Annotated[int, Option(parser=options.length, help="Tokens in each prompt.")] = 48,
    batch_size: Annotated[int, Option(help="Prompts, each padded differently.")] = 2,
    seed: options.Seed = 0,
    dtype: options.Dtype = None,
    device: options.Device = "cpu",
    tensor_parallel: options.TensorParallel = 1,
    expert_parallel: options.ExpertParallel = 1,
    device_map: options.DeviceMap = None,
    max_memory: options.MaxMemory = None,
    backend: options.Backend = None,
    quantize: options.Quantise = None,
    threads: options.Threads = None,
    revision: options.Revision = None,
    sets: options.Sets = None,
    as_json: options.Json = False,
) -> None:
    """Check the compiled engine against the plain reference. The exit status is 1 if they differ."""
    load_spec(source, revision=revision)
    where = options.placement(device, tensor_parallel, expert_parallel, device_map, max_memory)
    backend = options.set_up(backend, device, threads)

    from blockloom import verification
    from blockloom.models import obtain

    model = obtain(
        source,
        options.overrides(sets),
        dtype,
        quantize=options.quantization(quantize),
        seed=seed,
        revision=revision,
        **where,
    )
    with progress() as say:
        checks = verification.verify(model, length, batch_size, backend, seed, say)
    passed = all(check.passed for check in checks)
    if not is_first_rank():
        return  # or torchrun might end rank 0 before it has reported
    if as_json:
        print_json(
            {"model": model.spec.name, "backend": backend, "passed": passed, "checks": [asdict(c) for c in checks]}
        )
    else:
        rows = [(c.name, f"{c.error:.1e}", f"{c.tolerance:.0e}", "ok" if c.passed else "FAILED") for c in checks]
        print_table(rows, (f"{backend} against the reference", "relative error", "tolerance", ""))
    raise typer.Exit(0 if passed else 1)
