"""Predicts a candidate's speed without compiling it, by adding up the measured times of its blocks, embedding and head.

A probe is a small model around one block. It is compiled once, and serves every depth and schedule.
A model's footprint is the number of bytes that one step of it reads. A probe alone would fit the processor's caches,
where a large model does not. So each probe is timed at several footprints, by reading other memory between its steps.
Times are kept as multiples of a reference's (see `drift`), and its usual time on this machine turns them into seconds.
"""

import contextlib
import inspect
import json
import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from blockloom.blocks.contract import BLOCKS
from blockloom.common.diskcache import cache_folder
from blockloom.common.errors import BlockloomError, SpecError
from blockloom.common.files import write_file
from blockloom.common.progress import Progress, silent
from blockloom.compile.regions import check_backend
from blockloom.engine.profiling import machine_name
from blockloom.graphs.devices import Device, resolve_device
from blockloom.specs import BlockSpec, ModelSpec, estimate, load_spec
from blockloom.specs.base import DTYPE_BYTES
from blockloom.specs.block import parse_block
from blockloom.specs.loading import SpecSource
from blockloom.specs.model import parse_spec
from blockloom.specs.writing import brief

from .candidates import design_of, digest
from .drift import Reference, relative_times
from .space import Space, Workload
from .timing import Stopwatch, code_version, speeds

_VERSION = 2  # of the stored measurements
_FOOTPRINTS = {"prefill": [2**19, 2**23, 2**27], "decode": [2**power for power in range(17, 29)]}
_ROUNDS = 5
_REFERENCE_RUNS = 51  # of which the reference's usual time is the median
_CLEARLY_FASTER = 0.8  # a reference that takes less than this share of its stored time shows that one to be too slow
_PROBE_VOCABULARY = 1024  # with a larger head, a small block's time would be lost in the noise
_STACK_BYTES, _STACK_LAYERS = (2**20, 2**22, 2**26), 8  # a block is stacked to fill each size, up to this depth
_FEW = 4  # a field with up to this many values is measured at each
_DAMAGED = (OSError, ValueError, LookupError, TypeError)  # what a missing or damaged file raises; it is measured again

_STUB = parse_block({"kind": "mlp", "intermediate_size": 16})  # a model needs at least one block

Curves = dict[str, list[float]]
"""For each phase, the time at each of its footprints, as a multiple of the reference's."""


def coarse_fields(space: Space) -> set[str]:
    """The names of the fields that take too many values to measure each."""
    return {
        path.rpartition(".")[2]
        for path, dimension in space.vary.items()
        if not dimension.coordinates or len(dimension.coordinates) > _FEW
        if not path.startswith(("schedule", "num_layers"))
    }


