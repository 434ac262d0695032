"""The one thread that runs the model. It takes jobs from the HTTP thread, and wakes their readers between steps."""

import asyncio
import time
from collections.abc import Callable
from queue import SimpleQueue

from blockloom.engine import Engine
from blockloom.engine.sequence import Forward, Generation

from .job import Job


class EngineLoop:
    """Each write to a stream takes a core from the model, so streams are woken at most every `stream_interval` seconds.

    A first token and the end of a reply never wait.
    """

    def __init__(self, stream_interval: float) -> None:
        self._stream_interval, self._streams_due_at = stream_interval, 0.0
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._jobs: list[Job] = []

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def wake(self) -> None:
        """Have the loop look again at its jobs, and at whether to end. A signal handler may call this."""
        self._inbox.put(None)

    def run(self, engine: Engine, readers: asyncio.AbstractEventLoop, should_end: Callable[[], bool]) -> None:
        engine.stream_interval = min(engine.stream_interval, self._stream_interval)
        while not should_end():
            self._step(engine, self._arrivals())
            if news := self._news():
                readers.call_soon_threadsafe(_set_all, news)

    def _news(self) -> list[asyncio.Event]:
        """The events of the jobs whose readers should wake now. Jobs that are done leave the loop."""
        running, news, now = [], [], time.perf_counter()
        is_due = now >= self._streams_due_at
        for job in self._jobs:
            if job.error is not None:
                job.cancel()  # its other choices
            if job.is_done:
                news.append(job.news)
                continue
            running.append(job)
            if (is_due or not job.has_had_news or not job.can_advance) and job.has_news():
                news.append(job.news)
        self._jobs = running
        if is_due and news:
            self._streams_due_at = now + self._stream_interval
        return news

    def _arrivals(self) -> list[Forward | Generation]:
        """The sequences of new jobs. If there is nothing to compute, this waits to be woken."""
        messages = [] if any(job.can_advance for job in self._jobs) else [self._inbox.get()]
        while not self._inbox.empty():
            messages.append(self._inbox.get())
        jobs = [job for job in messages if job is not None]
        self._jobs += jobs
        return [sequence for job in jobs for sequence in job.sequences]

    def _step(self, engine: Engine, arrivals: list[Forward | Generation]) -> None:
        try:
            engine.step(arrivals)
        except Exception as error:  # the scheduler's own, such as a lack of memory; the next step starts afresh
            for job in self._jobs:
                job.sequences[0].error = error
        for job in self._jobs:
            for scores in job.scores:
                if scores.unread and not scores.cancelled:
                    try:
                        scores.take(engine.read_logits(scores))
                    except Exception as error:
                        scores.error = error


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
