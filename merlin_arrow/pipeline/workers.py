"""Threads that run tasks by priority, once the tasks that they depend on have finished.

`ThreadPoolExecutor` does not fit: it is first in, first out, so finishing one window would wait
behind starting the next, and at exit it runs everything still queued.
"""

from __future__ import annotations

import atexit
import heapq
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

Task = Future[None]
_Entry = tuple[tuple[int, ...], int, Task, Callable[[], None], Sequence[Task]]

_WAKE_SECONDS = 0.1

_open: set[Workers] = set()


class Workers:
    """A pool for one pass over the data. A task whose dependency failed fails with its error.

    No lock of ours is ever held, so `close` is safe from a finaliser, on any thread. With no
    threads, tasks run when they are waited for.
    """

    def __init__(self, threads: int, patience: float | None = None) -> None:
        for earlier in [x for x in list(_open) if x.closed]:
            earlier.join(0)
        self._patience = patience
        self.closed: bool = False
        self._most_threads = threads
        self._threads: list[threading.Thread] = []
        self._ready: list[_Entry] = []
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._unfinished: set[Task] = set()
        self._serial = itertools.count()
        _open.add(self)

    def submit(
        self, work: Callable[[], None], priority: tuple[int, ...], after: Sequence[Task] = ()
    ) -> Task:
        """Run `work` once `after` have finished; lowest priority first."""
        task: Task = Future()
        self._unfinished.add(task)
        # Popped on release, because futures keep their callbacks and `work` may hold a window.
        entry = [(priority, next(self._serial), task, work, after)]
        arrivals, expected = itertools.count(), len(after)

        def arrive(_: object) -> None:
            if next(arrivals) == expected:
                heapq.heappush(self._ready, entry.pop())
                self._wakeups.put(None)

        for dependency in after:
            dependency.add_done_callback(arrive)
        arrive(None)
        if self.closed:
            task.cancel()
        elif len(self._threads) < self._most_threads:
            thread = threading.Thread(target=self._serve, name="merlin-arrow", daemon=True)
            thread.start()
            self._threads.append(thread)
        return task

    def wait(self, task: Task) -> None:
        while not self._most_threads and not task.done() and self._ready:
            self._run_next()
        while not task.done():
            # Once polars has put in its signal handler, Ctrl-C no longer ends an endless wait.
            with suppress(TimeoutError):
                task.exception(_WAKE_SECONDS)
        task.result()

    def _serve(self) -> None:
        while True:
            self._wakeups.get()
            if self.closed:
                self._wakeups.put(None)
                return
            self._run_next()

    def _run_next(self) -> None:
        _, _, task, work, after = heapq.heappop(self._ready)
        if not task.set_running_or_notify_cancel():
            return
        try:
            for dependency in after:
                dependency.result()
            work()
        except BaseException as error:
            task.set_exception(error)
        else:
            del work  # before anyone wakes: it may hold the last reference to decoded data
            task.set_result(None)
        self._unfinished.discard(task)

    def close(self) -> None:
        """Drop the tasks that have not started, and wait for the others, `patience` at most."""
        if self not in _open:
            return
        self.closed = True
        self._wakeups.put(None)
        for task in list(self._unfinished):
            task.cancel()
        if threading.current_thread() not in self._threads:
            self.join(self._patience)
            self._patience = self._patience and 0.0  # it is used up

    def join(self, seconds: float | None) -> None:
        end = time.monotonic() + (seconds or 0)
        for thread in self._threads:
            thread.join(seconds and max(end - time.monotonic(), 0))
        if not any(thread.is_alive() for thread in self._threads):
            self._ready.clear()
            self._unfinished.clear()  # whose callbacks refer back to this
            _open.discard(self)


@atexit.register
def _close_all() -> None:
    # A daemon thread that is still in native code while the interpreter ends can abort it.
    for workers in list(_open):
        workers.close()
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            workers.join(None)


def _abandon_all() -> None:
    # A forked child has none of the threads, and their futures' locks may be held for ever.
    while _open:
        _open.pop().closed = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
