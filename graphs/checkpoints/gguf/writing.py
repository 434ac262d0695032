"""Writing a GGUF file, a piece of a tensor at a time."""

import math
import os
from importlib import import_module
from pathlib import Path
from types import EllipsisType, ModuleType

import numpy as np

from blockloom.common.errors import BackendError, InputError
from blockloom.common.files import is_replaceable, replacing_file, require_replaceable
from blockloom.common.hub import Source
from blockloom.common.reading import read_bytes
from blockloom.specs.families.gguf import gguf_architecture

from ...model import Model
from ...tokenizers import Tokenizer, load_tokenizer
from ..ownership import would_lose_trained_weights
from ..savable import require_matches_spec
from ..stored import raw_bytes
from .architectures import add_settings
from .encodings import Weights, encoded_tensors, own_encoding
from .sampling import add_sampling
from .vocabulary import add_vocabulary

_FILE_TYPES: dict[Weights, str] = {
    "f32": "ALL_F32",
    "f16": "MOSTLY_F16",
    "bf16": "MOSTLY_BF16",
    "q8_0": "MOSTLY_Q8_0",
    "q4_0": "MOSTLY_Q4_0",
}
_RANDOM_WEIGHTS = "blockloom.random_weights"


def _import_gguf() -> ModuleType:
    try:
        return import_module("gguf")
    except ImportError:
        raise BackendError("writing GGUF needs the gguf package: pip install gguf") from None


def require_gguf_tokenizer(model: Model) -> None:
    """Refuse, before long work on the model, a tokenizer that `write_gguf` would refuse."""
    tokenizer = model.own_tokenizer() if model.has_tokenizer else None
    add_vocabulary(_import_gguf().GGUFWriter(None, "llama"), tokenizer, model.spec.vocab_size, model.generation)


def write_gguf(
    model: Model,
    path: Source,
    weights: Weights | None = None,
    tokenizer_folder: Source | EllipsisType | None = ...,
    tokenizer: Tokenizer | None = None,
    *,
    random_weights: bool = False,
) -> None:
    """Write one file for llama.cpp. `weights` encodes the large matrices; None follows the model.

    The vocabulary is that of `tokenizer`, or else of the one in `tokenizer_folder`, or else of the model's own.
    With `tokenizer_folder=None`, the file takes token ids only. `random_weights` is as for `save`.
    """
    if weights is not None and weights not in _FILE_TYPES:
        raise InputError(f"weights must be one of {', '.join(_FILE_TYPES)}, not {weights!r}")
    gguf = _import_gguf()
    require_matches_spec(model)
    path, arch, weights = Path(path).expanduser(), gguf_architecture(model.spec), weights or own_encoding(model)
    require_replaceable(path, _is_gguf)
    if random_weights and path.is_file() and not is_replaceable(path, _has_random_weights):
        raise would_lose_trained_weights(path)
    if tokenizer is None and tokenizer_folder is ...:
        tokenizer = model.own_tokenizer() if model.has_tokenizer else None
    elif tokenizer is None and isinstance(tokenizer_folder, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer_folder)

    writer = gguf.GGUFWriter(None, arch)
    if random_weights:
        writer.add_bool(_RANDOM_WEIGHTS, True)  # near the start, where `_has_random_weights` looks
    add_sampling(writer, model.generation)
    add_settings(writer, model)
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[weights]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, tokenizer, model.spec.vocab_size, model.generation)
    plan = list(encoded_tensors(model, arch, weights))
    for tensor in plan:
        kind = gguf.GGMLQuantizationType[tensor.encoding.upper()]
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)

    with replacing_file(path, _is_gguf) as draft:
        try:
            writer.write_header_to_file(draft)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        with draft.open("ab") as file:
            file.write(bytes(-file.tell() % writer.data_alignment))
            for tensor in plan:
                for piece in tensor.pieces:
                    file.write(raw_bytes(piece.cpu().contiguous()))
                file.write(bytes(-file.tell() % writer.data_alignment))


def _is_gguf(path: Path) -> bool:
    return read_bytes(path, 4).startswith(b"GGUF")


def _has_random_weights(path: Path) -> bool:
    return _RANDOM_WEIGHTS.encode() in read_bytes(path, 256)
