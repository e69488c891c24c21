"""Scheduling a plan's windows on worker threads, no further ahead than memory allows."""

from __future__ import annotations

import importlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from merlin_arrow.errors import Error
from merlin_arrow.io import Reader
from merlin_arrow.io.decoder import Chunk, Cursor
from merlin_arrow.io.reader import JOB_BYTES, bundled
from merlin_arrow.pipeline.assembly import Assembly, Finish
from merlin_arrow.pipeline.order import Window
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.workers import Task, Workers
from merlin_arrow.table import Table

# Within a window, later stages go first: they free memory, and their input is still in cache.
_BLOCK, _JOIN, _PREPARE, _DECODE = range(4)
_BLOCK_BYTES = 8 << 20
_LEAST_BLOCK_BYTES_PER_COLUMN = 256 << 10
_SMALL_WINDOW_BYTES = 64 << 20


def load_kernels() -> None:
    """Import numba and the kernels here, so that no worker is inside an import during a fork."""
    importlib.import_module("merlin_arrow.backends.scatter")


class Stopped(Error, RuntimeError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "This iteration was stopped by close(), an error or a fork",
            "Iterate the loader again to start a new one.",
        )


class _Block(NamedTuple):
    window: Window
    rows: int
    submit: list[Callable[[], Task]]
    """Emptied when called, because it holds the window's memory."""
    task: list[Task]
    table: list[Table]


class Run:
    """One pass over `windows`. Whoever makes it must close it.

    By default two windows are alive: the one being consumed and the next. Only one at a time is
    decoded or joined, which takes up to twice its size, so memory peaks near three windows.
    """

    def __init__(self, plan: Plan, windows: Iterable[Window], finish: Finish | None = None) -> None:
        if plan.shuffle:
            load_kernels()
        self._plan, self._windows, self._finish = plan, iter(windows), finish
        self._reader = Reader(plan.source, plan.schema, plan.shuffle and plan.shuffle.window)
        self._step = _block_rows(plan)
        self._workers = Workers(plan.thread_count)
        self._blocks: deque[_Block] = deque()
        self._last_decodes: dict[int | Cursor, list[Task]] = {}
        self._last_joins: list[Task] = []

    def tables(self) -> Iterator[Table]:
        """Blocks that hold whole batches or a part of one. Let go of each before the next."""
        while self._look_ahead():
            try:
                self._blocks[0].task[0].result()
            except CancelledError:
                raise Stopped from None
            yield self._blocks.popleft().table.pop()

    def close(self) -> None:
        self._workers.close()
        self._reader.close()
        self._blocks.clear()
        self._last_decodes, self._last_joins = {}, []

    def _look_ahead(self) -> bool:
        """Start what the next block and the prefetch need. False at the end of the epoch."""
        if self._workers.closed:
            raise Stopped
        plan, blocks = self._plan, self._blocks
        wanted = plan.prefetch * (plan.batch_size or 1)
        while not blocks or (wanted and self._rows_beyond_this_window() < wanted):
            if (window := next(self._windows, None)) is None:
                break
            self._start(window)
        room = wanted and max(wanted, plan.thread_count * self._step)
        for block in blocks:
            if block.submit:
                block.task.append(block.submit.pop()())
            room -= block is not blocks[0] and block.rows
            if room <= 0:
                break
        return bool(blocks)

    def _rows_beyond_this_window(self) -> int:
        first, last = self._blocks[0].window, self._blocks[-1].window
        return last.start + last.rows - first.start - first.rows

    def _start(self, window: Window) -> None:
        assembly, submit = Assembly(self._plan, window, self._finish), self._workers.submit
        before = [submit(assembly.prepare, (window.start, _PREPARE)), *self._last_joins]
        earlier, self._last_decodes, joins = self._last_decodes, {}, []
        is_large = (
            window.rows * sum(d.row_bytes for d in self._reader.bundles) > _SMALL_WINDOW_BYTES
        )
        for bundle, decoder in enumerate(self._reader.bundles):
            decodes, results = [], []
            for job in self._reader.jobs(bundle, window.pieces):
                chunks: list[Chunk] = []
                after = earlier.get(bundle, []) if is_large else []
                after = after + earlier.pop(job.cursor, []) if job.cursor else after
                decodes.append(
                    submit(partial(_keep, chunks.extend, job.run), (window.start, _DECODE), after)
                )
                results.append(chunks)
                if job.cursor:
                    self._last_decodes[job.cursor] = decodes[-1:]
            self._last_decodes[bundle] = decodes
            count = math.ceil(window.rows * decoder.row_bytes / JOB_BYTES)
            for names in bundled(self._plan.source.weights(decoder.names), count):
                work = partial(assembly.join, list(names), results)
                joins.append(submit(work, (window.start, _JOIN), [*decodes, *before]))
        for key, tasks in earlier.items():
            if isinstance(key, Cursor) and not tasks[0].done():
                self._last_decodes[key] = tasks
        self._last_joins = joins
        for start, stop in pairwise(assembly.edges(self._step)):
            table: list[Table] = []
            work = partial(_keep, table.append, partial(assembly.block, start, stop))
            later = partial(submit, work, (window.start, _BLOCK), joins)
            self._blocks.append(_Block(window, stop - start, [later], [], table))


def _keep(store: Callable[[Any], None], make: Callable[[], Any]) -> None:
    # Not as the task's result, which would live as long as anything depends on the task.
    store(make())


def _block_rows(plan: Plan) -> int:
    """Whole batches that make a cache-sized block of the columns that are moved block by block."""
    moved = [name for name in plan.schema.column_names if name not in plan.moved_whole]
    size = max(_BLOCK_BYTES, _LEAST_BLOCK_BYTES_PER_COLUMN * len(plan.schema))
    rows = size / max(sum(plan.source.weights(moved).values()), 1)
    batch = plan.batch_size or 1
    return math.ceil(rows / batch) * batch
