"""An engine under load: each of several clients sends its next request as soon as its last reply has ended."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .systems import Ours

_REQUESTS = 2  # of each client in a round, so that prompts also arrive while other replies are under way
PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Round:
    seconds: float
    replies: list[list[float]]  # for each request, the seconds from its start until each of its tokens


@dataclass(frozen=True)
class LoadResult:
    """Throughput and latency with this many clients. Latencies are in seconds, by percentile."""

    setting: str
    clients: int
    context: int  # the prompts' length
    requests: int  # over all rounds
    rate: float  # new tokens a second over all clients, prefill included: the median of the rounds
    slowest: float
    fastest: float
    first_token: dict[int, float]  # from a request's start
    next_token: dict[int, float]  # from the token before


def run_clients(ours: Ours, clients: int, new_prompt: Callable[[], Tensor], new_tokens: int, seed: int) -> Round:
    """Replies have from half of `new_tokens` to all of them, by `seed`, or the clients would stay in step."""
    lengths, stopped = random.Random(seed), threading.Event()
    shortest = max(2, new_tokens // 2)
    work = [[(new_prompt(), lengths.randint(shortest, new_tokens)) for _ in range(_REQUESTS)] for _ in range(clients)]

    def client(requests: list[tuple[Tensor, int]]) -> list[list[float]]:
        return [ours.times(*request) for request in requests if not stopped.is_set()]

    interval, ours.engine.stream_interval = ours.engine.stream_interval, 0  # tokens that come together have no latency
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        try:
            replies = [reply for own in pool.map(client, work) for reply in own]
        finally:
            stopped.set()  # after Ctrl-C or an error
            ours.engine.stream_interval = interval
        return Round(time.perf_counter() - started, replies)


def summarise_load(setting: str, clients: int, context: int, rounds: Sequence[Round]) -> LoadResult:
    rates = [sum(map(len, each.replies)) / each.seconds for each in rounds]
    replies = [reply for each in rounds for reply in each.replies]
    first = _percentiles([reply[0] for reply in replies])
    later = _percentiles([gap for reply in replies for gap in np.diff(reply)])
    rate = float(np.median(rates))
    return LoadResult(setting, clients, context, len(replies), rate, min(rates), max(rates), first, later)


def _percentiles(values: Sequence[float]) -> dict[int, float]:
    return dict(zip(PERCENTILES, np.percentile(values, PERCENTILES).tolist(), strict=True))
