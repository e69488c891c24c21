"""Scheduling a plan's windows on worker threads, no further ahead than memory allows."""

from __future__ import annotations

import importlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from merlin_arrow.backends.memory import Trimmer
from merlin_arrow.errors import Error
from merlin_arrow.io.decoder import Chunk, Cursor
from merlin_arrow.io.reader import Request, bundled, job_bytes
from merlin_arrow.pipeline.assembly import Assembly, Finish, Visit
from merlin_arrow.pipeline.grouping import together
from merlin_arrow.pipeline.order import Window
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.shares import length
from merlin_arrow.pipeline.workers import Task, Workers
from merlin_arrow.table import Table

T = TypeVar("T")

# Within a window, later stages go first: they free memory, and their input is still in cache.
_BLOCK, _JOIN, _PREPARE, _DECODE = range(4)
_BLOCK_BYTES = 4 << 20
_PLAIN_BLOCKS = 4
_MOST_WINDOWS_AHEAD = 4
_GROUPED_BYTES = 4 << 20
_LEAST_BLOCK_BYTES_PER_COLUMN = 256 << 10
# Below this, starting threads takes longer than the work.
_TINY_BYTES = 512 << 10
# Below this, the memory that decoding in turn would save is slight.
_LARGE_WINDOW_BYTES = 64 << 20
# Our own tasks are short, but the caller's function may take any time, and Ctrl-C cannot stop it.
_PATIENCE_SECONDS = 0.5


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
    rows_after: int
    """The rows that the pass delivers up to the end of its window."""
    rows: int
    task: Task | Callable[[], Task]
    """Until it is wanted, the function that submits it."""
    table: list[Table]

    def submitted(self) -> Task:
        if callable(self.task):
            self.task = self.task()
        return self.task


