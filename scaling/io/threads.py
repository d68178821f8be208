"""Prefetching in background threads."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def map_ahead[S, T](function: Callable[[S], T], items: Iterable[S], ahead: int, threads: int = 1) -> Generator[T]:
    """Like `map`, but prefetches up to `ahead` results. Closing it cancels the calls that have not started."""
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
