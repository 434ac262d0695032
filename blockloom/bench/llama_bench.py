"""Peers that are `llama-bench` programs, from llama.cpp or a fork such as ik_llama.cpp.

Such a program draws its own random tokens and prints only times, so its output cannot be compared with ours.
"""

import json
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

import torch
from torch import Tensor

from blockloom.common.errors import BackendError, BlockloomError, InputError
from blockloom.common.files import expand_home
from blockloom.common.progress import Progress
from blockloom.graphs.checkpoints.gguf import Weights, write_gguf
from blockloom.graphs.model import Model

# The options that say what is timed. They must be the same for every system, so the benchmark sets them.
_OUR_OPTIONS = re.compile(
    r"-(m|p|n|d|pg|gp|t|tgb|r|o|hf|hfr)|--(model|n-prompt|n-gen|n-depth|threads.*|repetitions|output|hf-repo)"
)
_SHORT_PROMPT = 1024  # up to this length, a first run is discarded: ik_llama.cpp warms up on one token only


@dataclass(frozen=True)
class Program:
    """A `llama-bench` program, with the arguments that the user gave for it."""

    name: str  # as the user wrote it
    path: Path
    arguments: tuple[str, ...]
    has_depth: bool  # llama.cpp's option for decoding after a prompt is -d; ik_llama.cpp's is -gp

    @classmethod
    def find(cls, command: str) -> "Program":
        """From a path followed by any arguments. They are split as a shell would, but no shell runs."""
        try:
            name, *arguments = [command] if shutil.which(expand_home(Path(command))) else shlex.split(command)
        except ValueError:
            raise InputError(f"{command!r} is not a path to llama-bench followed by its arguments") from None
        if (path := shutil.which(expand_home(Path(name)) if name.startswith("~") else name)) is None:
            raise InputError(f"{name}: no such program")
        for argument in arguments:
            if _OUR_OPTIONS.fullmatch(argument.replace("_", "-")):
                raise InputError(f"{name}: leave out {argument}, which the benchmark sets for every system alike")
        usage = _run([path, "--help"]).stdout
        if "--n-depth" not in usage and "-gp " not in usage:
            raise InputError(f"{name} is not a llama-bench that can decode after a prompt: it has neither -d nor -gp")
        return cls(name, Path(path), tuple(arguments), "--n-depth" in usage)


class LlamaBench:
    """One program on one GGUF file. Each timing starts it anew, and takes the time that it reports."""

    def __init__(self, program: Program, weights: str, file: Path, device: torch.device) -> None:
        self.name = f"{program.name} {weights.upper()}"
        self.setting = shlex.join(program.arguments) or "defaults"
        self._program = program
        self._command = [str(program.path), "-m", str(file), "-t", str(torch.get_num_threads()), "-o", "json"]
        if device.type == "cpu" and not {"-ngl", "--n-gpu-layers"} & set(program.arguments):
            self._command += ["-ngl", "0"]

    def takes(self, rows: int) -> bool:
        return rows == 1

    def warm_up(self, ids: Tensor) -> None:
        """The program warms itself up."""

    def times(self, ids: Tensor, count: int) -> list[float]:
        context, steps = ids.shape[1], count - 1
        runs = ["-r", "2" if context <= _SHORT_PROMPT else "1"]
        prefill = self.seconds("-p", str(context), "-n", "0", *runs)
        if self._program.has_depth:
            decode = self.seconds("-p", "0", "-n", str(steps), "-d", str(context), *runs)
        else:
            decode = self.seconds("-p", "0", "-n", "0", "-gp", f"{context},{steps}", *runs)
        return [prefill + decode * step / steps for step in range(count)]

    def seconds(self, *test: str) -> float:
        """The time of a test's last run. Arguments such as `-fa 0,1` make several tests, of which the best counts."""
        done = _run([*self._command, *test, *self._program.arguments])
        if done.returncode:
            raise BackendError(_failure(done))
        try:
            # ik_llama.cpp may print messages among its results.
            samples = [json.loads(found) for found in re.findall(r'"samples_ns":\s*(\[[^]]*])', done.stdout)]
            return float(min(runs[-1] for runs in samples)) / 1e9
        except (ValueError, IndexError):
            raise BackendError("it printed no times") from None


def check_formats(formats: Sequence[str]) -> None:
    for name in formats:
        if not re.fullmatch(r"[a-z]\w*", name, re.ASCII | re.IGNORECASE):
            raise InputError(f"{name!r} is not the name of a GGUF format, such as F16, Q8_0 or Q4_0")


def working_settings(
    programs: Sequence[Program],
    formats: Sequence[str],
    model: Model,
    folder: Path,
    skipped: list[str],
    progress: Progress,
) -> Iterator[LlamaBench]:
    """Each program in each format in which it runs the model. `skipped` is told why the others do not."""
    for program in programs:
        for weights in dict.fromkeys(name.lower() for name in formats):
            progress(f"Trying {program.name} in {weights.upper()}")
            try:
                peer = LlamaBench(program, weights, _gguf_file(model, weights, program, folder), model.device)
                peer.seconds("-p", "2", "-n", "2", "-r", "1", "-v")  # only with -v does it say why it fails
            except BlockloomError as error:
                skipped.append(f"{program.name} cannot run {model.spec.name} in {weights.upper()}: {error}")
            else:
                yield peer


def _gguf_file(model: Model, weights: str, program: Program, folder: Path) -> Path:
    """The model in that format. Below 8 bits, the `llama-quantize` beside the program makes it in its own way."""
    if weights in get_args(Weights) and weights != "q4_0":  # in ours, more tensors keep 8 bits, which would slow it
        if not (file := folder / f"{weights}.gguf").exists():
            write_gguf(model, file, cast(Weights, weights))
        return file
    quantizer = shutil.which("llama-quantize", path=program.path.resolve().parent)
    if quantizer is None:
        raise BackendError("there is no llama-quantize beside the program to make that format")
    file = folder / f"{weights}-{hash(quantizer):x}.gguf"  # forks differ in what a format's name means
    if not file.exists():
        source = _gguf_file(model, "f16", program, folder)
        done = _run([quantizer, str(source), str(file), weights.upper(), str(torch.get_num_threads())])
        if done.returncode:
            file.unlink(missing_ok=True)
            raise BackendError(f"llama-quantize: {_failure(done)}")
    return file


def _run(command: Sequence[str]) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(f"{command[0]}: {error.strerror}") from None


def _failure(done: "subprocess.CompletedProcess[str]") -> str:
    """The first line that tells of an error, since later ones only say that the model did not load."""
    lines = done.stderr.strip().splitlines()
    errors = [line for line in lines if re.search("error|failed|invalid|assert", line, re.IGNORECASE)]
    causes = [line for line in errors if not line.startswith("warning")] or lines[-1:]
    return causes[0].strip()[:300] if causes else f"it ended with status {done.returncode}"
