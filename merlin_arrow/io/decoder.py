"""Decoding row groups, whole or in pieces, into host layouts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa

from merlin_arrow.errors import DataError
from merlin_arrow.io import polars_decoder
from merlin_arrow.io.fetch import Fetch
from merlin_arrow.io.footer import File, reading
from merlin_arrow.io.parquet import ParquetSource
from merlin_arrow.io.remote_path import RemotePath
from merlin_arrow.io.source import RowGroup, by_file
from merlin_arrow.schema.arrow import infer_columns
from merlin_arrow.table.arrow_import import import_array
from merlin_arrow.table.layout import Layout

Chunk = dict[str, Layout]
"""Consecutive rows of some columns."""

# Below this, copying tables together costs less than importing each of their columns.
_SMALL_COLUMN_BYTES = 128 << 10
_SMALL_CHUNK_BYTES = 1 << 20


class Decoder:
    """Decodes the columns `names` of a source, and no others."""

    def __init__(
        self, source: ParquetSource, names: list[str], row_bytes: float, use_polars: bool
    ) -> None:
        self.source, self.names, self.row_bytes = source, names, max(row_bytes, 1)
        self.use_polars = use_polars
        self._leaves: dict[str, list[str]] = {}
        for name in names:
            self._leaves.setdefault(source.schema[name].root, []).append(name)
        self._indices: dict[object, list[int]] = {}
        self._imports: tuple[pa.Schema | None, list[tuple[str, bool, list[str]]]] = None, []

    def fetch(self, groups: Sequence[RowGroup], share: float = 1) -> Fetch | None:
        """What these row groups of one file need from remote storage, if anything."""
        file = groups[0].file
        if not isinstance(file.path, RemotePath):
            return None
        numbers = [group.number for group in groups]
        return Fetch(self.source.footers, file, numbers, self.column_indices(file), share)

    def read_groups(
        self, groups: Sequence[RowGroup], fetches: list[Fetch | None] | None = None
    ) -> list[Chunk]:
        """Whole row groups, in the order given. Uses up `fetches`, one for each of `by_file`."""
        tables: list[pa.Table] = []
        for in_file in by_file(groups):
            fetch = fetches.pop(0) if fetches else self.fetch(in_file)
            with reading(in_file[0].file.path):
                tables += self._read_file(in_file, fetch)
                if not fetch:  # it may have been rewritten while it was read
                    in_file[0].file.check_unchanged()
        chunks: list[Chunk] = []
        small = _SMALL_COLUMN_BYTES * len(self.names) / self.row_bytes
        for key, alike in groupby(tables, lambda t: t.schema if len(t) < small else None):
            for table in alike if key is None else [pa.concat_tables(alike).combine_chunks()]:
                chunks += map(self.imported, table.to_batches())
        return chunks

    def _read_file(self, groups: list[RowGroup], fetch: Fetch | None) -> Iterator[pa.Table]:
        file, indices = groups[0].file, self.column_indices(groups[0].file)
        if fetch:
            fetch.request()
        # Small column chunks are read quicker whole than through a buffer.
        is_small = max(x.rows for x in groups) * self.row_bytes < _SMALL_CHUNK_BYTES * len(
            self.names
        )
        reader = fetch.reader() if fetch else self.source.footers.open(file, not is_small)
        # A range needs consecutive rows, and so does polars.
        is_by_run = file.derived or self._offers_polars(file, groups[:1])
        is_by_run = is_by_run or groups[-1].number - groups[0].number == len(groups) - 1
        for run in _consecutive(groups) if is_by_run else [groups]:
            numbers, rows = [group.number for group in run], sum(group.rows for group in run)
            table = None
            if is_by_run and self._offers_polars(file, run):
                columns = [file.schema.columns[root] for root in self._leaves]
                table = polars_decoder.decode(file, reader.metadata, numbers, columns)
            if table is None:
                table = reader.read_row_groups(numbers, indices, use_threads=False)
            if indices and len(table) != rows:
                raise miscounted(rows, len(table))
            yield self.completed(file, table, run[0].first_row, rows)

    def _offers_polars(self, file: File, groups: list[RowGroup]) -> bool:
        return self.use_polars and polars_decoder.worthwhile(
            file, sum(group.rows for group in groups) * self.row_bytes
        )

    def column_indices(self, file: File) -> list[int]:
        """The parquet columns to read from `file`."""
        if file.schema not in self._indices:
            indices: list[int] = []
            for root, names in self._leaves.items():
                if stored := file.schema.columns.get(root):
                    separable = stored.field.type == self.source.fields[root].type and all(
                        parent.kind == "struct"
                        for leaf in file.schema.inferred[root]
                        for parent in leaf.parents
                    )
                    indices += [i for n, i in stored.leaves.items() if n in names or not separable]
            self._indices[file.schema] = indices
        return self._indices[file.schema]

    def completed(self, file: File, table: pa.Table | None, first_row: int, rows: int) -> pa.Table:
        """`table` with the selected columns that `file` does not store."""
        derived = {}
        for name, value in file.derived.items():
            if name in self._leaves and name not in file.schema.columns:
                if isinstance(value, range):
                    part = value[first_row : first_row + rows]
                    derived[name] = pa.array(np.arange(part.start, part.stop, part.step))
                else:
                    derived[name] = pa.repeat(value, rows)
        if not derived:
            return table
        stored = {} if table is None else dict(zip(table.column_names, table.columns, strict=True))
        return pa.table(stored | derived)

    def imported(self, batch: pa.RecordBatch) -> Chunk:
        schema, imports = self._imports
        if batch.schema != schema:
            imports = [(x.name, *self._plan_import(x.name, x.type)) for x in batch.schema]
            self._imports = batch.schema, imports
        chunk: Chunk = {}
        for (root, untyped, names), array in zip(imports, batch.columns, strict=True):
            typed = array.cast(self.source.fields[root].type) if untyped else array
            for name, leaf in zip(names, import_array(typed, root), strict=True):
                chunk[name] = leaf.layout
        return (
            chunk if len(chunk) == len(self.names) else {name: chunk[name] for name in self.names}
        )

    def _plan_import(self, root: str, kind: pa.DataType) -> tuple[bool, list[str]]:
        """Whether a null type must give way to the other files' type, and the leaves' names."""
        if (
            not kind.num_fields
            and kind == self.source.fields[root].type
            and root in self._leaves[root]
        ):
            return False, [root]
        found = infer_columns(pa.field(root, kind))
        common = (
            found
            if kind == self.source.fields[root].type
            else infer_columns(self.source.fields[root])
        )
        untyped = any(leaf.dtype.kind == "null" and leaf not in common for leaf in found)
        return untyped, [leaf.name for leaf in (common if untyped else found)]


class Cursor:
    """Reads a row group forwards, `step` rows at a time, holding a page of each column."""

    def __init__(self, decoder: Decoder, group: RowGroup, step: int, fetch: Fetch | None) -> None:
        self._decoder, self._group, self._step = decoder, group, step
        self.fetch = fetch
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._held: pa.RecordBatch | None = None
        self._position = 0  # of the next row to come

    def read(self, start: int, stop: int) -> Iterator[Chunk]:
        """Rows `start` to `stop`. Rows before `start` that were not read yet are passed over."""
        decoder, group = self._decoder, self._group
        with reading(group.file.path):
            if self.fetch:
                self.fetch.request(start / group.rows, stop / group.rows)
            else:
                group.file.check_unchanged()
            while self._position < start:
                self._next(start)
            while (first := self._position) < stop:
                stored = self._next(stop)
                rows = self._position - first
                complete = decoder.completed(group.file, stored, group.first_row + first, rows)
                yield from map(decoder.imported, complete.to_batches())
            if not self.fetch:
                group.file.check_unchanged()
        if stop == group.rows:
            self._batches = self._held = None

    def _next(self, stop: int) -> pa.Table | None:
        """The next rows, up to `stop` at most. None if none of the columns is stored."""
        group, indices = self._group, self._decoder.column_indices(self._group.file)
        if not indices:
            self._position = stop
            return None
        if self._batches is None:
            footers = self._decoder.source.footers
            reader = self.fetch.reader() if self.fetch else footers.open(group.file)
            self._batches = reader.iter_batches(self._step, [group.number], indices, False)
        batch = self._held or next(self._batches, None)
        if batch is None:
            raise miscounted(group.rows, self._position)
        count = min(len(batch), stop - self._position)
        self._held, self._position = batch.slice(count), self._position + count
        return pa.Table.from_batches([batch.slice(0, count)])


def _consecutive(groups: list[RowGroup]) -> Iterator[list[RowGroup]]:
    for _, numbered in groupby(enumerate(groups), lambda pair: pair[1].number - pair[0]):
        yield [group for _, group in numbered]


def miscounted(promised: int, found: int) -> DataError:
    return DataError(
        f"The footer promises {promised:,} rows where the pages hold {found:,}", "Restore the file."
    )
