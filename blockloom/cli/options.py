"""The arguments that several commands share."""

import contextlib
import os
from collections.abc import Callable
from typing import Annotated, Any, cast

from typer import Argument, BadParameter, Option

from blockloom.common.errors import InputError
from blockloom.common.imports import paused_gc
from blockloom.common.quantities import parse_length, parse_quantity
from blockloom.specs.loading import parse_yaml
from blockloom.specs.sharding.precision import BASE, RECIPES, Quantize

from . import output


def length(text: str) -> int:
    """The parser of options that give a number of tokens."""
    try:
        return int(str(parse_length(text)))
    except ValueError:
        raise BadParameter(f"{text!r:.60} is not a length, such as 4096 or 32k") from None


def size(text: str) -> int:
    """The parser of options that give a number of bytes."""
    try:
        return int(text) if text.isdecimal() else int(cast(float, parse_quantity(text)))
    except (ValueError, OverflowError):
        raise BadParameter(f"{text!r:.60} is not a size, such as 0, 512MiB or 2GB") from None


def _speculation(text: str) -> str:
    if text != "lookup":
        raise BadParameter(f"the only method is lookup, not {text!r:.60}")
    return text


Source = Annotated[str, Argument(help="A preset, a spec file, a checkpoint folder or a hub id.")]
Revision = Annotated[str | None, Option(help="The branch, tag or commit of a hub id; main by default.")]
Sets = Annotated[list[str] | None, Option("--set", metavar="PATH=VALUE", help="Override a spec field. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. A checkpoint keeps its own by default.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, ...")]
Backend = Annotated[
    str | None, Option(help="auto compiles once that pays, inductor at once, eager never; or tensorrt.")
]
Quantise = Annotated[
    str | None,
    Option("--quantize", help="int8, int8-all, int4 or int4-all, with any overrides, as in int4,ssm=none,head=int4."),
]
Speculate = Annotated[
    str | None,
    Option(
        parser=_speculation,
        metavar="lookup",
        help="Draft tokens from the prompt and the reply: faster where a reply quotes.",
    ),
]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="The seed of random weights and inputs.")]
Threads = Annotated[
    int | None, Option(min=1, max=4096, help="CPU threads; one for each core that we may use by default.")
]
TensorParallel = Annotated[int, Option(min=1, help="Under torchrun, split each block over this many processes.")]
ExpertParallel = Annotated[int, Option(min=1, help="Under torchrun, split the experts over this many groups of ranks.")]
DeviceMap = Annotated[str | None, Option(help="auto, or a device for each layer: embedding=0,layers.0-8=0,head=1,...")]
MaxMemory = Annotated[str | None, Option(help="What --device-map auto may fill with weights: 0=70GiB,1=70GiB,...")]

# For the commands that generate.
TokenizerSource = Annotated[
    str | None, Option("--tokenizer", help="A tokenizer's folder or hub id; the checkpoint's by default.")
]
MaxLength = Annotated[int, Option(parser=length, min=1, help="The most tokens in a prompt and its reply together.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. The checkpoint's setting by default.")]
TopK = Annotated[int | None, Option(help="Sample among the k likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the likeliest tokens that hold this probability.")]
MinP = Annotated[float | None, Option(help="Sample among tokens at least this likely, beside the likeliest.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, makes tokens already seen less likely.")]
SamplingSeed = Annotated[int | None, Option(min=0, help="The seed of sampling.")]
Plain = Annotated[
    bool, Option("--plain", help="Do without the checkpoint's settings that are not implemented, such as beams.")
]


def is_first_rank() -> bool:
    """Under torchrun, only that process reads stdin, reports, and writes files."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    if is_first_rank():
        output.note(message)


def progress() -> contextlib.AbstractContextManager[Callable[[str], None]]:
    return output.progress() if is_first_rank() else contextlib.nullcontext(note)


def placement(
    device: str, tensor_parallel: int, expert_parallel: int, device_map: str | None, max_memory: str | None
) -> dict[str, Any]:
    """The arguments of `load` that say where a model goes."""
    started = os.environ.get("WORLD_SIZE", "1") if "RANK" in os.environ else "1"
    if started != "1" and tensor_parallel * expert_parallel == 1:
        raise InputError(f"each of {started} processes would run the whole model: add --tensor-parallel {started}")
    return {
        "device": None if device_map and device == "cpu" else device,
        "tensor_parallel": tensor_parallel,
        "expert_parallel": expert_parallel,
        "device_map": _pairs("--device-map", device_map) if device_map and "=" in device_map else device_map,
        "max_memory": None if max_memory is None else _pairs("--max-memory", max_memory),
    }


def _pairs(option: str, text: str) -> dict[str, str]:
    items = [item.partition("=") for item in text.split(",")]
    pairs = {key.strip(): value.strip() for key, _, value in items}
    if not all(pairs.values()) or len(pairs) < len(items):
        raise InputError(f"{option} takes KEY=VALUE pairs, each key once, with commas between them, not {text!r}")
    return pairs


def overrides(sets: list[str] | None) -> dict[str, Any]:
    pairs = [item.partition("=") for item in sets or ()]
    for path, equals, _ in pairs:
        if not equals or not path:
            raise InputError(f"--set takes PATH=VALUE, such as num_layers=8, not {path!r}")
    return {path.strip(): parse_yaml(value, f"--set {path}") for path, _, value in pairs}


def quantization(text: str | None) -> Quantize:
    if text is None or "=" not in text:
        return text
    items = [item.partition("=") for item in text.split(",")]
    overrides = {key.strip(): value.strip().lower() for key, equals, value in items if equals}
    recipes = [key.strip() for key, equals, _ in items if not equals]
    if len(recipes) > 1 or (recipes and recipes[0] not in RECIPES):
        raise InputError(f"--quantize takes one of {', '.join(RECIPES)} and then NAME=VALUE, not {recipes[-1]!r}")
    return {BASE: recipes[0]} | overrides if recipes else overrides


def integers(option: str, texts: list[str]) -> list[int]:
    """The numbers in options such as `1,2 8`."""
    try:
        return [int(word) for word in _words(texts)]
    except ValueError:
        raise InputError(f"{option} takes whole numbers, such as 1,2,8, not {' '.join(texts)!r}") from None


def lengths(texts: list[str]) -> list[int]:
    """The lengths in options such as `512,4k 32k`."""
    return [length(word) for word in _words(texts)]


def _words(texts: list[str]) -> list[str]:
    return [word for text in texts for word in text.strip("[]").replace(",", " ").split()]


def set_up(backend: str | None, device: str, threads: int | None, default: str = "inductor") -> str:
    """Apply the thread count, and return the backend: eager, with a hint, where the default cannot run."""
    with paused_gc():
        import torch

        from blockloom.compile.regions import NO_COMPILER, check_backend, has_compiler
        from blockloom.graphs.devices import fit_threads_to_cpu_quota, resolve_device

    place = resolve_device(device)
    if place.type == "meta":
        raise InputError("--device meta holds no weights to run; try cpu or cuda")
    fit_threads_to_cpu_quota()
    if threads:
        torch.set_num_threads(threads)
    if backend is None and not has_compiler():
        note(f"Running uncompiled: {NO_COMPILER}.")
        backend = "eager"
    check_backend(backend or default, place)
    return backend or default
