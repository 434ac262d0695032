"""Loading a checkpoint: read its description, check its tensors against that, allocate the model, and fill it."""

import math
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from blockloom.common.consistent import read_consistently
from blockloom.common.errors import CheckpointError, InputError
from blockloom.common.hub import Source, commit_of, fetch, read_json
from blockloom.specs import ModelSpec, estimate
from blockloom.specs.families.family import UNQUANTIZED
from blockloom.specs.loading import (
    ADAPTER_CONFIG,
    CONFIG,
    MANIFEST,
    description_file,
    folder_advice,
    presets,
)
from blockloom.specs.problems import clip

from ..building import Place, Prepare, allocate, forked_rng, skeleton, unit_devices
from ..devices import Dtype, resolve_device, resolve_dtype
from ..model import Model
from ..tokenizers import TOKENIZER_FILES
from .hugging_face import GENERATION_CONFIG, TransformersReader
from .mappings import WeightMapping
from .native import NativeReader
from .ownership import stale_files
from .reader import Reader
from .stored import StoredTensor
from .weights import check_names, check_tensors, open_weights

_QUANT_CONFIG = "hf_quant_config.json"  # where NVIDIA's ModelOpt describes FP8 and NVFP4 weights
_SMALL_FILES = (MANIFEST, CONFIG, GENERATION_CONFIG)
_OPTIONAL_FILES = (ADAPTER_CONFIG, _QUANT_CONFIG, *TOKENIZER_FILES)  # transformers caches a model without these
_MAX_SHORTFALL = 1000  # files this many times too small for their description are refused without listing its tensors


def read_checkpoint(
    source: Source,
    dtype: Dtype | None = None,
    device: Place = None,
    prepare: Prepare | None = None,
    overrides: Mapping[str, Any] | None = None,
    revision: str | None = None,
) -> Model:
    """The model in a folder or hub repository, in eval mode.

    `prepare` changes the model before it gets memory, as quantisation does. `overrides` replace fields of its spec,
    which must still describe the same tensors.
    """
    device = device if callable(device) else resolve_device(device)
    dtype = None if dtype is None else resolve_dtype(dtype)
    _check_source(source)
    origin = str(source)
    try:
        with ExitStack() as files:
            reader, stored = read_consistently(source, partial(_open, source, revision, overrides, files))
            _check_size(reader.spec, stored, origin)
            model = skeleton(reader.spec, dtype or _saved_dtype(reader.dtype, stored, origin))
            mappings = reader.map_weights(model, stored)
            check_tensors(mappings, stored, origin)
            if prepare:
                prepare(model)
            _fill(model, device, mappings, stored)
    except OSError as error:
        raise CheckpointError(f"{error.filename or source}: {error.strerror or error}") from error
    reader.restore_metadata(model)
    return model.eval()


def _check_source(source: Source) -> None:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a checkpoint is a folder or a hub id, not a {type(source).__name__}")
    path = os.path.expanduser(source)
    if source in presets() and not os.path.exists(path):
        raise CheckpointError(f"{source} is a preset, which has no weights: `build` gives it fresh ones")
    if os.path.isfile(path) and path.lower().endswith(".gguf"):
        raise CheckpointError(f"{source}: not a folder; Blockloom writes GGUF but does not read it")
    if os.path.isfile(path):
        advice = "give the folder that holds the weights, or `build` a spec or config for fresh ones"
        raise CheckpointError(f"{source}: not a folder; {advice}")


def _open(
    source: Source, revision: str | None, overrides: Mapping[str, Any] | None, files: ExitStack
) -> tuple[Reader, dict[str, StoredTensor]]:
    """Read the small files, and open the weights. From the hub, the weights are downloaded last."""
    files.close()  # those of an attempt that a save interrupted
    origin, folder = str(source), fetch(source, _SMALL_FILES, revision, optional=_OPTIONAL_FILES)
    described_by = description_file(folder)
    if described_by is None:
        raise CheckpointError(f"{origin}: holds neither {MANIFEST} nor {CONFIG}; {folder_advice(folder, origin)}")
    _refuse_adapter(folder, origin)
    if described_by == MANIFEST:
        _refuse_stale_manifest(folder, origin)
        reader: Reader = NativeReader(folder, origin)
    else:
        _refuse_quantized(folder, origin)
        reader = TransformersReader(folder, origin)
    if overrides:
        reader.spec = reader.spec.replace(overrides)

    def download(patterns: Sequence[str]) -> None:
        if commit := commit_of(source, folder):
            fetch(source, [described_by, *patterns], commit)  # the hub's client warns if no file matches

    return reader, open_weights(folder, origin, files, download, partial(_check_index, reader, origin))


