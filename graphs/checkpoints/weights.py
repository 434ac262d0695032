"""Finding a checkpoint's weight files, whole or in shards, and checking them against the model."""

import glob
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

import torch

from blockloom.common.errors import CheckpointError
from blockloom.common.hub import read_json
from blockloom.common.reading import is_lfs_pointer
from blockloom.specs.families.family import UNQUANTIZED

from .mappings import PIECE, WeightMapping
from .stored import StoredTensor, TorchFile, open_safetensors

WEIGHTS = "model.safetensors"
TORCH_WEIGHTS = "pytorch_model.bin"

_PLAIN_NAME = re.compile(r"[^/\\:\0]+")
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Tensors that only quantised checkpoints have: FP8 and NVFP4, compressed-tensors, GPTQ and AWQ, bitsandbytes,
# and MXFP4.
_QUANTIZED_SUFFIXES = (
    ".weight_scale",
    ".weight_scale_inv",
    ".weight_packed",
    ".qweight",
    ".absmax",
    ".SCB",
    "_proj_blocks",
)
_SHOWN = 5


def open_weights(
    folder: Path,
    origin: str,
    files: ExitStack,
    download: Callable[[Sequence[str]], None],
    check_index: Callable[[Collection[str], int], None],
) -> dict[str, StoredTensor]:
    """Every stored tensor, from one set of weight files. `files` keeps them open.

    `download` brings the files that match its patterns into `folder`, if that is a copy of a hub repository. Before any
    shard is downloaded, `check_index` gets the tensors' names and their total size in bytes, as the index gives them.
    """
    for single_file in (WEIGHTS, TORCH_WEIGHTS):
        index = folder / f"{single_file}.index.json"
        download([single_file, index.name])
        if (folder / single_file).is_file():
            return _open(folder / single_file, single_file, files)
        if not index.is_file():
            continue
        weight_map, total_bytes = _read_index(index)
        shards = sorted(set(weight_map.values()))
        if absent := [shard for shard in shards if not (folder / shard).is_file()]:
            _refuse_quantized(weight_map, origin)
            check_index(weight_map.keys(), total_bytes)
            download([glob.escape(shard) for shard in absent])
        if missing := [shard for shard in absent if not (folder / shard).is_file()]:
            raise CheckpointError(f"{origin}: missing shards that {index.name} lists: {_some(missing)}")
        tensors: dict[str, StoredTensor] = {}
        for shard in shards:
            found = _open(folder / shard, single_file, files)
            if twice := sorted(found.keys() & tensors.keys()):
                raise CheckpointError(f"{origin}: {shard} repeats tensors of another shard: {_some(twice)}")
            tensors |= found
        return tensors
    raise CheckpointError(f"{origin}: no weights here (looked for {WEIGHTS}, {TORCH_WEIGHTS} and their indexes)")


def _read_index(path: Path) -> tuple[dict[str, str], int]:
    """The shard of each tensor, and their total size in bytes, or 0 if the index does not give it."""
    index = read_json(path)
    weight_map, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{path}: no weight_map from tensors to files")
    for shard in weight_map.values():
        if not isinstance(shard, str) or not _PLAIN_NAME.fullmatch(shard) or shard == "..":
            raise CheckpointError(f"{path}: the shard {shard!r} points outside the folder; it must be a file's name")
    total_bytes = metadata.get("total_size") if isinstance(metadata, dict) else None
    return weight_map, total_bytes if isinstance(total_bytes, int) else 0


def _open(path: Path, kind: str, files: ExitStack) -> dict[str, StoredTensor]:
    if is_lfs_pointer(path):
        raise CheckpointError(f"{path}: a Git LFS pointer, not the weights; run `git lfs pull`")
    file = files.enter_context(FileIO(path))
    return open_safetensors(file) if kind == WEIGHTS else TorchFile(file).tensors()


def _refuse_quantized(names: Iterable[str], origin: str) -> None:
    if found := next((name for name in names if name.endswith(_QUANTIZED_SUFFIXES)), None):
        raise CheckpointError(f"{origin}: the weights are quantised, as the tensor {found} shows; {UNQUANTIZED}")


def check_names(mappings: Sequence[WeightMapping], names: Set[str], origin: str) -> None:
    """Refuse a checkpoint unless it names exactly the model's tensors."""
    _report(_name_problems(mappings, names), origin)


def check_tensors(mappings: Sequence[WeightMapping], stored: Mapping[str, StoredTensor], origin: str) -> None:
    """Refuse a checkpoint unless it holds exactly the model's tensors, in their shapes and in dtypes that we read."""
    _refuse_quantized(stored, origin)
    present = [(mapping, stored[mapping.name]) for mapping in mappings if mapping.name in stored]
    problems = _name_problems(mappings, stored.keys())
    problems["of the wrong shape"] = [
        f"{mapping.name} is {list(found.shape)}, not {list(mapping.shape)}"
        for mapping, found in present
        if found.shape != mapping.shape
    ]
    problems["of the wrong dtype"] = [
        f"{mapping.name} is {found.dtype}"
        for mapping, found in present
        if found.dtype not in ((mapping.tensor.dtype,) if mapping.raw else _FLOATS)
    ]
    _report(problems, origin)


def _name_problems(mappings: Sequence[WeightMapping], names: Set[str]) -> dict[str, list[str]]:
    return {
        "missing": [mapping.name for mapping in mappings if mapping.name not in names],
        "not part of the model": sorted(names - {mapping.name for mapping in mappings}),
    }


def _report(problems: Mapping[str, Sequence[str]], origin: str) -> None:
    if lines := [f"{problem}: {_some(names)}" for problem, names in problems.items() if names]:
        raise CheckpointError("\n  ".join([f"{origin}: the tensors don't match the model's description", *lines]))


def equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two stored tensors hold the same values."""
    size = math.prod(first.shape)
    return first.shape == second.shape and all(
        torch.equal(*(each.read([min(PIECE, size - start)], start).float() for each in (first, second)))
        for start in range(0, size, PIECE)
    )


def _some(names: Sequence[str]) -> str:
    return "; ".join(names[:_SHOWN]) + (f"; and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
