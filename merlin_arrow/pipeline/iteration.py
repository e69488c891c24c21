"""The iterator that callers hold, whose end is the end of its threads."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Generic, NoReturn, TypeVar

from merlin_arrow.pipeline.engine import Run, Stopped

T = TypeVar("T")


class Count:
    """How far an iteration has got. It outlives the iteration without keeping that alive."""

    __slots__ = ("is_finished", "steps")

    def __init__(self) -> None:
        self.steps, self.is_finished = 0, False


class Iteration(Generic[T]):
    """The items of each of `passes`, which start when they are reached.

    A pass's run is closed at its end, on an error, or when this is dropped.
    """

    def __init__(
        self, passes: Iterator[tuple[Run, Iterator[T]]], count: Count | None = None
    ) -> None:
        self._passes, self._count, self._began = passes, count or Count(), -1
        self._next: Callable[[], T] = iter(()).__next__
        self._runs: list[Run] = []
        self._release = weakref.finalize(self, _close, self._runs)

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        try:
            while True:
                try:
                    item: T = self._next()
                except StopIteration:
                    if self._next_pass():
                        continue
                    raise
                self._count.steps += 1
                return item
        except StopIteration:
            self._release()
            raise
        except BaseException:
            self.close()
            raise

    def _next_pass(self) -> bool:
        self._next = iter(()).__next__
        _close(self._runs)
        # After a pass with nothing in it, endless passes would never give anything.
        following = None if self._began == self._count.steps else next(self._passes, None)
        if following is None:
            self._count.is_finished, self._passes = True, iter(())
            return False
        self._runs.append(following[0])
        self._next, self._began = following[1].__next__, self._count.steps
        return True

    def close(self) -> None:
        """Free the threads and memory. Asking for more then raises, so as not to look complete."""
        if self._release.alive:
            self._next, self._passes = _stopped, iter(())
            self._release()


def _close(runs: list[Run]) -> None:
    while runs:
        runs.pop().close()


def _stopped() -> NoReturn:
    raise Stopped
