"""A server on loopback, in threads of this process."""

import threading
import time
from contextlib import contextmanager

from blockloom.server import Server, Settings


@contextmanager
def serving(engine, log=lambda line: None, **settings):
    with Server(Settings(model_name="tiny", port=0, **settings), log) as server:
        ready = threading.Event()
        thread = threading.Thread(target=server.run, args=(engine, ready.set), daemon=True)
        thread.start()
        wait_until(lambda: ready.is_set() or not thread.is_alive())
        assert ready.is_set()
        try:
            yield server
        finally:
            server.stop()
            thread.join(300)
        assert not thread.is_alive()


def wait_until(condition):
    """The limit only turns a hang into a failure."""
    for _ in range(60_000):
        if condition():
            return
        time.sleep(0.005)
    raise AssertionError("the condition never held")
