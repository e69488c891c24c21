"""Waiting for several requests at once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS = 32
"""How many files are worked on at once. The threads mostly wait, so the cores do not matter."""


def request_threads(count: int = REQUESTS) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "merlin-arrow-request")


def overlapped(work: Callable[[T], R], items: Sequence[T], most: int = REQUESTS) -> Iterator[R]:
    """`map`, with up to `most` calls running or waiting to be taken."""
    if min(most, len(items)) < 2:
        yield from map(work, items)
        return
    pending: deque[Future[R]] = deque()
    with request_threads(most) as threads:
        for item in items:
            if len(pending) == most:
                yield pending.popleft().result()
            pending.append(threads.submit(work, item))
        while pending:
            yield pending.popleft().result()
