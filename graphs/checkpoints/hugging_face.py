"""The Hugging Face format, as transformers saves it. Each family's tables translate its config and tensor names."""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from blockloom.common.errors import CheckpointError, SpecError
from blockloom.common.hub import read_json
from blockloom.specs import GenerationSettings, ModelSpec
from blockloom.specs.cost import dtype_name
from blockloom.specs.families import family_of, text_config
from blockloom.specs.families.generation import TOKEN_IDS, config_from_settings, settings_from_config
from blockloom.specs.families.tensors import TensorTable, locate
from blockloom.specs.loading import CONFIG, read_description

from ..building import skeleton
from ..model import Model
from . import context
from .mappings import WeightMapping, table_mappings
from .ownership import GENERATION_CONFIG as GENERATION_CONFIG
from .reader import Reader
from .savable import checkpoint_dtype
from .source_config import carried_fields, config_for
from .stored import StoredTensor, TensorToWrite
from .weights import equal

_TIED = "tie_word_embeddings"


class TransformersReader(Reader):
    """Reads `config.json` and `generation_config.json`."""

    def __init__(self, folder: Path, origin: str) -> None:
        description = read_description(folder, origin)
        super().__init__(folder, description)
        config = text_config(description.data)
        self.origin, self.family = origin, family_of(config, origin)
        self.source_config = carried_fields(config, self.spec)
        self.dtype = config.get("dtype") or config.get("torch_dtype")
        settings = self.family.complete(config)
        self.context_length = settings.get(context.KEY)
        if (folder / GENERATION_CONFIG).is_file():
            settings = {key: settings.get(key) for key in TOKEN_IDS} | read_json(folder / GENERATION_CONFIG)
        self.generation = settings_from_config(settings, origin)

    def map_weights(self, model: Model, stored: dict[str, StoredTensor]) -> list[WeightMapping]:
        """Each tensor under the name that the files use. Unused and duplicate tensors are removed from `stored`."""
        unused = [pattern.format(num_layers=self.saved_spec.num_layers) for pattern in self.family.unused_tensors]
        for name in [name for name in stored if any(fnmatchcase(name, pattern) for pattern in unused)]:
            del stored[name]
        table, mappings = _best_table(model, self.family.tables(self.spec), stored)
        if not self.spec.head.tied:
            return mappings
        embedding, head = _embedding_and_head(table, self.spec)
        if head in stored and embedding in stored and not equal(stored[embedding], stored[head]):
            if not self.saved_spec.head.tied:
                raise CheckpointError(f"{self.origin}: head.tied cannot be set, since {head} differs from {embedding}")
            self._untie(model)
            return table_mappings(model, table)
        if head in stored:  # a tied matrix may be stored under either of its names, or both
            stored.setdefault(embedding, stored.pop(head))
        return mappings

    def _untie(self, model: Model) -> None:
        """Give the skeleton a head of its own. As in transformers, the stored weights overrule the config's flag."""
        self.spec = model.spec = self.spec.replace({"head.tied": False})
        model.head = skeleton(self.spec, model.dtype).head
        flags = [_TIED, *(alias for alias, key in self.family.aliases.items() if key == _TIED)]
        self.source_config |= dict.fromkeys(flags, False)


def _embedding_and_head(table: TensorTable, spec: ModelSpec) -> list[str]:
    """Their names in the files."""
    return [locate(table, spec, f"{ours}.weight")[0][0].name for ours in ("embedding", "head.out")]


def _best_table(
    model: Model, tables: list[TensorTable], stored: dict[str, StoredTensor]
) -> tuple[TensorTable, list[WeightMapping]]:
    """The table that matches the most stored tensors, by name and then also by shape, with its mappings."""
    candidates = []
    for table in tables:
        mappings = table_mappings(model, table)
        present = [mapping for mapping in mappings if mapping.name in stored]
        fitting = sum(mapping.shape == stored[mapping.name].shape for mapping in present)
        if fitting == len(mappings):
            return table, mappings
        candidates.append(((len(present), fitting), table, mappings))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def export_transformers(
    model: Model, settings: GenerationSettings
) -> tuple[dict[str, dict[str, Any]], list[TensorToWrite]]:
    """The JSON files and the tensors. Quantised weights become the floating-point values that they stand for."""
    generation, dtype = config_from_settings(settings), checkpoint_dtype(model)
    try:
        config = {key: generation[key] for key in TOKEN_IDS} | config_for(model.spec, model.source_config)
    except SpecError as error:
        raise SpecError(f'{error}\nWith format="remote-code", transformers can open any spec.') from None
    config |= {"dtype": dtype_name(dtype), "torch_dtype": dtype_name(dtype), **context.declared(model)}
    family = family_of(config, model.spec.name)
    table = family.tables(model.spec)[0]
    mappings = table_mappings(model, table)
    if model.spec.head.tied and not family.can_tie_head:
        embedding, head = _embedding_and_head(table, model.spec)
        mappings += [replace(mapping, name=head) for mapping in mappings if mapping.name == embedding]
    # Tensors that a 16-bit model keeps in float32 are written in float32.
    tensors = [mapping.to_write(torch.promote_types(mapping.tensor.dtype, dtype)) for mapping in mappings]
    return {CONFIG: config, GENERATION_CONFIG: generation}, tensors
