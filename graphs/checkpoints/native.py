"""Our own format: a manifest, and the model's tensors unchanged."""

from pathlib import Path
from typing import Any

from blockloom.blocks.weight_formats import FORMATS, INT8
from blockloom.common.errors import CheckpointError
from blockloom.specs.cost import dtype_name
from blockloom.specs.families.generation import parse_settings
from blockloom.specs.loading import CHECKPOINT_VERSION, MANIFEST, check_version, read_description
from blockloom.specs.problems import clip

from ..model import Model
from ..modules import formats_of, linear_layers
from . import context, remote_code
from .mappings import WeightMapping, native_mappings
from .ownership import REMOTE_CODE
from .reader import Reader
from .savable import checkpoint_dtype
from .source_config import valid_fields
from .stored import StoredTensor, TensorToWrite

_SOURCE_CONFIG = "source_config"
_WEIGHT_FORMATS = "weight_formats"


class NativeReader(Reader):
    """Reads a folder's manifest."""

    def __init__(self, folder: Path, origin: str) -> None:
        description = read_description(folder, origin)
        super().__init__(folder, description)
        manifest, manifest_origin = description.data, f"{origin}/{MANIFEST}"
        self.generation = parse_settings(manifest.get("generation", {}), manifest_origin)
        if REMOTE_CODE in manifest:
            check_version(manifest[REMOTE_CODE], remote_code.VERSION, manifest_origin, REMOTE_CODE, "remote-code")
            self.generation = remote_code.current_generation(folder, self.generation, origin)
        self.dtype = manifest.get("dtype")
        self.context_length = manifest.get(context.KEY)
        self.source_config = manifest.get(_SOURCE_CONFIG, {})
        if not isinstance(self.source_config, dict):
            raise CheckpointError(f"{manifest_origin}: {_SOURCE_CONFIG} must be a JSON object")
        self.origin = manifest_origin
        self.formats = manifest.get(_WEIGHT_FORMATS, {}) if manifest["format_version"] > 1 else None
        if not isinstance(self.formats, dict | None):
            raise CheckpointError(f"{manifest_origin}: {_WEIGHT_FORMATS} must be a JSON object")

    def map_weights(self, model: Model, stored: dict[str, StoredTensor]) -> list[WeightMapping]:
        """Each tensor under its own name. Linear layers take the formats that the manifest names."""
        layers, formats = linear_layers(model), self.formats
        if formats is None:  # version 1 names no formats: a layer with scales is int8
            formats = {name: INT8.name for name in layers if f"{name}.scale" in stored}
        for name, format_name in formats.items():
            format, entry = FORMATS.get(str(format_name)), f"{self.origin}: {_WEIGHT_FORMATS}.{clip(name)}"
            if format is None:
                raise CheckpointError(f"{entry} must be {' or '.join(FORMATS)}, not {clip(format_name)}")
            if name not in layers or not format.layout.fits(layers[name].shape[-1]):
                raise CheckpointError(f"{entry}: the model has no such layer that could be {format.name}")
            layers[name].use_format(format)
        return native_mappings(model)


def export_native(model: Model) -> tuple[dict[str, dict[str, Any]], list[TensorToWrite]]:
    """The JSON files and the tensors."""
    manifest = {
        "format_version": CHECKPOINT_VERSION,
        "spec": model.spec.to_dict(),
        "dtype": dtype_name(checkpoint_dtype(model)),
        "generation": model.generation.to_dict(),
    }
    manifest |= context.declared(model)
    if formats := formats_of(model):
        manifest[_WEIGHT_FORMATS] = {name: format.name for name, format in formats.items()}
    if source_config := valid_fields(model.source_config, model.spec):
        manifest[_SOURCE_CONFIG] = source_config
    return {MANIFEST: manifest}, [mapping.to_write(mapping.tensor.dtype) for mapping in native_mappings(model)]
