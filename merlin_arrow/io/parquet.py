"""A set of parquet files as one sequence of row groups with one schema."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.io.chunks import statistics
from merlin_arrow.io.files import Paths, find_anywhere
from merlin_arrow.io.footer import File, Footers, reading
from merlin_arrow.io.pages import HEADER_BYTES, first_page, mean_dictionary_entry
from merlin_arrow.io.partitions import partition_columns
from merlin_arrow.io.reconcile import reconcile
from merlin_arrow.io.remote_path import Location, RemotePath, for_each
from merlin_arrow.io.source import RowGroup, Source, by_file, row_groups
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.schema.schema import Names

_TEXT = ("string", "binary")


class ParquetSource(Source):
    """The footers of a data set, read and reconciled. Decodes nothing."""

    def __init__(
        self, paths: Paths | RemotePath, columns: Names | None = None, filesystem: Any = None
    ) -> None:
        self.found = find_anywhere(paths, filesystem)
        self.is_remote = any(isinstance(path, RemotePath) for path in self.found.files)
        self.footers = Footers()
        described = self.footers.describe(self.found.files)
        # Writers guess the types of a file without rows, so it has no say unless all are so.
        self.files = [file for file in described if any(file.group_rows)] or described[:1]
        kept = [file.path for file in self.files]
        values = partition_columns(kept, self.found.root, self.files[0].schema.columns)
        self.partitions = list(values)
        for number, file in enumerate(self.files):
            file.derived |= {name: column[number] for name, column in values.items()}
        self.groups = [x for file in self.files for x in row_groups(file, file.group_rows)]
        distinct: dict[tuple[object, ...], File] = {}
        for file in self.files:
            distinct.setdefault((file.schema, *file.derived), file)
        fields: dict[Any, list[pa.Field]] = {file.path: file.fields() for file in distinct.values()}
        self.fields, self.schema = reconcile(fields, columns)

    def headers(self) -> Iterator[tuple[Location, pa.Schema]]:
        return ((file.path, file.schema.arrow) for file in self.files)

    @cached_property
    def row_bytes(self) -> dict[str, float]:
        sample = self.sampled_groups()
        totals: dict[str, int] = {}
        for sizes in for_each(self._decoded_bytes, sample, self.found.files):
            for name, size in sizes.items():
                totals[name] = totals.get(name, 0) + size
        rows = sum(group.rows for group in sample)
        return {name: size / rows for name, size in totals.items()}

    def _decoded_bytes(self, group: RowGroup) -> dict[str, int]:
        file = group.file
        sizes = {
            name: group.rows * (8 + len(str(value)) * (file.type_of(name) == pa.string()))
            for name, value in file.derived.items()
        }
        with reading(file.path):
            stored = self.footers.footer(file).row_group(group.number)
            chunks = [
                (leaf, stored.column(column.leaves[leaf.name]))
                for root, column in file.schema.columns.items()
                for leaf in file.schema.inferred[root]
            ]
            texts = {c.name: first_page(x) for c, x in chunks if c.dtype.name in _TEXT}
            headers = file.read([(x, x + HEADER_BYTES) for x in texts.values()]) if texts else []
        entries = dict(zip(texts, map(mean_dictionary_entry, headers), strict=True))
        for leaf, chunk in chunks:
            offsets = 8 * group.rows * leaf.shape.ragged_rank
            sizes[leaf.name] = offsets + _value_bytes(leaf, chunk, entries.get(leaf.name))
        return sizes

    def first_nulls(self, names: Collection[str]) -> tuple[str, int, str] | None:
        """(column, count, place) for the first row group whose footer shows nulls in `names`.

        List columns are left out, because footers count an empty list as a null.
        """
        scalars = [self.schema[name] for name in names if not self.schema[name].is_list]
        runs = by_file(self.groups) if scalars else []
        found = for_each(partial(self._first_nulls, scalars), runs, self.found.files)
        return next(filter(None, found), None)

    def _first_nulls(
        self, columns: list[ColumnSchema], groups: list[RowGroup]
    ) -> tuple[str, int, str] | None:
        file = groups[0].file
        with reading(file.path):
            footer = self.footers.footer(file)
            for group in groups:
                chunks = footer.row_group(group.number)
                for column in columns:
                    if count := _null_count(group, chunks, column):
                        return column.name, count, f"{file.path}, row group {group.number}"
        return None


def _null_count(group: RowGroup, chunks: pq.RowGroupMetaData, column: ColumnSchema) -> int:
    stored = group.file.schema.columns.get(column.root)
    if stored is None:
        return 0 if getattr(group.file.derived[column.root], "is_valid", True) else group.rows
    if column.name not in stored.leaves or pa.types.is_null(stored.field.type):
        return group.rows
    known = statistics(chunks, stored.leaves[column.name], group.file.schema.physical_types)
    return int(known.null_count) if known and known.has_null_count else 0


def _value_bytes(leaf: ColumnSchema, chunk: pq.ColumnChunkMetaData, entry: int | None) -> int:
    """`entry` is the mean size in the dictionary of strings or binaries, and None for others."""
    count: int = chunk.num_values
    if entry is not None:
        return 8 * count + max(count * entry, int(chunk.total_uncompressed_size))
    return count * (1 if leaf.dtype.kind in ("bool", "null") else int(leaf.dtype.arrow.byte_width))
