"""Getting a model: fresh from a spec, or from a checkpoint."""

from functools import partial

from .compile.quantize import Quantize, prepare_skeleton
from .graphs import building
from .graphs.building import Device, Dtype
from .graphs.checkpoints import read_checkpoint
from .graphs.model import Model
from .specs import load_spec
from .specs.loading import SpecSource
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
