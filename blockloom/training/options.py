"""The options of `train`, checked and with their defaults."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar

from pydantic import ValidationError

from blockloom.common.arguments import Length
from blockloom.common.errors import InputError
from blockloom.specs.base import Frozen
from blockloom.specs.model import describe

from .settings import Budget, TaskSettings, TeacherSettings, TrainingSettings

_DISTILLATION_RATE = 1e-4  # for a student that has been trained before
_TIMED_EVAL_TOKENS = 4096  # so that the first and the last held-out score add little to a budget in minutes

_Settings = TypeVar("_Settings", bound=Frozen)


class TrainOptions(TypedDict, total=False):
    """The fields of the classes in `settings.py`, for editors to complete."""

    steps: int
    minutes: float
    batch_size: int
    micro_batch_size: int
    length: Length
    learning_rate: float
    warmup: float
    weight_decay: float
    seed: int
    only: str | int | Sequence[str | int]
    gradient_checkpointing: bool
    precision: Literal["float32", "bfloat16"]
    pairs: int
    text_field: str
    eval_tokens: Length
    matching: float
    matching_learning_rate: float


@dataclass(frozen=True)
class Options:
    task: TaskSettings
    training: TrainingSettings
    teaching: TeacherSettings
    budget: Budget


def parse_options(given: Mapping[str, Any], data: object, has_teacher: bool, is_pretrained: bool) -> Options:
    """Sort the options into their settings. `data` goes into the task's if it is a name or a path."""
    options = dict(given)
    if isinstance(data, str | os.PathLike):
        options["data"] = os.fspath(data)
    if (only := options.pop("only", None)) is not None:
        options["only"] = [str(name) for name in (only if isinstance(only, list | tuple | range) else [only])]
    if options.get("minutes") is None:
        options.setdefault("steps", TrainingSettings().steps)
    else:
        options.setdefault("eval_tokens", _TIMED_EVAL_TOKENS)
    if has_teacher:
        options.setdefault("weight_decay", 0.0)  # it would pull the student away from the teacher
        if is_pretrained:
            options.setdefault("learning_rate", _DISTILLATION_RATE)
    elif unused := sorted(options.keys() & TeacherSettings.model_fields.keys()):
        raise InputError(f"{unused[0]} is an option of distillation, which needs a teacher")
    try:
        task, teaching, budget = _take(options, TaskSettings), _take(options, TeacherSettings), _take(options, Budget)
        return Options(task, TrainingSettings(**options), teaching, budget)
    except ValidationError as error:
        raise InputError(str(describe(error, "train"))) from None


def _take(options: dict[str, Any], settings: type[_Settings]) -> _Settings:
    """Build settings from the options that are theirs, and remove those from the dict."""
    return settings(**{name: options.pop(name) for name in settings.model_fields if name in options})
