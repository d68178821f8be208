"""Work that runs ahead of its reader."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")


def map_ahead(function: Callable[[S], T], items: Iterable[S], ahead: int, threads: int = 1) -> Generator[T, None, None]:
    """As `map`, with up to `ahead` later results in the making. Those that have not begun are dropped on closing."""
    pool, queue = ThreadPoolExecutor(threads), collections.deque[Future[T]]()
    try:
        for item in items:
            queue.append(pool.submit(function, item))
            if len(queue) > ahead:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
