"""The server's life: it listens, warms the engine up, answers, and stops."""

import asyncio
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

import uvicorn

from blockloom.common.progress import Progress, silent
from blockloom.engine import Engine

from .access import listen
from .app import create_app
from .service import Service
from .settings import Settings
from .warming import warm_up

_FLUSH_SECONDS = 5  # for clients to read the ends of their replies, once the last is written
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none reuses one as we close it


class Server:
    """Listens from the start of a `with` block to its end, and answers 503 until `run` has made an engine ready.

    HTTP has a thread of its own. The model runs in the thread that calls `run`. `log` gets a line for each request.
    """

    def __init__(self, settings: Settings, log: Progress = silent) -> None:
        self._service = Service(settings, log)
        config = uvicorn.Config(
            create_app(self._service),
            http="h11",  # it bounds the size of headers
            ws="none",
            lifespan="off",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            log_config=None,
            log_level="critical",  # its messages may quote a request
            access_log=False,
        )
        config.load()
        self._http = uvicorn.Server(config)

    def __enter__(self) -> Self:
        self._listener = listen(self._service.settings)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._readers = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve_http, name="blockloom-http", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._http.should_exit, self._http.force_exit = True, error is not None
        self._thread.join(_FLUSH_SECONDS)
        self._service.helpers.shutdown(wait=False, cancel_futures=True)

    def run(self, engine: Engine, on_ready: Callable[[], object] = lambda: None) -> None:
        """Warm `engine` up and answer requests. It returns after `stop`, when those that were accepted have ended."""
        service = self._service
        warm_up(engine)
        service.engine = engine
        on_ready()
        service.loop.run(engine, self._readers, lambda: service.is_stopping and not service.places)

    def stop(self) -> None:
        """Refuse new requests. Any thread may call this, and so may a signal handler."""
        self._service.is_stopping = True
        self._service.loop.wake()

    def _serve_http(self) -> None:
        with self._listener, asyncio.Runner(loop_factory=lambda: self._readers) as runner:
            runner.run(self._http.serve([self._listener]))
