"""What peft needs of a model before it can add LoRA to it. peft does the rest, and is not imported here."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from blockloom.blocks import Linear
from blockloom.blocks.experts import Routed
from blockloom.common.errors import InputError
from blockloom.graphs.model import Model

if TYPE_CHECKING:
    from peft import PeftConfig

_CLASSIFIER = "head.out"


class AdaptableLinear(Linear, nn.Linear):  # type: ignore[misc]
    """Our linear layer, with its own kernels, as the `nn.Linear` that peft looks for."""

    @property
    def in_features(self) -> int:  # type: ignore[override]
        # peft asks for this before it changes the layer. Merging into quantised weights would round the adapter away.
        if not self.weight.is_floating_point():
            raise InputError(
                "an adapter needs floating-point weights: load the model without `quantize`,"
                " and quantise it after merging"
            )
        return self.shape[1]

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return self.weight.shape[0]


def expose_linear_layers(model: Model) -> None:
    """Make the model's plain linear layers instances of `nn.Linear`, in place. They compute what they did before.

    Embeddings, routers, stacks of experts and a classifier's last layer stay as they are, so `"all-linear"` passes
    over them, as it does in transformers' own models.
    """
    skipped = [module.router for module in model.modules() if isinstance(module, Routed)]
    if model.spec.head.num_labels and model.head.out is not None:
        skipped.append(model.head.out)
    for module in model.modules():
        if type(module) is Linear and module.weight.ndim == 2 and module not in skipped:
            module.__class__ = AdaptableLinear


def train_classifier_whole(configs: Mapping[str, "PeftConfig"]) -> None:
    """peft trains and saves a classifier's last layer whole, but finds it only under transformers' names."""
    for config in configs.values():
        names = getattr(config, "modules_to_save", None)
        if config.task_type == "SEQ_CLS" and names is not None and _CLASSIFIER not in names:
            names.append(_CLASSIFIER)


def mark_weights_changed(model: Model) -> None:
    """peft writes weights through `.data`, which leaves the version counters that an engine watches as they were."""
    torch.autograd.graph.increment_version(list(model.parameters()))
