"""Running a plan: each window is decoded, permuted and finished on worker threads."""

from __future__ import annotations

import importlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from typing import TYPE_CHECKING

from merlin_arrow.backends import NUMPY
from merlin_arrow.backends.memory import aligned_copy
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import Error
from merlin_arrow.io import Reader
from merlin_arrow.io.decoder import Chunk, Cursor
from merlin_arrow.io.reader import JOB_BYTES, Job, bundled
from merlin_arrow.pipeline.order import Window
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.workers import Task, Workers
from merlin_arrow.table import Column, Table
from merlin_arrow.table.conform import conform
from merlin_arrow.table.layout import Layout, concat_rows

if TYPE_CHECKING:
    from merlin_arrow.table.permute import Permutation

Finish = Callable[[Table], Table]

# Within a window, later stages go first: they free memory, and their input is still in cache.
_FINISH, _JOIN, _PERMUTE, _DECODE = range(4)


def load_kernels() -> None:
    """Import numba and the kernels here, so that no worker is inside an import during a fork."""
    importlib.import_module("merlin_arrow.table.permute")


class Stopped(Error, RuntimeError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "This iteration was stopped by close(), an error or a fork",
            "Iterate the loader again to start a new one.",
        )


class Run:
    """One pass over `windows`. Whoever makes it must close it.

    By default two windows are alive: the one being consumed and the next. Only one at a time is
    joined, which is when it may be held twice, so memory peaks at three windows.
    """

    def __init__(self, plan: Plan, windows: Iterable[Window], finish: Finish | None = None) -> None:
        if plan.shuffle:
            load_kernels()
        self._plan, self._windows, self._finish = plan, iter(windows), finish
        self._reader = Reader(plan.source, plan.schema, plan.shuffle and plan.shuffle.window)
        self._workers = Workers(plan.thread_count)
        self._started: deque[tuple[_Assembly, Task]] = deque()
        self._last_of_cursor: dict[Cursor, Task] = {}

    def tables(self) -> Iterator[Table]:
        """A table for each window. Let go of one before asking for the next."""
        while self._start_enough():
            try:
                self._started[0][1].result()
            except CancelledError:
                raise Stopped from None
            yield self._started.popleft()[0].tables.pop()

    def close(self) -> None:
        self._workers.close()
        self._started.clear()
        self._last_of_cursor.clear()
        self._reader.close()

    def _start_enough(self) -> bool:
        """Start the next window, and enough after it to cover the prefetch. False at the end."""
        if self._workers.closed:
            raise Stopped
        size = self._plan.batch_size
        amounts = [assembly.window.rows / size if size else 1 for assembly, _ in self._started]
        ahead = sum(amounts[1:])
        while not self._started or ahead < self._plan.prefetch:
            window = next(self._windows, None)
            if window is None:
                break
            ahead += (window.rows / size if size else 1) if self._started else 0
            self._started.append(self._start(window))
        return bool(self._started)

    def _start(self, window: Window) -> tuple[_Assembly, Task]:
        assembly, submit = _Assembly(self._plan, window), self._workers.submit
        gates = [self._started[-1][1]] if self._started else []
        if window.seed is not None:
            gates.append(submit(assembly.permute, (window.start, _PERMUTE)))
        joins, last_of_cursor = [], {}
        for number, decoder in enumerate(self._reader.bundles):
            decodes, results = [], []
            for job in self._reader.jobs(number, window.pieces):
                chunks: list[Chunk] = []
                earlier = self._last_of_cursor.get(job.cursor) if job.cursor else None
                work, after = partial(_decode, job, chunks), [earlier] if earlier else []
                decodes.append(submit(work, (window.start, _DECODE), after))
                results.append(chunks)
                if job.cursor:
                    last_of_cursor[job.cursor] = decodes[-1]
            count = math.ceil(window.rows * decoder.row_bytes / JOB_BYTES)
            for names in bundled(self._plan.source.weights(decoder.names), count):
                work = partial(assembly.join, list(names), results)
                joins.append(submit(work, (window.start, _JOIN), [*decodes, *gates]))
        self._last_of_cursor = {
            cursor: task for cursor, task in self._last_of_cursor.items() if not task.done()
        } | last_of_cursor
        finish = partial(assembly.finish, self._finish)
        return assembly, submit(finish, (window.start, _FINISH), joins)


def _decode(job: Job, into: list[Chunk]) -> None:
    into.extend(job.run())


class _Assembly:
    """One window on its way from decoded chunks to a table."""

    def __init__(self, plan: Plan, window: Window) -> None:
        self.window, self._plan = window, plan
        self.tables: list[Table] = []
        self._permutation: Permutation | None = None
        self._layouts: dict[str, Layout] = {}

    def permute(self) -> None:
        from merlin_arrow.table.permute import Permutation

        assert self.window.seed is not None
        self._permutation = Permutation(self.window.rows, self.window.seed)

    def join(self, names: list[str], results: list[list[Chunk]]) -> None:
        columns = {n: [chunk.pop(n) for chunks in results for chunk in chunks] for n in names}
        if self._permutation is None:
            self._layouts.update((name, _joined(columns.pop(name))) for name in names)
            return
        from merlin_arrow.table.permute import permuted

        first_whole_batch = -self.window.start % (self._plan.batch_size or 1)
        self._layouts.update(permuted(columns, self._permutation, first_whole_batch))

    def finish(self, finish: Finish | None) -> None:
        schema, stored, layouts = self._plan.schema, self._plan.source.schema, self._layouts
        try:
            table = Table(
                (Column(c, conform(layouts.pop(c.name), NUMPY, stored[c.name], c)) for c in schema),
                schema,
            )
            self.tables.append(finish(table) if finish else table)
        except Error as error:
            if error.row is not None:
                error.place = self._locate(error.row)
            raise
        self._permutation = None

    def _locate(self, row: int) -> str:
        """The file and row that a row of the finished window came from."""
        if self._permutation is not None:
            row = int(self._permutation.sources()[row])
        for piece in self.window.pieces:
            if row < piece.stop - piece.start:
                break
            row -= piece.stop - piece.start
        group = self._plan.source.groups[piece.group]
        return f"{group.file.path}, row {group.first_row + piece.start + row}"


def _joined(chunks: list[Layout]) -> Layout:
    """The chunks as one layout that its receiver may write to."""
    joined = concat_rows(HOST, *chunks)
    return joined.map(lambda array: array if array.flags.writeable else aligned_copy(array))
