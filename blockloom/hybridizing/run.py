"""`hybridize`: check the arguments, choose a design, teach it, save it, and measure it on text that it has not seen."""

import copy
import hashlib
import math
import os
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from pydantic import JsonValue, ValidationError

from blockloom.common.errors import InputError
from blockloom.common.hub import Source
from blockloom.common.progress import Progress, silent
from blockloom.compile.regions import at_full_speed, check_backend
from blockloom.data import Corpus, Data
from blockloom.data.encoding import Encoder
from blockloom.engine import Engine
from blockloom.engine.profiling import machine_name
from blockloom.evaluation import Evaluation, evaluate
from blockloom.graphs.checkpoints.gguf import require_gguf_tokenizer
from blockloom.graphs.devices import Device, Dtype
from blockloom.graphs.model import Model
from blockloom.specs.explaining import explain
from blockloom.specs.formats import check_format
from blockloom.specs.problems import report as report_problems
from blockloom.training.folder import locked
from blockloom.training.record import weights_digest

from .candidates import Candidates, Site, find_sites, read_candidates
from .choosing import Chooser, require_possible
from .costs import CostModel
from .design import Design, largest_window
from .distilling import distil
from .finalists import Finalists, Measured
from .folder import DISTILLATION, Folder
from .inputs import Texts, context_for, open_teacher, read_texts
from .library import Library
from .measuring import decode_speeds
from .passages import Passage, draw_passage
from .report import Distillation, HybridReport, sensitivities
from .settings import HybridizeOptions, Settings
from .space import RESTRICTED_FORMATS, Space

_SCORED_TOKENS = 24_576  # in all the passages on which candidates are scored, unless that makes too few or too many
_PASSAGES = 3, 8
_CALIBRATION = 8, 512  # rows and their length


@dataclass(frozen=True)
class HybridResult:
    model: Model
    report: HybridReport


def hybridize(
    source: Model | Source,
    data: Data | Corpus,
    output: Source | None = None,
    *,
    eval_data: Data | Corpus | None = None,
    text_field: str | None = None,
    candidates: Candidates | Source | None = None,
    revision: str | None = None,
    dtype: Dtype | None = None,
    device: Device | None = None,
    backend: str = "inductor",
    progress: Progress = silent,
    **options: Unpack[HybridizeOptions],
) -> HybridResult:
    """Turn a trained model into the closest hybrid that keeps to limits on its cache, parameters or speed.

    With `steps` or `minutes`, the hybrid is then distilled from the source. The `output` folder gets a checkpoint, its
    spec and a report, and the same call resumes a run that was cut short.
    """
    try:
        settings = Settings.model_validate(options)
    except ValidationError as error:
        raise InputError(str(report_problems(explain(error, Settings, options), "hybridize"))) from None
    check_format(settings.format)
    if output is not None and not isinstance(output, str | os.PathLike):
        raise InputError(f"output must be the path of a folder, not a {type(output).__name__}")
    path = None if output is None else Path(output).expanduser()
    Folder(path)  # a refusal comes before any work, and before the lock's file is made
    given = None if candidates is None else read_candidates(candidates)

    progress("Loading the teacher")
    teacher = open_teacher(source, revision, dtype, device, settings.distils)
    backend = at_full_speed(backend)
    check_backend(backend, teacher.device)
    if settings.format == "gguf":
        require_gguf_tokenizer(teacher)
    context, limits = context_for(teacher, settings), settings.limits
    sites = find_sites(teacher.spec, context, given, narrows_mlps=min(limits.parameters, limits.time) < math.inf)
    # A spout's projection has rows for each head, in the teacher's order, so the heads cannot be reordered.
    by_head = settings.by_head and teacher.spec.spout is None and settings.format not in RESTRICTED_FORMATS
    space = Space(CostModel(teacher.spec, sites, context, teacher.dtype), limits, settings.format, by_head)
    require_possible(replace(space, limits=limits._replace(time=math.inf)))  # the time needs a measurement first
    texts = read_texts(teacher, data, eval_data, text_field, context, settings, progress)

    with nullcontext() if path is None else locked(path, "hybridizing"):
        result = _Run(teacher, sites, space, texts, settings, Folder(path), backend, progress).finish()
    if isinstance(source, Model):  # or training the result would change the caller's model too
        return replace(result, model=result.model.with_state_dict(copy.deepcopy(result.model.state_dict())))
    return result


