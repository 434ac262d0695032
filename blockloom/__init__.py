"""Blockloom: hybrid language models from a declarative spec.

Each name is imported when it is first used, so that specs and estimates never wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .common.imports import paused_gc

if TYPE_CHECKING:
    from .adapters.transformers import to_transformers as to_transformers
    from .bench import benchmark as benchmark
    from .bench import compare as compare
    from .calibration import quantize as quantize
    from .common.errors import BackendError as BackendError
    from .common.errors import BlockloomError as BlockloomError
    from .common.errors import CheckpointError as CheckpointError
    from .common.errors import InputError as InputError
    from .common.errors import NumericalError as NumericalError
    from .common.errors import SpecError as SpecError
    from .compile.export import export as export
    from .engine import Completion as Completion
    from .engine import Engine as Engine
    from .engine import Scores as Scores
    from .evaluation import evaluate as evaluate
    from .graphs.cache import Cache as Cache
    from .graphs.checkpoints import save as save
    from .graphs.model import Model as Model
    from .graphs.model import Output as Output
    from .graphs.tokenizers import load_tokenizer as load_tokenizer
    from .growth import grow as grow
    from .hybridizing import hybridize as hybridize
    from .models import build as build
    from .models import load as load
    from .searching import search as search
    from .specs import Cost as Cost
    from .specs import ModelSpec as ModelSpec
    from .specs import estimate as estimate
    from .specs import load_spec as load_spec
    from .specs import presets as presets
    from .training import train as train
    from .verification import verify as verify

_HOMES = {
    ".adapters.transformers": ["to_transformers"],
    ".bench": ["benchmark", "compare"],
    ".calibration": ["quantize"],
    ".engine": ["Completion", "Engine", "Scores"],
    ".evaluation": ["evaluate"],
    ".compile.export": ["export"],
    ".graphs.cache": ["Cache"],
    ".graphs.checkpoints": ["save"],
    ".graphs.model": ["Model", "Output"],
    ".graphs.tokenizers": ["load_tokenizer"],
    ".growth": ["grow"],
    ".hybridizing": ["hybridize"],
    ".models": ["build", "load"],
    ".searching": ["search"],
    ".specs": ["Cost", "ModelSpec", "estimate", "load_spec", "presets"],
    ".common.errors": [
        "BackendError",
        "BlockloomError",
        "CheckpointError",
        "InputError",
        "NumericalError",
        "SpecError",
    ],
    ".training": ["train"],
    ".verification": ["verify"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            with paused_gc():
                return getattr(import_module(home, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