def _refuse_adapter(folder: Path, origin: str) -> None:
    if (folder / ADAPTER_CONFIG).is_file():
        raise CheckpointError(
            f"{origin}: holds a LoRA or other PEFT adapter ({ADAPTER_CONFIG}), which loading does not apply; merge it "
            "with PEFT's `merge_and_unload`, or move it out of the folder to load the base weights alone"
        )


def _refuse_stale_manifest(folder: Path, origin: str) -> None:
    if stale := stale_files(folder):
        raise CheckpointError(
            f"{origin}: transformers saved a model here after Blockloom did, so {MANIFEST} is out of date; "
            f"move or delete {' and '.join(stale)} to load the model that {CONFIG} describes"
        )


def _refuse_quantized(folder: Path, origin: str) -> None:
    if (folder / _QUANT_CONFIG).is_file():
        settings = read_json(folder / _QUANT_CONFIG).get("quantization")
        if isinstance(settings, dict) and (method := settings.get("quant_algo")):
            raise CheckpointError(
                f"{origin}: {_QUANT_CONFIG} says that the weights are quantised ({clip(method)}); {UNQUANTIZED}"
            )


def _check_index(reader: Reader, origin: str, names: Collection[str], total_bytes: int) -> None:
    """Before shards are downloaded, check that their index lists the model's tensors."""
    if estimate(reader.spec).parameters > _MAX_SHORTFALL * total_bytes:
        return  # either the index gives no size, or `_check_size` will refuse the files
    listed = dict.fromkeys(
        names, StoredTensor((0,), torch.float32, lambda out, start: None)
    )  # only the names are known
    mappings = reader.map_weights(skeleton(reader.spec, torch.float32), listed)
    check_names(mappings, listed.keys(), origin)


def _fill(model: Model, device: Place, mappings: Sequence[WeightMapping], stored: Mapping[str, StoredTensor]) -> None:
    """Allocate the model, and read its tensors. A rank of a sharded model reads only its own shards."""
    devices = unit_devices(model, device)
    if devices["embedding"].type == "meta":
        return
    with forked_rng(devices, seed=0):  # allocation draws initial values for a few small tensors
        allocate(model, devices)
    paths = {module: path for path, module in model.named_modules()}
    of_values, as_stored = model.shard.tensors(model.spec), model.stored_shards(model.shard)
    for mapping in mappings:
        shards = as_stored if mapping.raw else of_values
        if shard := shards.get(f"{paths[mapping.module]}.{mapping.attribute}"):
            mapping.load_shard(stored[mapping.name], shard)
        else:
            mapping.load(stored[mapping.name])


def _check_size(spec: ModelSpec, stored: Mapping[str, StoredTensor], origin: str) -> None:
    """Refuse a description so far beyond the files that even listing its tensors could take hours."""
    described, held = estimate(spec).parameters, sum(math.prod(tensor.shape) for tensor in stored.values())
    if described > _MAX_SHORTFALL * held:
        raise CheckpointError(f"{origin}: describes {described:,} parameters, but its files hold only {held:,}")


def _saved_dtype(declared: object, stored: Mapping[str, StoredTensor], origin: str) -> torch.dtype:
    """The dtype that the checkpoint declares, or else that of most of its weights."""
    if declared in (None, "auto"):
        sizes = Counter({torch.float32: 0})
        for tensor in stored.values():
            if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
                sizes[tensor.dtype] += math.prod(tensor.shape)
        return sizes.most_common(1)[0][0]
    try:
        return resolve_dtype(str(declared))
    except InputError as error:
        raise CheckpointError(f"{origin}: {error}") from None
