"""Scheduling a plan's windows on worker threads, no further ahead than memory allows."""

from __future__ import annotations

import importlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

from merlin_arrow.backends.memory import release_unused
from merlin_arrow.errors import Error
from merlin_arrow.io.decoder import Chunk, Cursor, Decoder
from merlin_arrow.io.ipc import IpcReader
from merlin_arrow.io.reader import JOB_BYTES, bundled
from merlin_arrow.pipeline.assembly import Assembly, Finish
from merlin_arrow.pipeline.order import Window
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.workers import Task, Workers
from merlin_arrow.table import Table

# Within a window, later stages go first: they free memory, and their input is still in cache.
_BLOCK, _JOIN, _PREPARE, _DECODE = range(4)
_BLOCK_BYTES = 4 << 20
_LEAST_BLOCK_BYTES_PER_COLUMN = 256 << 10
# Below these sizes, the memory that trimming the pool or decoding in turn would save is slight.
_TRIMMING_WINDOW_BYTES = 16 << 20
_LARGE_WINDOW_BYTES = 96 << 20


def load_kernels() -> None:
    """Import numba and the kernels here, so that no worker is inside an import during a fork."""
    importlib.import_module("merlin_arrow.backends.scatter")


class Stopped(Error, RuntimeError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "This iteration was stopped by close(), an error or a fork",
            "Iterate the loader again to start a new one.",
        )


@dataclass
class _Block:
    window: Window
    rows: int
    task: Task | Callable[[], Task]
    """Until it is wanted, the function that submits it."""
    table: list[Table]

    def submitted(self) -> Task:
        if callable(self.task):
            self.task = self.task()
        return self.task


class Run:
    """One pass over `windows`. Whoever makes it must close it.

    By default two windows are alive: the one being consumed and the next. Decoding or joining
    one takes up to twice its size, so large windows take turns, and peak near three in all.
    """

    def __init__(self, plan: Plan, windows: Iterable[Window], finish: Finish | None = None) -> None:
        if plan.shuffle:
            load_kernels()
        self._plan, self._windows, self._finish = plan, iter(windows), finish
        self._reader = plan.reader()
        self._step = _block_rows(plan)
        self._workers = Workers(plan.thread_count)
        self._blocks: deque[_Block] = deque()
        self._last_decodes: dict[int, list[Task]] = {}
        self._cursor_tasks: dict[Cursor, Task] = {}
        self._last_joins: list[Task] = []

    def tables(self) -> Iterator[Table]:
        """Blocks that hold whole batches or a part of one. Let go of each before the next."""
        while self._look_ahead():
            try:
                self._blocks[0].submitted().result()
            except CancelledError:
                raise Stopped from None
            yield self._blocks.popleft().table.pop()

    def close(self) -> None:
        self._workers.close()
        self._reader.close()
        self._blocks.clear()
        self._cursor_tasks.clear()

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
        if blocks:
            blocks[0].submitted()
        room = wanted and max(wanted, plan.thread_count * self._step)
        for block in islice(blocks, 1, None):
            if room <= 0:
                break
            block.submitted()
            room -= block.rows
        return bool(blocks)

    def _rows_beyond_this_window(self) -> int:
        first, last = self._blocks[0].window, self._blocks[-1].window
        return last.start + last.rows - first.start - first.rows

    def _start(self, window: Window) -> None:
        assembly, submit = Assembly(self._plan, window, self._finish), self._workers.submit
        bundles: Sequence[Decoder | IpcReader] = self._reader.bundles
        size = window.rows * sum(decoder.row_bytes for decoder in bundles)
        before = [submit(assembly.prepare, (window.start, _PREPARE)), *self._last_joins]
        self._cursor_tasks = {c: t for c, t in self._cursor_tasks.items() if not t.done()}
        joins = []
        for bundle, decoder in enumerate(bundles):
            decodes, results = self._decode(window, bundle, in_turn=size > _LARGE_WINDOW_BYTES)
            count = math.ceil(window.rows * decoder.row_bytes / JOB_BYTES)
            for names in bundled(self._plan.source.weights(decoder.names), count):
                work = partial(assembly.join, list(names), results)
                joins.append(submit(work, (window.start, _JOIN), [*decodes, *before]))
        self._last_joins = joins
        if size > _TRIMMING_WINDOW_BYTES:
            # Now, when the most is in use: at other times the free pages are about to be reused.
            submit(release_unused, (window.start, _BLOCK), joins)
        for start, stop in pairwise(assembly.edges(self._step)):
            table: list[Table] = []
            work = partial(_keep, table.append, partial(assembly.block, start, stop))
            later = partial(submit, work, (window.start, _BLOCK), joins)
            self._blocks.append(_Block(window, stop - start, later, table))

    def _decode(
        self, window: Window, bundle: int, in_turn: bool
    ) -> tuple[list[Task], list[list[Chunk]]]:
        """Tasks that decode a bundle, `in_turn` after the last window's, and their chunks to be."""
        tasks, results = [], []
        for job in self._reader.jobs(bundle, window.pieces):
            chunks: list[Chunk] = []
            after = list(self._last_decodes.get(bundle, ()) if in_turn else ())
            if job.cursor in self._cursor_tasks:
                after.append(self._cursor_tasks[job.cursor])
            work = partial(_keep, chunks.extend, job.run)
            tasks.append(self._workers.submit(work, (window.start, _DECODE), after))
            results.append(chunks)
            if job.cursor:
                self._cursor_tasks[job.cursor] = tasks[-1]
        self._last_decodes[bundle] = tasks
        return tasks, results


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
