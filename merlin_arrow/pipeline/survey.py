"""Measuring every row once on the worker threads, and finding where a row came from."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from merlin_arrow.backends.cores import usable_cores
from merlin_arrow.pipeline import derived, passes, shares
from merlin_arrow.pipeline.dataset import Dataset, finite_plan
from merlin_arrow.pipeline.inputs.ray_data import is_ray_data
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.sources import dataset
from merlin_arrow.pipeline.streams import tables_of
from merlin_arrow.table import Table

_LEAST_THREADED_BYTES = 8 << 20
# A column of a block stays in cache from its least value to its greatest, and outlasts the wait
# for the GIL between the two.
_COLUMN_BYTES = 4 << 20

T = TypeVar("T")
Part = Plan | Table
Advance = Callable[[int], None]
"""Is told of each number of rows that has been measured."""


def parts_of(data: Any) -> Generator[Part, None, None]:
    """At least one, from whatever `dataset` or `write_parquet` takes. Tables are numpy-backed."""
    if isinstance(data, str | os.PathLike):
        raise TypeError(f"Give data, not the path {str(data)!r}. Open it with read_parquet.")
    is_lazy = callable(data) or hasattr(data, "get_fragments") or is_ray_data(data)
    if isinstance(data, Dataset) or is_lazy:
        yield finite_plan(dataset(data))
        return
    for given in tables_of(data):
        yield given.to("numpy", detach=True)


def measured(
    part: Part, names: list[str], work_for: Callable[[Table], Callable[[], T]]
) -> Iterator[tuple[int, T]]:
    """The rows of each block in order, with the result of its work, which must not edit it.

    Blocks have at least the columns `names`. `work_for` sees them in order, on this thread.
    """
    if isinstance(part, Table):
        yield from _in_memory(part, work_for)
        return
    plan = finite_plan(Dataset(part).select(names))
    if plan.batch_steps or (plan.batch_size and not plan.is_counted):
        plan = derived.restarted(plan)  # its rows depend on its batches
    ranges = passes.whole_cut(plan).ranges
    plan = replace(plan, batch_size=None, drop_last=False, is_only_read=True)
    with closing(passes.start(plan, 0, ranges)) as run:
        blocks = filter(len, passes.results(plan, run))
        yield from run.mapped(partial(_counted, len(x), work_for(x)) for x in blocks)


def _in_memory(table: Table, work_for: Callable[[Table], Callable[[], T]]) -> list[tuple[int, T]]:
    rows, sizes = len(table), [c.layout.array_bytes() for c in table.columns]
    if sum(sizes) < _LEAST_THREADED_BYTES:
        return [(rows, work_for(table)())]
    threads = usable_cores()
    step = math.ceil(rows / threads / math.ceil(max(sizes) / _COLUMN_BYTES / threads))
    with ThreadPoolExecutor(threads, "merlin-arrow") as pool:
        blocks = (table.slice(start, step) for start in range(0, rows, step))
        tasks = [pool.submit(_counted, len(x), work_for(x)) for x in blocks]
        return [task.result() for task in tasks]


def _counted(rows: int, work: Callable[[], T]) -> tuple[int, T]:
    return rows, work()


def locate(plan: Plan, row: int) -> str | None:
    """Where a row of epoch 0 is in the plan's input, if that can be known."""
    if not plan.is_counted:
        return None
    [(position, _)] = shares.within(passes.whole_cut(plan).ranges, [(row, row + 1)])
    window, start, _ = next(x for x in plan.stretches(0) if position < x.start + x.rows)
    row = position - start
    if window.seed is not None:
        from merlin_arrow.backends.scatter import Permutation

        row = int(Permutation((window.rows, window.seed)).sources()[row])
    return plan.input.locate(*window.origin(row))
