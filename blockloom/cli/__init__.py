"""The command line. Results go to stdout and progress to stderr; only commands that run a model import torch."""

import atexit
import gc
import io
import os
import sys

import typer

from blockloom.common.errors import BlockloomError

from .bench import bench
from .chat import chat
from .convert import convert
from .evaluate import evaluate
from .export import export
from .grow import grow
from .hybridize import hybridize
from .inspect import inspect, schema
from .output import note
from .run import generate, verify
from .search import search
from .serve import serve
from .spec import spec
from .train import train
from .validate import validate

_INTERRUPTED = 130  # the status that typer gives Ctrl-C

app = typer.Typer(
    help="Hybrid language models from a spec: cost them, run them compiled, and time them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_MAKING = (train, grow, hybridize, search)
_RUNNING = (generate, chat, serve, verify, evaluate, bench)
for command in (inspect, spec, validate, schema, *_RUNNING, convert, export, *_MAKING):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    atexit.register(gc.freeze)  # or Python would spend a third of a second freeing torch's objects as it ends
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character loses no result
    try:
        app(arguments, prog_name="blockloom")
    except SystemExit as end:
        if end.code == _INTERRUPTED:
            note("Interrupted. No file is half written; `train`, `hybridize` and `search` resume when run again.")
        raise
    except BlockloomError as error:
        note(f"error: {error}")
        sys.exit(2)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name, since torch may not be imported
            raise
        note(f"error: {str(error).partition('. ')[0]}; try fewer or shorter rows, a 16-bit dtype or --quantize")
        sys.exit(2)
    except OSError as error:
        note(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(2)
