"""SIGTERM and Ctrl-C as requests to stop at the next point that the work resumes from."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from scaling.errors import Interrupted

_caught: list[int] = []


def _catch(number: int, _: object) -> None:
    if number == signal.SIGINT and number in _caught:
        raise KeyboardInterrupt  # a second Ctrl-C stops at once
    _caught.append(number)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    wanted = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, _catch) for number in wanted}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _caught.clear()


def stop_requested() -> bool:
    return bool(_caught)


def interruption() -> BaseException:
    return KeyboardInterrupt() if signal.SIGINT in _caught else Interrupted()
