"""Keeping forks and requests apart.

A thread inside a client library may hold one of its native locks, which a child that is forked
just then would wait on for ever.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_SECONDS, _POLL_SECONDS = 10, 0.001
_requesting: list[int] = []
_forking: set[int] = set()


@contextmanager
def no_fork() -> Iterator[None]:
    """A fork on another thread waits for this to end, for a while at most."""
    thread = threading.get_ident()
    _requesting.append(thread)
    while _forking and _requesting.count(thread) == 1:
        _requesting.remove(thread)
        time.sleep(_POLL_SECONDS)
        _requesting.append(thread)
    try:
        yield
    finally:
        _requesting.remove(thread)


def _before() -> None:
    thread, end = threading.get_ident(), time.monotonic() + _MOST_SECONDS
    _forking.add(thread)
    while set(_requesting) - {thread} and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)


def _in_parent() -> None:
    _forking.discard(threading.get_ident())


def _in_child() -> None:
    _forking.clear()
    _requesting[:] = [thread for thread in _requesting if thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
