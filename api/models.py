"""Getting a model: fresh from a spec, or from a checkpoint."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from .compile.quantize import Quantize, prepare_skeleton
from .graphs import building
from .graphs.checkpoints import read_checkpoint
from .graphs.devices import Device, Dtype
from .graphs.model import Model
from .specs import load_spec
from .specs.loading import SpecSource, is_checkpoint
from .specs.sources import Source


def build(
    spec: SpecSource,
    seed: int | None = 0,
    dtype: Dtype | None = None,
    device: Device | None = None,
    quantize: Quantize = None,
) -> Model:
    """A model with fresh weights, in eval mode, in float32 unless `dtype` says otherwise.

    A seed gives the same weights in every dtype, up to rounding. `seed=None` draws from torch's own random state.
    """
    prepare = partial(prepare_skeleton, quantize=quantize)
    return building.build(load_spec(spec), seed, dtype or "float32", device, prepare)


def load(source: Source, dtype: Dtype | None = None, device: Device | None = None, quantize: Quantize = None) -> Model:
    """The model in a checkpoint folder or hub repository, in eval mode. `dtype=None` keeps the checkpoint's."""
    return read_checkpoint(source, dtype, device, partial(prepare_skeleton, quantize=quantize))


def obtain(
    source: SpecSource,
    overrides: Mapping[str, Any] | None,
    dtype: Dtype | None,
    device: Device | None,
    quantize: Quantize,
    fresh_dtype: Dtype = "float32",
    seed: int = 0,
) -> Model:
    """The model of a checkpoint, or a fresh one for any other source, with spec fields overridden."""
    if isinstance(source, str | os.PathLike) and is_checkpoint(source):
        return read_checkpoint(source, dtype, device, partial(prepare_skeleton, quantize=quantize), overrides)
    return build(load_spec(source).replace(overrides or {}), seed, dtype or fresh_dtype, device, quantize)