@dataclass
class _Run:
    teacher: Model
    sites: list[Site]
    space: Space
    texts: Texts
    settings: Settings
    folder: Folder
    backend: str
    progress: Progress

    def finish(self) -> HybridResult:
        folder, record = self.folder, self.folder.record
        record.require_same(self._scoring(), self._goal(), folder.path)
        if record.is_distilled and not self.settings.distils:
            raise InputError(
                f"{folder.path}: holds a distilled model, which this would replace; give its steps or minutes"
            )
        folder.start_clock()
        finalists, designs = self._choose()
        folder.stop_clock()

        chosen = next(measured for measured in designs if measured.is_chosen)
        student, distillation = self._library.student(chosen.design), None
        if self.settings.distils:
            taught, steps = self._distil(chosen.design)
            quality = finalists.quality_of(taught)
            distillation = Distillation(steps, quality, is_kept=quality.loss < chosen.quality.loss)
            student = taught if distillation.is_kept else student
        self.progress("Saving the hybrid")
        folder.save_model(student, self.settings.format, is_distilled=distillation is not None and distillation.is_kept)

        evaluation = self._evaluate(student)
        self.progress("Timing the teacher and the student")
        machine = machine_name(self.teacher.device, self.backend)
        report = HybridReport(
            student.spec,
            self.sites,
            sensitivities(self.sites, *record.scores()),
            designs,
            distillation,
            evaluation,
            self._speeds(student),
            machine,
            record.seconds,
        )
        folder.save_report(report)
        return HybridResult(student, report)

    def _choose(self) -> tuple[Finalists, list[Measured]]:
        record, save, seed = self.folder.record, self.folder.save_record, self.settings.seed
        space = self.space if math.isinf(self.space.limits.time) else self._timed_space()
        least, most = _PASSAGES
        count = self.settings.passages or min(max(least, _SCORED_TOKENS // self._context), most)
        passages = self._passages(self.texts.training, count, self._context)
        chooser = Chooser(self._library, passages, space, record, save, seed, self.progress)

        def speedup(student: Model) -> float:
            teachers, students = self._speeds(student)
            return students / teachers

        passages = self._passages(self.texts.validation, math.ceil(count / 2), self._context)
        finalists = Finalists(self._library, passages, space, record, save, speedup, seed, self.progress)
        designs = finalists.compare(chooser, is_even=self.settings.spacing == "even")
        chosen = next(measured for measured in designs if measured.is_chosen)
        self._library.keep_only([(index, choice.candidate) for index, choice in enumerate(chosen.design)])
        return finalists, designs

    def _timed_space(self) -> Space:
        """The space with a model of time, from the teacher's steps with an empty cache and with a full one."""
        record, teacher = self.folder.record, self.teacher
        if record.cache_time is None:
            self.progress("Timing the teacher")
            empty, full = decode_speeds([(self._teacher_engine, 2), (self._teacher_engine, self._context)])
            record.cache_time = max(0.0, 1 - full / empty)
        costs = CostModel(teacher.spec, self.sites, self._context, teacher.dtype, record.cache_time)
        require_possible(space := replace(self.space, costs=costs))
        return space

    def _distil(self, design: Design) -> tuple[Model, int]:
        path = None if self.folder.path is None else self.folder.path / DISTILLATION
        result = distil(self._library, design, self.texts, self._context, self.settings, path, self.progress)
        return result.model, result.after.step

    def _evaluate(self, student: Model) -> Evaluation:
        settings, record = self.settings, self.folder.record
        key = (
            f"{weights_digest(student)} {self.texts.test.fingerprint} {settings.eval_tokens} {settings.recall_passages}"
        )
        if key not in record.evaluations:
            evaluation = evaluate(
                student,
                self.texts.test,
                against=self.teacher,
                length=self._context,
                max_tokens=settings.eval_tokens,
                recall_passages=settings.recall_passages,
                seed=settings.seed,
                backend=self.backend,
                progress=lambda message: self.progress(f"Evaluating. {message}"),
            )
            record.evaluations = {key: evaluation.to_dict()}  # type: ignore[dict-item]
            self.folder.save_record()
        return Evaluation.from_dict(record.evaluations[key])

    def _speeds(self, student: Model) -> tuple[float, float]:
        teachers, students = decode_speeds(
            [(self._teacher_engine, self._context), (self._engine(student), self._context)]
        )
        return teachers, students

    def _passages(self, corpus: Corpus, count: int, length: int) -> list[Passage]:
        window = largest_window((block for site in self.sites for block in site.candidates.values()), self._context)
        encoder, generator = Encoder(self.texts.tokenizer, None), np.random.default_rng(self.settings.seed + count)
        return [draw_passage(corpus, encoder, length, window, generator) for _ in range(count)]

    def _goal(self) -> dict[str, JsonValue]:
        """What decides the design, given the scores."""
        space, settings = self.space, self.settings
        return {
            "max_cache": None if math.isinf(space.limits.cache) else space.limits.cache,
            "format": space.format if space.format in RESTRICTED_FORMATS else "any",
            **settings.model_dump(include={"max_parameters", "min_speedup", "by_head", "spacing"}),
        }

    def _scoring(self) -> dict[str, JsonValue]:
        """What decides the scores."""

        def digest(value: object) -> str:
            return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

        candidates = [
            {name: block and block.model_dump(exclude_defaults=True) for name, block in site.candidates.items()}
            for site in self.sites
        ]
        return {
            "teacher": f"{weights_digest(self.teacher)} in {self.teacher.dtype}",
            "passages": self.settings.passages,
            "seed": self.settings.seed,
            "context": self._context,
            "data": self.texts.training.fingerprint[:16],
            "candidates": digest(candidates),
        }

    def _engine(self, model: Model) -> Engine:
        return Engine(model, 1, self._context, self.backend, prefix_cache_bytes=0, progress=self.progress)

    @property
    def _context(self) -> int:
        return self.space.costs.context

    @cached_property
    def _teacher_engine(self) -> Engine:
        return self._engine(self.teacher)

    @cached_property
    def _library(self) -> Library:
        rows, length = _CALIBRATION
        passages = self._passages(self.texts.training, rows, min(length, self._context))
        calibration = torch.stack([passage.ids for passage in passages])
        return Library(self.teacher, self.sites, calibration, self.settings.seed, self.progress)
