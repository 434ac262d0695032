"""Answering one HTTP request for completions: from reading its body to the last byte of its reply."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from blockloom.common.progress import Progress
from blockloom.engine import Engine
from blockloom.engine.vocabulary import vocabulary_of

from .bodies import Body, ChatBody, CompletionBody, parse_body
from .errors import ApiError, as_api_error
from .job import Job
from .loop import EngineLoop
from .preparing import chat_job, completion_job
from .responses import DONE, ChatWriter, CompletionWriter, Writer, event
from .settings import MAX_CHOICES, Settings

_T = TypeVar("_T")

_HELPER_THREADS = 4
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Service:
    """What all requests share. Only the HTTP thread changes `places`."""

    def __init__(self, settings: Settings, log: Progress) -> None:
        self.settings, self.log = settings, log
        self.loop = EngineLoop(settings.stream_interval)
        self.engine: Engine | None = None  # set when it is warmed up
        self.is_stopping = False
        self.places = 0  # one for each choice of each request that is being answered
        self.helpers = ThreadPoolExecutor(_HELPER_THREADS, "blockloom-text")  # for work that would hold up the streams

    def ready_engine(self) -> Engine:
        if self.is_stopping:
            raise ApiError(503, "the server is shutting down", code="shutting_down")
        if self.engine is None:
            raise ApiError(503, "the model is still loading", code="loading")
        return self.engine

    def require_model(self, name: str | None) -> None:
        if name and name != self.settings.model_name:
            message = f"there is no model {name!r:.100} here; this server has {self.settings.model_name!r}"
            raise ApiError(404, message, "model", "model_not_found")


class Exchange(Response):
    """One request and its response. It reads the body itself, so that every limit applies before the work it bounds."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._kind = service, kind
        self._places = 0
        self._job: Job | None = None
        self._is_streaming = False  # whether the status has been sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, start, outcome = self._service, time.perf_counter(), "200"
        try:
            try:
                await self._answer_unless_abandoned(Request(scope, receive), send)
            except ClientDisconnect:
                raise
            except Exception as error:
                refusal = as_api_error(error, service.log)
                outcome = str(refusal.status)
                if self._is_streaming:
                    await self._send_events(send, event(refusal.to_dict()) + DONE, is_last=True)
                else:
                    await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            outcome = "abandoned"
        finally:
            if self._job is not None:
                self._job.cancel()
            service.places -= self._places
            service.loop.wake()
        line = f"{scope['path']} {outcome} in {time.perf_counter() - start:.2f} s"
        if self._job is not None:
            line += ": {} prompt tokens ({} cached), {} new".format(*self._job.token_counts())
        service.log(line)

    async def _answer_unless_abandoned(self, request: Request, send: Send) -> None:
        service = self._service
        self._hold_places(1)
        engine = service.ready_engine()  # asked after a place is held, so that a shutdown waits for this request
        capacity = engine.max_batch_size + service.settings.max_queue
        self._require_room(capacity)
        body = parse_body(self._kind, await _read_body(request, service.settings))
        service.require_model(body.model)
        choices = body.n * len(body.prompt) if isinstance(body, CompletionBody) else body.n
        if choices > (most := min(MAX_CHOICES, capacity)):
            cause = "; the server's --max-batch-size and --max-queue hold no more" if most < MAX_CHOICES else ""
            raise ApiError(400, f"a request may have {most} choices (prompts times n), not {choices}{cause}", "n")
        self._hold_places(choices)
        self._require_room(capacity)

        answer, gone = asyncio.create_task(self._answer(engine, body, send)), asyncio.ensure_future(request.receive())
        try:  # after the body, the only message that can arrive is a disconnection
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise ClientDisconnect
            answer.result()
        finally:
            answer.cancel()
            gone.cancel()

    async def _answer(self, engine: Engine, body: Body, send: Send) -> None:
        loop = self._service.loop
        job, writer = await self._in_helper(lambda: self._prepare(engine, body))
        self._job = job
        loop.submit(job)
        while not job.is_read:
            await job.news.wait()
            job.news.clear()
            if job.error is not None:
                raise job.error
            if not job.streams:
                content = await self._in_helper(writer.whole)
                headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": content})
                return
            if events := await self._in_helper(writer.events) if job.scores else writer.events():
                await self._send_events(send, events, job.is_read)
            job.read_ahead()
            loop.wake()

    def _prepare(self, engine: Engine, body: Body) -> tuple[Job, Writer]:
        names = self._service.settings.model_name, vocabulary_of(engine.tokenizer, engine.model.spec.vocab_size)
        if isinstance(body, ChatBody):
            job = chat_job(engine, body)
            return job, ChatWriter(job, body, *names)
        assert isinstance(body, CompletionBody)
        job = completion_job(engine, body)
        return job, CompletionWriter(job, body, *names)

    async def _send_events(self, send: Send, events: bytes, is_last: bool) -> None:
        """The status waits for the first event, so that an early error still gets its own."""
        if not self._is_streaming:
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        message: Message = {"type": "http.response.body", "body": events, "more_body": not is_last}
        try:
            async with asyncio.timeout(self._service.settings.client_timeout):
                await send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    async def _in_helper(self, work: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._service.helpers, work)

    def _hold_places(self, count: int) -> None:
        self._service.places += count - self._places
        self._places = count

    def _require_room(self, capacity: int) -> None:
        if self._service.places > capacity:
            self._hold_places(0)
            raise ApiError(429, "the queue is full; try again soon", code="queue_full")


async def _read_body(request: Request, settings: Settings) -> bytes:
    too_large = ApiError(413, f"the body may have at most {settings.max_body_bytes:,} bytes", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > settings.max_body_bytes:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(settings.client_timeout):
            async for part in request.stream():
                content += part
                if len(content) > settings.max_body_bytes:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {settings.client_timeout:g} seconds") from None
    return bytes(content)
