"""The .pt2 file: a model's programs, its weights, and what a consumer must know to call them."""

import json
import os
import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from blockloom.blocks.torch_internals import package_pt2
from blockloom.common.arguments import Length, as_length, require_count
from blockloom.common.errors import BackendError, InputError
from blockloom.common.files import is_replaceable, replacing_file, require_replaceable
from blockloom.common.progress import Progress, silent
from blockloom.graphs.checkpoints.ownership import would_lose_trained_weights
from blockloom.graphs.model import Model

from ..quantize import Quantize, inference_copy
from ..regions import NO_COMPILER, has_compiler
from . import programs
from .aot import REDUCTIONS, check_cuda_toolkit, compile_ahead
from .tracing import state_of, trace, weights_of

FORMAT, VERSION, METADATA = "blockloom-export", 1, "blockloom.json"


def export(
    model: Model,
    path: str | os.PathLike[str],
    batch_size: int = 1,
    max_length: Length = 4096,
    prefill_chunk: Length = 64,
    aot: bool = False,
    *,
    quantize: Quantize = None,
    progress: Progress = silent,
    random_weights: bool = False,
) -> dict[str, Any]:
    """Write `prefill` and `decode` programs that need only torch to one .pt2 file, and return its metadata.

    They take `batch_size` rows of up to `max_length` tokens, and prompts in chunks of `prefill_chunk` columns.
    With `aot` they are compiled, for this kind of processor and this version of torch.
    Only an earlier export is replaced; with `random_weights`, only one that was declared untrained too.
    """
    path = Path(path).expanduser()
    _check(model, path, aot)
    require_count("batch_size", batch_size)
    max_length, prefill_chunk = as_length("max_length", max_length), as_length("prefill_chunk", prefill_chunk)
    require_replaceable(path, _is_export)
    if random_weights and not is_replaceable(path, _has_random_weights):
        raise would_lose_trained_weights(path)
    max_length = min(max_length, model.spec.learned_positions or max_length)
    batch_size, prefill_chunk = int(batch_size), min(prefill_chunk, max_length)
    with (
        replacing_file(path, _is_export) as draft,
        tempfile.TemporaryDirectory() as folder,
        torch.inference_mode(False),
    ):
        model = inference_copy(model, quantize)
        cache, inputs = model.new_cache(batch_size, max_length), _inputs(model, batch_size, prefill_chunk)
        plain, compiled = {"weights": _weights_program(weights_of(model))}, {}
        for name, given in inputs.items():
            progress(f"Tracing {name}")
            ahead = aot and name != "pour"
            program = trace(getattr(programs, name), model, cache, list(given.values()), REDUCTIONS if ahead else None)
            if ahead:
                progress(f"Compiling {name}")
                compiled[name] = compile_ahead(name, program, Path(folder))
            else:
                program.example_inputs = None  # they hold the weights, and would be written too
                plain[name] = program
        metadata = {
            "format": FORMAT,
            "version": VERSION,
            "model": model.spec.name,
            "torch": str(torch.__version__),
            "device": str(model.device),
            "aot": bool(aot),
            "batch_size": batch_size,
            "max_length": max_length,
            "prefill_chunk": prefill_chunk,
            "vocab_size": model.spec.vocab_size,
            "generation": model.generation.to_dict(),
            "random_weights": random_weights,
            "inputs": {name: _describe(given) for name, given in inputs.items()},
            "state": _describe(state_of(cache)),
            "weights": _describe(weights_of(model)),
        }
        progress(f"Writing {path}")
        with draft.open("wb") as file:
            package_pt2(
                file, exported_programs=plain, aoti_files=compiled, extra_files={METADATA: json.dumps(metadata)}
            )
    return metadata


def _check(model: Model, path: Path, aot: bool) -> None:
    if not isinstance(model, Model):
        raise InputError(f"export takes a model from build or load, not a {type(model).__name__}")
    if model.spec.head.num_labels is not None:
        raise InputError(f"{model.spec.name} is a classifier, and export writes programs that generate")
    if model.device.type == "meta":
        raise InputError("a model on the meta device has no weights to export")
    if model.is_divided:
        raise InputError("export writes programs for one device: load the model whole, on one, to export it")
    if path.suffix != ".pt2":
        raise InputError(f"{path}: torch loads an exported model only from a name that ends in .pt2")
    if aot and not has_compiler():
        raise BackendError(f"{NO_COMPILER}. An export without aot needs none")
    if aot and model.device.type == "cuda":
        check_cuda_toolkit()


def _stored_metadata(path: Path) -> dict[str, Any]:
    """The metadata of an earlier export, or nothing for any other file."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(f"/extra/{METADATA}") and isinstance(metadata := json.loads(archive.read(name)), dict):
                return metadata
    return {}


def _is_export(path: Path) -> bool:
    return _stored_metadata(path).get("format") == FORMAT


def _has_random_weights(path: Path) -> bool:
    return _stored_metadata(path).get("random_weights") is True


def _inputs(model: Model, rows: int, width: int) -> dict[str, dict[str, Tensor]]:
    """Each program's own arguments."""

    def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(rows, *shape, dtype=dtype, device=model.device)

    inputs = {"prefill": {"tokens": zeros(width), "counts": zeros()}, "decode": {"tokens": zeros(1), "counts": zeros()}}
    if model.spec.prefix_lm:
        inputs["prefill"]["prefix"] = zeros(width, dtype=torch.bool)
    if model.spec.spout:
        inputs["pour"] = {"spout": zeros(model.spec.spout.size, dtype=torch.float32)}
    return inputs


def _weights_program(weights: Mapping[str, Tensor]) -> ExportedProgram:
    """A program that takes nothing and returns the weights."""

    class Weights(nn.Module):
        def forward(self) -> tuple[Tensor, ...]:
            return tuple(self.buffers())

    module = Weights()
    for index, tensor in enumerate(weights.values()):
        module.register_buffer(f"weight_{index}", tensor)
    return torch.export.export(module, (), strict=False)


def _describe(tensors: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    return [
        {"name": name, "shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
        for name, tensor in tensors.items()
    ]
