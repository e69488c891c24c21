"""The work on one window, from decoded chunks to finished blocks of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from merlin_arrow.backends import NUMPY, HostArray
from merlin_arrow.backends.memory import aligned_copy
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import Error
from merlin_arrow.io.decoder import Chunk
from merlin_arrow.pipeline import arrange
from merlin_arrow.pipeline.batching import joined
from merlin_arrow.pipeline.order import Window
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.shares import Ranges, within
from merlin_arrow.pipeline.steps import Step
from merlin_arrow.table import Column, Table
from merlin_arrow.table.conform import conform
from merlin_arrow.table.layout import concat_rows, slice_rows

if TYPE_CHECKING:
    from merlin_arrow.backends.scatter import Permutation

_BATCHES_WORTH_A_COPY = 8


class Finish(Protocol):
    """The last work on each block."""

    copies: bool
    """Whether it usually writes the values anew."""

    def __call__(self, table: Table) -> Table: ...


class Visit(NamedTuple):
    """A window, and the ranges of its rows that are delivered."""

    window: Window
    spans: Ranges
    position: int
    """Of the window's first row, in the epoch."""
    delivered: int
    """The rows that the pass has delivered before it."""
    mixes: tuple[tuple[int, int], ...] = ()
    """(rows, seed) of each shuffled window. There are several where small ones go together."""


class Block(NamedTuple):
    """Rows of a window that go through the steps together, and the ranges of them that are kept."""

    start: int
    stop: int
    kept: Ranges


def _copying(plan: Plan, finish: Finish | None) -> Literal["first", "last"] | None:
    """When what is read-only in a block gets copied: before the steps, at the end, or never.

    Later is better, since stacking, padding and casting leave less to copy.
    """
    is_changed = bool(finish or plan.steps or plan.batch_steps)
    is_owned = not plan.is_only_read and (is_changed or not plan.input.is_borrowed)
    if plan.shuffle or not (is_owned or plan.shows_tables):
        return None
    return "first" if plan.shows_tables or plan.batch_steps else "last"


def run_steps(plan: Plan, steps: Sequence[Step], table: Table, epoch: int, position: int) -> Table:
    for number, step in enumerate(steps, plan.earlier_steps):
        table = step(table, (plan.seed, epoch, position, number, steps is plan.batch_steps))
    return table


class Assembly:
    """Call `prepare`, then `join` for all columns, then `block`; each from any thread."""

    def __init__(self, plan: Plan, visit: Visit, epoch: int, finish: Finish | None) -> None:
        self._plan, self._visit, self._epoch, self._finish = plan, visit, epoch, finish
        self._permutation: Permutation | None = None
        self._columns: dict[str, arrange.Arranged] = {}
        self._copying = _copying(plan, finish)
        size, (start, stop) = plan.batch_size or 1, visit.spans[0]
        self._first_batch = min(start + -visit.delivered % size, stop)
        # The caller still holds the last batch while the next windows load. As a view it would
        # keep this whole window alive, so the rows from here on are copied.
        rows, end = sum(high - low for low, high in visit.spans), visit.spans[-1][1]
        worth_copying = plan.batch_size and rows >= _BATCHES_WORTH_A_COPY * size
        self._tail = end - (visit.delivered + rows) % size - size if worth_copying else end

    def blocks(self, step: int) -> Iterator[Block]:
        """Each holds whole batches of the kept rows or a part of one, unless slices forbid it."""
        plan, delivered, size = self._plan, self._visit.delivered, self._plan.batch_size or 1
        if plan.is_random and plan.is_counted:
            yield from self._slices(int(plan.slice_rows))
            return
        most = plan.slice_rows
        step = step if step <= most and not plan.is_random else int(most // size * size or most)
        for start, stop in self._visit.spans:
            first = min(start + -delivered % size, stop)
            last, delivered = stop - (stop - first) % size, delivered + stop - start
            tail = min(max(self._tail, first), stop)
            marks = sorted({start, first, tail, last, stop})
            edges = [x for low, high in pairwise(marks) for x in range(low, high, step)]
            yield from (Block(low, high, [(low, high)]) for low, high in pairwise([*edges, stop]))

    def _slices(self, size: int) -> Iterator[Block]:
        """A random step sees the same slices whichever of their rows are wanted."""
        kept: dict[int, Ranges] = {}
        for start, stop in self._visit.spans:
            for first in range(start - start % size, stop, size):
                kept.setdefault(first, []).append((max(start, first), min(stop, first + size)))
        rows = self._visit.window.rows
        return (Block(first, min(first + size, rows), parts) for first, parts in kept.items())

    def prepare(self) -> None:
        if self._visit.mixes:
            from merlin_arrow.backends.scatter import Permutation

            self._permutation = Permutation(*self._visit.mixes)

    def join(self, names: list[str], results: list[list[Chunk]]) -> None:
        """Take the columns `names` out of the chunks that each decoding job gave."""
        plan, decoded = self._plan, [chunk for job in results for chunk in job]
        columns = {name: [chunk.pop(name) for chunk in decoded] for name in names}
        if self._permutation:
            whole, first = plan.moved_whole, self._first_batch
            self._columns.update(arrange.permuted(columns, whole, self._permutation, first))
        else:
            self._columns.update((name, arrange.in_order(x)) for name, x in columns.items())

    def block(self, block: Block) -> Table:
        plan, (start, stop, kept), rows = self._plan, block, None
        try:
            table = self._read(start, stop)
            table = writable(table) if self._copying == "first" else table
            table = run_steps(plan, plan.steps, table, self._epoch, self._visit.position + start)
            if kept != [(start, stop)]:
                rows = kept
                table = joined([table[low - start : high - start] for low, high in kept])
            if plan.batch_steps:
                return table
            table = delivered(plan, table)
            table = self._finish(table) if self._finish else table
            return writable(table) if self._copying == "last" else table
        except Error as error:
            if error.row is not None:
                error.place = self._locate(rows or [(start, stop)], error.row)
            raise

    def _read(self, start: int, stop: int) -> Table:
        plan, columns = self._plan, []
        for column, stored in plan.stored:
            layout = arrange.between(self._columns[column.name], start, stop)
            if start >= self._tail:
                layout = concat_rows(HOST, layout, slice_rows(HOST, layout, 0, 0))
            if stored is not column:
                layout = conform(layout, NUMPY, stored, column, column.name in plan.exact)
            columns.append(Column(column, layout))
        return Table(columns, plan.read)

    def _locate(self, ranges: Ranges, row: int) -> str | None:
        """The file and row that a row of these ranges of the window came from."""
        if not all(step.keeps_rows for step in self._plan.steps):
            return None
        [(row, _)] = within(ranges, [(row, row + 1)])
        if self._permutation:
            row = int(self._permutation.sources()[row])
        return self._plan.input.locate(*self._visit.window.origin(row))


def writable(table: Table) -> Table:
    """With a copy of each array that is read-only."""

    def own(array: HostArray) -> HostArray:
        return array if array.flags.writeable else aligned_copy(array)

    return Table([Column(c.schema, c.layout.map(own)) for c in table.columns], table.schema)


def delivered(plan: Plan, table: Table) -> Table:
    """The plan's columns in its order, which may be fewer than its steps leave."""
    if table.schema is plan.schema:
        return table
    return Table([table[column.name].described(column) for column in plan.schema], plan.schema)
