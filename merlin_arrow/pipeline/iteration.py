"""The iterator that callers hold, whose end is the end of its threads."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Generic, NoReturn, TypeVar

from merlin_arrow.pipeline.engine import Run, Stopped

T = TypeVar("T")


class Iteration(Generic[T]):
    """`items` from `run`, which is closed at the end, on an error, or when this is dropped."""

    def __init__(self, run: Run, items: Iterator[T]) -> None:
        self._next = items.__next__
        self._release = weakref.finalize(self, run.close)

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        try:
            return self._next()
        except StopIteration:
            self._next = iter(()).__next__
            self._release()
            raise
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Free the threads and memory. Asking for more then raises, so as not to look complete."""
        if self._release.alive:
            self._next = _stopped
            self._release()


def _stopped() -> NoReturn:
    raise Stopped
