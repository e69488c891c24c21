"""The work on one window, from decoded chunks to finished blocks of rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from merlin_arrow.backends import NUMPY
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import Error
from merlin_arrow.io.decoder import Chunk
from merlin_arrow.pipeline import arrange
from merlin_arrow.pipeline.order import Window
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.table import Column, Table
from merlin_arrow.table.conform import conform
from merlin_arrow.table.layout import concat_rows, slice_rows

if TYPE_CHECKING:
    from merlin_arrow.backends.scatter import Permutation

Finish = Callable[[Table], Table]

_BATCHES_WORTH_A_COPY = 8


class Assembly:
    """Call `prepare`, then `join` for all columns, then `block`; each from any thread."""

    def __init__(self, plan: Plan, window: Window, finish: Finish | None) -> None:
        self._plan, self._window, self._finish = plan, window, finish
        self._permutation: Permutation | None = None
        self._columns: dict[str, arrange.Rows] = {}
        size = plan.batch_size or 1
        self._first_batch = min(-window.start % size, window.rows)
        self._batches_end = window.rows - (window.rows - self._first_batch) % size
        # The caller still holds the last batch while the next windows load. As a view it would
        # keep this whole window alive, so the rows from here on are copied.
        worth_copying = plan.batch_size and window.rows >= _BATCHES_WORTH_A_COPY * size
        self._tail = self._batches_end - size if worth_copying else window.rows

    def edges(self, step: int) -> list[int]:
        """Where blocks begin and end. Each holds whole batches, or else a part of one."""
        body = range(self._first_batch, min(self._tail, self._batches_end), step)
        return sorted({0, *body, self._tail, self._batches_end, self._window.rows})

    def prepare(self) -> None:
        if self._window.seed is not None:
            from merlin_arrow.backends.scatter import Permutation

            self._permutation = Permutation(self._window.rows, self._window.seed)

    def join(self, names: list[str], results: list[list[Chunk]]) -> None:
        """Take the columns `names` out of the chunks that each decoding job gave."""
        stored = self._plan.source.schema
        columns = {stored[n]: [chunk.pop(n) for job in results for chunk in job] for n in names}
        if self._permutation:
            whole, first = self._plan.moved_whole, self._first_batch
            self._columns.update(arrange.permuted(columns, whole, self._permutation, first))
        else:
            owned = self._finish is not None or not self._plan.source.is_mapped
            self._columns.update(
                (c.name, arrange.in_order(chunks, owned)) for c, chunks in columns.items()
            )

    def block(self, start: int, stop: int) -> Table:
        schema, stored, columns = self._plan.schema, self._plan.source.schema, []
        try:
            for column in schema:
                layout = self._columns[column.name](start, stop)
                if start >= self._tail:
                    layout = concat_rows(HOST, layout, slice_rows(HOST, layout, 0, 0))
                exact = column.name in self._plan.exact
                layout = conform(layout, NUMPY, stored[column.name], column, exact)
                columns.append(Column(column, layout))
            table = Table(columns, schema)
            return self._finish(table) if self._finish else table
        except Error as error:
            if error.row is not None:
                error.place = self._locate(start + error.row)
            raise

    def _locate(self, row: int) -> str:
        """The file and row that a position in the window came from."""
        if self._permutation:
            row = int(self._permutation.sources()[row])
        for piece in self._window.pieces:
            if row < piece.stop - piece.start:
                break
            row -= piece.stop - piece.start
        group = self._plan.source.groups[piece.group]
        return f"{group.file.path}, row {group.first_row + piece.start + row}"
