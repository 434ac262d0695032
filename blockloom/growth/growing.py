"""`grow`: build the changed spec, fill it from the source, calibrate it, and measure what changed."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from blockloom.common.arguments import Length, as_length
from blockloom.common.errors import InputError
from blockloom.common.hub import Source, check_revision
from blockloom.common.progress import Progress, silent
from blockloom.compile.quantize import inference_copy
from blockloom.data import Corpus, Data
from blockloom.graphs.building import build
from blockloom.graphs.checkpoints import read_checkpoint
from blockloom.graphs.devices import Dtype, resolve_dtype
from blockloom.graphs.model import Model
from blockloom.specs.loading import SpecSource

from . import text
from .ends import fill_ends
from .layers import calibrate, fill_layers
from .probe import MAX_PROBE_LENGTH, compare, tokens_before_change
from .report import GrowthReport
from .target import plan

_CHECK_LENGTH = 16  # random tokens, which are enough to check that the output is unchanged
_PROBE_LENGTH = 256  # tokens of text, on which a changed output is measured


@torch.no_grad()
def grow(
    source: Model | Source,
    changes: SpecSource | None = None,
    *,
    append: Mapping[str, int] | None = None,
    layers: Sequence[int | None] | None = None,
    data: Data | Corpus | None = None,
    text_field: str | None = None,
    calibration_tokens: Length = 8192,
    length: Length = 512,
    dtype: Dtype | None = None,
    seed: int = 0,
    revision: str | None = None,
    progress: Progress = silent,
) -> tuple[Model, GrowthReport]:
    """A new model, in eval mode, with the weights of a model or checkpoint wherever they fit, and a report.

    `changes` is a spec, or overrides as `spec.replace` takes them. `layers` gives each of its layers' index in the
    source, or None for a new one; by default they are matched by their blocks. `append` then adds layers, by block
    name or kind: `{"ext": 2}`.

    Some conversions are fitted on text: about `calibration_tokens` of `data`, in rows of `length` tokens. Without
    `data`, the source samples that text itself.
    """
    calibration_tokens = as_length("calibration_tokens", calibration_tokens)
    length = as_length("length", length, minimum=2)
    source = _open(source, dtype, revision)
    spec, origins = plan(source.spec, changes, append, layers)
    model = build(spec, seed, resolve_dtype(dtype or source.dtype), source.device)
    model.copy_metadata_from(source)
    report = GrowthReport()
    pairs, to_calibrate = fill_layers(source, model, origins, report)
    fill_ends(source, model, pairs, report)

    probe_length = _CHECK_LENGTH if report.unchanged else min(length, _PROBE_LENGTH)
    hidden_for = 0 if report.unchanged else tokens_before_change(source.spec, spec, pairs)
    if hidden_for < MAX_PROBE_LENGTH:
        probe_length = min(max(probe_length, 2 * hidden_for), MAX_PROBE_LENGTH)
    for positions in filter(None, (source.spec.learned_positions, spec.learned_positions)):
        length, probe_length = min(length, positions), min(probe_length, positions)
    if to_calibrate and length < 2:
        raise InputError("calibration needs rows of at least 2 tokens, and learned_positions is 1")
    sizes = text.Sizes(math.ceil(calibration_tokens / length) if to_calibrate else 0, max(length, 2), probe_length)

    if data is not None:
        ids = text.from_data(source, data, text_field, sizes, seed)
    elif source.spec.head.num_labels or (report.unchanged and not to_calibrate):
        ids = text.random_tokens(source, sizes, seed)
    else:
        progress("Sampling text from the source; giving data is faster")
        ids = text.sampled_by(source, sizes, seed)
    if to_calibrate:
        progress(f"Calibrating {len(to_calibrate)} blocks")
        calibrate(source, model, to_calibrate, ids.calibration, progress)
        report.calibration = f"{ids.calibration.numel():,} tokens of {ids.origin}"

    if source.spec.head.num_labels != spec.head.num_labels:
        report.probe = "not measured, since the heads differ"
    elif hidden_for >= MAX_PROBE_LENGTH:
        report.probe = f"not measured, since a change takes effect only after {hidden_for:,} tokens"
    else:
        progress("Comparing the two models")
        report.probe = f"{probe_length:,} tokens of {ids.origin}"
        _measure(source, model, ids.probe, report)
    return model, report


def _open(source: Model | Source, dtype: Dtype | None, revision: str | None) -> Model:
    """The source in eval mode. A caller's own model is left in the mode that it is in."""
    if not isinstance(source, Model):
        return read_checkpoint(source, dtype, revision=revision)
    check_revision(source, revision)
    if source.device.type == "meta":
        raise InputError("a model on the meta device has no weights to grow from")
    if source.is_divided:
        raise InputError("grow takes a model that is whole and on one device: give it the checkpoint instead")
    return inference_copy(source, None)


def _measure(source: Model, model: Model, probe: Tensor, report: GrowthReport) -> None:
    report.difference, report.kl = compare(source, model, probe)
    # The specs alone can be wrong about "unchanged", as with a large norm.eps or a kind from another package.
    rounding = 1e-3 if min(source.dtype.itemsize, model.dtype.itemsize) > 2 else 5e-2
    if report.unchanged and report.difference > rounding:
        report.change("the logits differ by more than rounding explains")