class Predictor:
    """Prefill and decode speed on this machine, in tokens a second. Measurements are kept on disk.

    Fields named in `coarse` are measured only at powers of two, and interpolated; those that hold a real number, such
    as a dropout rate, are measured at their default.
    """

    def __init__(
        self,
        workload: Workload | None = None,
        coarse: Collection[str] = (),
        device: Device | None = None,
        backend: str = "inductor",
        progress: Progress = silent,
    ) -> None:
        self.workload, self.coarse, self.device = workload or Workload(), coarse, resolve_device(device)
        check_backend(backend, self.device)
        self.backend, self.progress = backend, progress
        self.machine = machine_name(self.device, backend)
        self._setting = digest([_VERSION, self.machine, code_version(), self.workload.model_dump()])
        self.probes_timed, self._trusts_disk = 0, True
        self._curves: dict[str, Curves] = {}
        self._parts: dict[Any, dict[str, np.ndarray]] = {}

    @property
    def key(self) -> str:
        """Speeds can be compared if they come from predictors with the same key."""
        return digest([self._setting, self._usual_seconds])

    def predict(self, source: SpecSource) -> dict[str, float]:
        spec = load_spec(source)
        inner = {"name", "num_layers", "blocks", "schedule", "spout", "prefix_lm"}
        outer = spec.model_dump(mode="json", exclude_defaults=True, exclude=inner)
        around = self._part(outer, None)  # the embedding, the head and the engine's own work, timed with a stub
        stub = self._part(outer, _STUB)
        blocks = {name: self._part(outer, _standalone(spec.blocks[name])) for name in spec.uses}
        prefilled = Counter(branch.name for branch in spec.branches if branch.layer not in spec.stateless_tail)
        footprint = math.log(self._footprint(spec))
        times = {}
        for phase, footprints in _FOOTPRINTS.items():
            uses = prefilled if phase == "prefill" else spec.uses
            parts = [(1, around), (-1, stub), *((count, blocks[name]) for name, count in uses.items())]
            curve = np.sum([count * part[phase] for count, part in parts], axis=0)
            floor = around[phase] / 2  # differences of noisy timings could fall below zero
            times[phase] = float(np.interp(footprint, np.log(footprints), np.maximum(curve, floor)))
            times[phase] *= self._usual_seconds
        return speeds(self.workload, **times)

    def measure(self, source: SpecSource) -> dict[str, float]:
        """The same figures from the whole model, compiled, and corrected for drift in the same way."""
        watch = Stopwatch(load_spec(source), self.workload, self.device, self.backend, self.progress)
        (prefill,) = relative_times([watch.prefill], self._reference, 7)
        (decode,) = relative_times([watch.decode], self._reference, 15)
        return speeds(self.workload, prefill * self._usual_seconds, decode * self._usual_seconds)

    def retime(self) -> None:
        """From now on, time the reference and each block again when they are next needed."""
        self._curves, self._parts, self._trusts_disk = {}, {}, False
        vars(self).pop("_usual_seconds", None)

    @cached_property
    def _other_memory(self) -> torch.Tensor:
        return torch.ones(_FOOTPRINTS["decode"][-1] // 4, device=self.device)

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._other_memory)

    @cached_property
    def _usual_seconds(self) -> float:
        """The reference's time. It is stored, so that a resumed study gets the same speeds as before.

        A stored time is replaced if the machine is now clearly faster, since it then came from a slow spell.
        """
        now = statistics.median(self._reference() for _ in range(_REFERENCE_RUNS))
        path = cache_folder("speeds") / f"reference-{digest([_VERSION, self.machine, torch.__version__])}.json"
        with contextlib.suppress(*_DAMAGED):
            stored = float(json.loads(path.read_bytes())["seconds"])
            if self._trusts_disk and 0 < _CLEARLY_FASTER * stored < now:
                return stored
        _store(path, {"seconds": now})
        return now

    def _footprint(self, spec: ModelSpec) -> int:
        load = self.workload
        cost = estimate(spec, load.context, load.batch_size, load.dtype)
        # A step reads only a few rows of a lookup table, and only the experts that the batch's tokens visit.
        table_rows = (0 if spec.head.tied else spec.vocab_size) + (spec.learned_positions or 0)
        unread = table_rows * spec.hidden_size
        visited = min(cost.parameters - unread, load.batch_size * (cost.active_parameters - unread))
        return visited * DTYPE_BYTES[load.dtype] + cost.kv_cache_bytes + cost.state_bytes

    def _part(self, outer: dict[str, Any], block: BlockSpec | None) -> dict[str, np.ndarray]:
        """The time that one block adds to a model with these `outer` fields. With None, the time of a model that
        has only the stub block.
        """
        key = json.dumps(outer), block
        if key not in self._parts:
            if block is not None:
                outer = outer | {"vocab_size": min(outer["vocab_size"], _PROBE_VOCABULARY), "head": {}}
            exact = _probe(outer, block, 1)
            try:
                low, high = (parse_spec(self._rounded(brief(exact), way), "probe") for way in (math.floor, math.ceil))
            except SpecError:  # as when three heads divide no power of two
                low = high = exact
            # Interpolate between the two measured sizes, linearly in the amount of arithmetic.
            work = [self._work(probe, block) for probe in (exact, low, high)]
            share = min(1, max(0, (work[0] - work[1]) / (work[2] - work[1]))) if work[2] != work[1] else 0
            ends = [self._own_time(probe) for probe in (low, high if share else low)]
            self._parts[key] = {phase: (1 - share) * ends[0][phase] + share * ends[1][phase] for phase in _FOOTPRINTS}
        return self._parts[key]

    def _rounded(self, data: dict[str, Any], way: Callable[[float], int]) -> dict[str, Any]:
        """A spec's data with each coarse field moved to a power of two, by `math.floor` or `math.ceil`."""
        rounded = {}
        for field, value in data.items():
            if isinstance(value, dict):
                rounded[field] = self._rounded(value, way)
            elif field not in self.coarse or type(value) not in (int, float) or value == 0:
                rounded[field] = value
            elif isinstance(value, int):
                rounded[field] = 2 ** way(math.log2(value))
        return rounded

    def _work(self, probe: ModelSpec, block: BlockSpec | None) -> int:
        if block is None:
            return probe.vocab_size * probe.hidden_size
        return probe.blocks[block.kind].flops(probe.hidden_size, self.workload.context)

    def _own_time(self, probe: ModelSpec) -> dict[str, np.ndarray]:
        """The time of the probe's block alone: that of a stack of it, less that of the model around, per layer."""
        outer = brief(probe)
        bare = _probe(outer, None, 0)
        around = {phase: np.array(curve) for phase, curve in self._timed(bare).items()}
        if len(probe.placements) == 1:
            return around
        block, size = probe.placements[1].block, max(1, self._footprint(probe) - self._footprint(bare))
        own: dict[str, np.ndarray] = {}
        # A deeper stack gives a less noisy time per layer, but only for footprints that are at least its own.
        for layers in sorted({max(1, min(_STACK_LAYERS, room // size)) for room in _STACK_BYTES}):
            stack = _probe(outer, block, layers)
            for phase, curve in self._timed(stack).items():
                each = np.maximum(np.array(curve) - around[phase], 0) / layers
                fits = np.array(_FOOTPRINTS[phase]) >= self._footprint(stack)
                own[phase] = np.where(fits, each, own.get(phase, each))
        return own

    def _timed(self, probe: ModelSpec) -> Curves:
        key = digest([self._setting, design_of(probe), [_source(block) for block in probe.blocks.values()]])
        if key in self._curves:
            return self._curves[key]
        path = cache_folder("speeds") / f"{key}.json"
        with contextlib.suppress(*_DAMAGED):
            stored = json.loads(path.read_bytes())
            curves = {p: [float(stored[p][i]) for i in range(len(sizes))] for p, sizes in _FOOTPRINTS.items()}
            if self._trusts_disk and all(0 < value < math.inf for curve in curves.values() for value in curve):
                return self._curves.setdefault(key, curves)
        self._curves[key] = self._time(probe)
        _store(path, self._curves[key])
        return self._curves[key]

    def _time(self, probe: ModelSpec) -> Curves:
        self.progress(f"Timing {probe.name} at width {probe.hidden_size}")
        self.probes_timed += 1
        watch, own = Stopwatch(probe, self.workload, self.device, self.backend, self.progress), self._footprint(probe)
        curves = {}
        for phase, footprints in _FOOTPRINTS.items():
            extras = [max(0, footprint - own) // 4 for footprint in footprints]
            timings = {extra: partial(getattr(watch, phase), self._other_memory[:extra].sum) for extra in extras}
            times = dict(zip(timings, relative_times(list(timings.values()), self._reference, _ROUNDS), strict=True))
            curves[phase] = [times[extra] for extra in extras]
        return curves


def _store(path: Path, data: object) -> None:
    with contextlib.suppress(BlockloomError):  # if the disk is full, it is timed again next time
        # Only we name a file after a digest in this folder, so even a damaged one is ours to replace.
        write_file(path, json.dumps(data), lambda existing: True)


def _standalone(block: BlockSpec) -> BlockSpec:
    """The block with its own weights, keys and values, so that a probe can stack it."""
    unshared = {"weight_sets": None} if block.kv_source is None else {"weight_sets": None, "kv_from": None}
    return block.model_copy(update=unshared)


def _probe(outer: dict[str, Any], block: BlockSpec | None, layers: int) -> ModelSpec:
    """A stub, and then layers of the block."""
    blocks: dict[str, BlockSpec] = {"a stub": _STUB}
    schedule: dict[str, list[Any]] = {"mixer": [], "ffn": [{"use": "a stub", "stop": 1}]}
    if block is not None:
        blocks[block.kind] = block
        schedule[block.slot].append({"use": block.kind, "start": 1})
    name, depth = (f"{layers} × {block.kind}", 1 + layers) if block else ("the embedding and head", 1)
    return parse_spec(outer | {"name": name, "num_layers": depth, "blocks": blocks, "schedule": schedule}, "probe")


def _source(block: BlockSpec) -> str:
    """The source code of the block's kind, so that a user's edit to their own block is timed again."""
    try:
        return Path(inspect.getfile(BLOCKS[block.kind])).read_text(errors="replace")
    except (KeyError, OSError, TypeError):  # as in a notebook
        return ""
