"""Our own format: a manifest, and the model's tensors exactly as they stand."""

from pathlib import Path
from typing import Any

from blockloom.specs.cost import dtype_name
from blockloom.specs.families.generation import parse_settings
from blockloom.specs.loading import CHECKPOINT_VERSION, MANIFEST, read_manifest
from blockloom.specs.model import parse_spec

from ..model import Model
from . import context
from .links import Link, own_links
from .stored import Outgoing, Stored


class NativeReader:
    """What a folder's manifest says."""

    def __init__(self, folder: Path, origin: str) -> None:
        origin = f"{origin}/{MANIFEST}"
        manifest = read_manifest(folder, origin)
        self.spec = parse_spec(manifest.get("spec"), origin)
        self.generation = parse_settings(manifest.get("generation", {}), origin)
        self.dtype = manifest.get("dtype")
        self.context_length = manifest.get(context.KEY)

    def link(self, model: Model, stored: dict[str, Stored]) -> list[Link]:
        """The skeleton's links. The maps that were saved with scales become int8."""
        model.expect_scales(stored)
        return own_links(model)


def export_native(model: Model) -> tuple[dict[str, dict[str, Any]], list[Outgoing]]:
    """The JSON files and the tensors."""
    manifest = {
        "format_version": CHECKPOINT_VERSION,
        "spec": model.spec.to_dict(),
        "dtype": dtype_name(model.dtype),
        "generation": model.generation.model_dump(mode="json"),
    }
    return {MANIFEST: manifest | context.declared(model)}, [
        link.outgoing(link.tensor.dtype) for link in own_links(model)
    ]
