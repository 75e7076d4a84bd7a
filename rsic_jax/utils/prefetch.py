"""An ordered parallel map with a bounded buffer."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

MAX_THREAD_COUNT = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_with_prefetch(
    function: Callable[[Item], Result], items: Iterable[Item], *, buffer_size: int = 32
) -> Iterator[Result]:
    """Applies `function` in threads, at most `buffer_size` items ahead of the consumer.

    `Executor.map` would submit every item immediately, and keep every result in memory.
    """
    futures: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(min(MAX_THREAD_COUNT, buffer_size, os.cpu_count() or 1)) as executor:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > buffer_size:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
