"""The benchmark's procedure: see what the peers can run, warm up, and then time all designs and systems in turns."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from blockloom.common.arguments import Length
from blockloom.common.errors import BackendError, InputError
from blockloom.graphs.model import Model
from blockloom.graphs.modules import formats_of
from blockloom.specs import load_spec
from blockloom.specs.loading import SpecSource

from .design import Design
from .limits import Limits, Probes, median_limits
from .memory import memory_in_use
from .plan import BenchOptions, Case, Plan
from .report import Comparison, Report

Source = Model | SpecSource


def benchmark(
    source: Source,
    against: str | Sequence[str] = (),
    batch_sizes: Sequence[int] = (1,),
    contexts: Sequence[Length] = (16, 512),
    new_tokens: int = 64,
    repeats: int = 5,
    **options: Unpack[BenchOptions],
) -> Report:
    """Time prefill and decode for each batch size and prompt length. A spec gets random weights, in bfloat16.

    `against` names peers, which get the same weights. Of a model that is split over ranks, the report gives this
    rank's memory and limits.
    """
    (report,) = _run([(None, source)], Plan(against, batch_sizes, contexts, new_tokens, repeats, options))
    return report


def compare(
    sources: Sequence[Source] | Mapping[str, Source],
    against: str | Sequence[str] = (),
    batch_sizes: Sequence[int] = (1,),
    contexts: Sequence[Length] = (16, 512),
    new_tokens: int = 64,
    repeats: int = 5,
    **options: Unpack[BenchOptions],
) -> Comparison:
    """`benchmark` for several designs, which take turns. A mapping gives each its name in the results."""
    if isinstance(sources, str) or not isinstance(sources, Sequence | Mapping) or not sources:
        raise InputError("compare takes a list of sources, or a dict from names to sources")
    plan = Plan(against, batch_sizes, contexts, new_tokens, repeats, options)
    if isinstance(sources, Mapping):
        return Comparison(_run([(str(name), source) for name, source in sources.items()], plan))
    return Comparison(_run(list(zip(_names(sources), sources, strict=True)), plan))


def _names(sources: Sequence[Source]) -> list[str]:
    """The last part of each path or hub id, and otherwise the spec's name. Names that collide get numbers."""
    names = []
    for source in sources:
        if isinstance(source, str | os.PathLike):
            names.append(Path(os.path.abspath(source)).name.removesuffix(".yaml"))
        else:
            names.append((source.spec if isinstance(source, Model) else load_spec(source)).name)
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _run(sources: Sequence[tuple[str | None, Source]], plan: Plan) -> list[Report]:
    devices = {plan.check(source) for _, source in sources}
    if len({device.type for device in devices}) > 1:
        raise InputError(f"the designs must run on one kind of device, not {' and '.join(sorted(map(str, devices)))}")
    runtime_bytes = memory_in_use(devices.pop())
    with contextlib.ExitStack() as stack:
        designs = [Design(source, name, plan, stack) for name, source in sources]
        for peer in plan.against:
            reasons = [design.try_peer(peer) for design in designs]
            if all(reasons):
                raise BackendError(str(reasons[0]))
        for design in designs:
            design.try_programs()
        for design in designs:
            design.warm_up()

        plan.progress("Measuring the machine")
        probes = Probes(
            designs[0].model.dtype, designs[0].model.device, any(formats_of(each.engine.model) for each in designs)
        )
        measured: dict[Case, list[Limits]] = {}
        for case in plan.cases:
            plan.progress(f"Timing {case[0]} × {case[1]:,} tokens")
            for _ in range(plan.repeats):
                measured.setdefault(case, []).append(probes.measure())
                for design in designs:
                    if case in design.cases:
                        design.time(case)
        for load in plan.loads:
            plan.progress(f"Timing {load[0]} clients with prompts of {load[1]:,} tokens")
            for _ in range(plan.repeats):
                for design in designs:
                    if load in design.loads:
                        design.time_load(load)

    limits = {case: median_limits(own) for case, own in measured.items()}
    overall = median_limits([each for own in measured.values() for each in own])
    return [design.report(limits, overall, runtime_bytes) for design in designs]