class Run:
    """One pass over `visits`. Whoever makes it must close it.

    By default two windows are alive: the one being consumed and the next. Decoding or joining
    one takes up to twice its size, so large windows take turns, and peak near three in all.
    """

    def __init__(
        self, plan: Plan, visits: Iterable[Visit], epoch: int, finish: Finish | None
    ) -> None:
        if plan.shuffle:
            load_kernels()
        self._plan, self._visits, self._epoch, self._finish = plan, iter(visits), epoch, finish
        window, self._threads = plan.shuffle and plan.shuffle.window, plan.thread_count
        self._reader = plan.input.reading(
            Request(plan.read, window, self._threads, plan.is_only_read)
        )
        is_remote = bool(self._reader.bytes_ahead)
        # A random step's slices end where windows do, and a generator is not to be run ahead.
        if plan.shuffle and plan.prefetch and not (plan.is_random or plan.is_stream or is_remote):
            self._visits = together(visits, _GROUPED_BYTES / max(sum(plan.weights.values()), 1))
        self._ahead = 0.0  # the rows that the input wants started beyond the current window
        self._step, self._trimmer = _block_rows(plan, finish), Trimmer()
        self._workers = Workers(
            0 if _is_tiny(plan) and not is_remote else self._threads,
            _PATIENCE_SECONDS if _runs_callers_code(plan) else None,
        )
        self._weights = [
            {name: plan.weights[name] for name in bundle.names} for bundle in self._reader.bundles
        ]
        self._blocks: deque[_Block] = deque()
        self._last_decodes: dict[int, list[Task]] = {}
        self._cursor_tasks: dict[Cursor, Task] = {}
        self._last_joins: list[Task] = []

    def tables(self) -> Iterator[Table]:
        """Blocks that hold whole batches or a part of one. Let go of each before the next."""
        while self._look_ahead():
            self._wait(self._blocks[0].submitted())
            yield self._blocks.popleft().table.pop()

    def mapped(self, works: Iterator[Callable[[], T]], ahead: int = 0) -> Iterator[T]:
        """The results of `works` in order, of which `ahead`, or one a thread, run ahead."""
        ahead = self._plan.prefetch and (ahead or self._threads)
        pending: deque[tuple[Task, list[T]]] = deque()
        while True:
            for work in islice(works, ahead + 1 - len(pending)):
                result: list[T] = []
                pending.append(
                    (self._workers.submit(partial(_keep, result.append, work), (-1,)), result)
                )
            if not pending:
                return
            self._wait(pending[0][0])
            yield pending.popleft()[1].pop()

    def close(self) -> None:
        self._workers.close()
        self._reader.close()
        self._blocks.clear()
        self._cursor_tasks.clear()
        self._visits = iter(())  # which may hold the caller's generator

    def _look_ahead(self) -> bool:
        """Start what the next block and the prefetch need. False at the end of the epoch."""
        if self._workers.closed:
            raise Stopped
        self._reader.check()
        plan, blocks = self._plan, self._blocks
        wanted = plan.prefetch * (plan.batch_size or 1)
        while not blocks or (wanted and self._rows_beyond_this_window() < max(wanted, self._ahead)):
            if (visit := next(self._visits, None)) is None:
                break
            self._start(visit)
        if blocks:
            blocks[0].submitted()
        room = wanted and max(wanted, self._threads * min(self._step, plan.slice_rows))
        for block in islice(blocks, 1, None):
            if room <= 0:
                break
            block.submitted()
            room -= block.rows
        return bool(blocks)

    def _rows_beyond_this_window(self) -> int:
        return self._blocks[-1].rows_after - self._blocks[0].rows_after

    def _start(self, visit: Visit) -> None:
        assembly = Assembly(self._plan, visit, self._epoch, self._finish)
        # Tasks go by their window's start, which must grow when windows repeat too.
        window, submit = visit.window._replace(start=visit.delivered), self._workers.submit
        bundles = self._reader.bundles
        size = window.rows * sum(decoder.row_bytes for decoder in bundles)
        before = [submit(assembly.prepare, (window.start, _PREPARE)), *self._last_joins]
        self._cursor_tasks = {c: t for c, t in self._cursor_tasks.items() if not t.done()}
        joins = []
        for bundle, decoder in enumerate(bundles):
            decodes, results = self._decode(window, bundle, in_turn=size > _LARGE_WINDOW_BYTES)
            count = math.ceil(window.rows * decoder.row_bytes / job_bytes(size, self._threads))
            for names in bundled(self._weights[bundle], count):
                work = partial(assembly.join, list(names), results)
                joins.append(submit(work, (window.start, _JOIN), [*decodes, *before]))
        self._last_joins = joins
        # The pieces of a row group come one after another, however early they are asked for.
        most = 0 if self._cursor_tasks else _MOST_WINDOWS_AHEAD
        self._ahead = window.rows * min(self._reader.bytes_ahead / max(size, 1), most)
        if not self._plan.input.is_borrowed and self._trimmer.is_due(size):
            # Now, when the most is in use: at other times the free pages are about to be reused.
            submit(self._trimmer.trim, (window.start, _BLOCK), joins)
        for block in assembly.blocks(self._step):
            table: list[Table] = []
            work = partial(_keep, table.append, partial(assembly.block, block))
            later = partial(submit, work, (window.start, _BLOCK), joins)
            self._blocks.append(
                _Block(visit.delivered + length(visit.spans), length(block.kept), later, table)
            )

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

    def _wait(self, task: Task) -> None:
        try:
            self._workers.wait(task)
        except CancelledError:
            raise Stopped from None


def _runs_callers_code(plan: Plan) -> bool:
    return bool(plan.is_stream or plan.functions or plan.batch_steps)


def _is_tiny(plan: Plan) -> bool:
    return (
        not _runs_callers_code(plan)
        and sum(plan.input.sizes) * sum(plan.weights.values()) < _TINY_BYTES
    )


def _keep(store: Callable[[Any], None], make: Callable[[], Any]) -> None:
    # Not as the task's result, which would live as long as anything depends on the task.
    store(make())


def _block_rows(plan: Plan, finish: Finish | None) -> int:
    """Whole batches that make a cache-sized block of the columns that are copied block by block."""
    is_reworked = bool(plan.steps or (finish and finish.copies))
    left = () if is_reworked else plan.moved_whole
    moved = sum(size for name, size in plan.weights.items() if name not in left)
    size = max(_BLOCK_BYTES, _LEAST_BLOCK_BYTES_PER_COLUMN * len(plan.read))
    if not (is_reworked or plan.shuffle):  # a slice or one copy, to which the cache is no help
        size *= _PLAIN_BLOCKS
    rows = size / max(moved, 1)
    batch = plan.batch_size or 1
    return math.ceil(rows / batch) * batch
