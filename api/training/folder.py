"""A run's folder: `training.json`, the state from which it resumes, and in the end the trained checkpoint."""

import json
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from blockloom.graphs.checkpoints.atomic import replacing_file
from blockloom.specs.errors import CheckpointError, InputError
from blockloom.specs.loading import CONFIG, MANIFEST
from blockloom.specs.sources import read_json

from .trainer import Trainer

RECORD = "training.json"
VERSION = 1

_STATE = "training-state"


class RunFolder:
    """The record names the step whose state is complete, and one rename replaces it. Any other state is debris."""

    def __init__(self, path: Path, run: dict[str, Any], trainer: Trainer) -> None:
        self.path, self.trainer, self.leads = path, trainer, trainer.ranks.rank == 0
        self.record = {"format_version": VERSION, "run": run, "step": 0, "finished": False, "history": []}
        if (path / RECORD).exists():
            self.record = self._read(run)
        elif taken := [name for name in (MANIFEST, CONFIG, _STATE) if (path / name).exists()]:
            raise InputError(f"{path}: already holds {taken[0]}, which training would overwrite; choose another folder")
        trainer.ranks.wait()
        self.update()

    def update(self, **changes: Any) -> None:
        """Change the record, then drop the state that it no longer names."""
        self.record |= changes
        if self.leads:
            with replacing_file(self.path / RECORD) as draft:
                draft.write_text(json.dumps(self.record, indent=2) + "\n")
            if self.record["finished"] or not self.record["step"]:
                shutil.rmtree(self.path / _STATE, ignore_errors=True)
            for state in set((self.path / _STATE).glob("*")) - {self._state(self.record["step"])}:
                shutil.rmtree(state, ignore_errors=True)
        self.trainer.ranks.wait()

    def save(self, history: list[dict[str, Any]]) -> None:
        # As safetensors: the default writer's index is a pickle, and so could run code.
        state = self._state(self.trainer.step)
        writer = dcp.HuggingFaceStorageWriter(str(state), save_distributed=True)
        _transfer(dcp.save, self.trainer.state(), state, storage_writer=writer)
        self.update(step=self.trainer.step, history=history)

    def restore(self) -> None:
        self.trainer.go_to(self.record["step"])
        if self.trainer.step:
            state = self._state(self.trainer.step)
            _transfer(dcp.load, self.trainer.state(), state, storage_reader=dcp.HuggingFaceStorageReader(str(state)))

    def _state(self, step: int) -> Path:
        return self.path / _STATE / str(step)

    def _read(self, run: dict[str, Any]) -> dict[str, Any]:
        found = read_json(self.path / RECORD)
        if found.get("format_version") != VERSION or any(type(found.get(k)) != type(v) for k, v in self.record.items()):  # noqa: E721
            raise CheckpointError(f"{self.path / RECORD}: not the record of a training run in format {VERSION}")
        if changed := [key for key, value in run.items() if found["run"].get(key) != value]:
            was, now = found["run"].get(changed[0]), run[changed[0]]
            detail = "" if isinstance(now, dict) else f" ({was}, not {now})"
            raise InputError(
                f"{self.path}: holds a run that differs in its {changed[0]}{detail}; repeat that run's arguments to"
                " resume it, or choose another folder"
            )
        return found


def _transfer(move: Callable[..., Any], tensors: dict[str, Tensor], place: Path, **storage: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # said to a process that runs alone
        try:
            move(tensors, **storage)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if isinstance(cause, KeyboardInterrupt):
                raise cause from None
            reason = os.strerror(cause.errno) if isinstance(cause, OSError) and cause.errno else cause
            raise CheckpointError(f"{place}: cannot {move.__name__} the training state ({reason})") from error
