"""An engine behind OpenAI's HTTP API."""

from importlib.util import find_spec

from blockloom.common.errors import BackendError

if missing := [name for name in ("fastapi", "uvicorn", "llguidance") if find_spec(name) is None]:
    raise BackendError(f"the server needs {' and '.join(missing)}: install Blockloom's `serve` extra")

from .server import Server
from .settings import Settings

__all__ = ["Server", "Settings"]
