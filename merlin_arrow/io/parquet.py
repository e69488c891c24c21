"""A set of parquet files as one sequence of row groups with one schema."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.io.files import Paths, find_files
from merlin_arrow.io.footer import File, Footers, reading
from merlin_arrow.io.pages import mean_dictionary_entry
from merlin_arrow.io.partitions import partition_columns
from merlin_arrow.io.reconcile import reconcile
from merlin_arrow.io.source import RowGroup, Source, row_groups
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.schema.schema import Names


class ParquetSource(Source):
    """The footers of a data set, read and reconciled. Decodes nothing."""

    def __init__(self, paths: Paths, columns: Names | None = None) -> None:
        self.found = find_files(paths)
        self.footers = Footers()
        described: list[File] = []
        for path in self.found.files:
            described.append(self.footers.describe(path, described[-1] if described else None))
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
        fields = {file.path: file.fields() for file in distinct.values()}
        self.fields, self.schema = reconcile(fields, columns)

    def headers(self) -> Iterator[tuple[Path, pa.Schema]]:
        return ((file.path, file.schema.arrow) for file in self.files)

    @cached_property
    def row_bytes(self) -> dict[str, float]:
        sample = self.sampled_groups()
        totals: dict[str, int] = {}
        for group in sample:
            with reading(group.file.path):
                for name, size in self._decoded_bytes(group).items():
                    totals[name] = totals.get(name, 0) + size
        rows = sum(group.rows for group in sample)
        return {name: size / rows for name, size in totals.items()}

    def _decoded_bytes(self, group: RowGroup) -> dict[str, int]:
        file = group.file
        chunks = self.footers.footer(file).row_group(group.number)
        sizes = {
            name: group.rows * (8 + len(str(value)) * (file.type_of(name) == pa.string()))
            for name, value in file.derived.items()
        }
        for root, stored in file.schema.columns.items():
            for leaf in file.schema.inferred[root]:
                chunk = chunks.column(stored.leaves[leaf.name])
                offsets = 8 * group.rows * leaf.shape.ragged_rank
                sizes[leaf.name] = offsets + _value_bytes(file.path, leaf, chunk)
        return sizes

    def first_nulls(self, names: Collection[str]) -> tuple[str, int, str] | None:
        """(column, count, place) for the first row group whose footer shows nulls in `names`.

        List columns are left out, because footers count an empty list as a null.
        """
        scalars = [self.schema[name] for name in names if not self.schema[name].is_list]
        for group in self.groups if scalars else ():
            with reading(group.file.path):
                chunks = self.footers.footer(group.file).row_group(group.number)
                for column in scalars:
                    if count := _null_count(group, chunks, column):
                        return column.name, count, f"{group.file.path}, row group {group.number}"
        return None


def _null_count(group: RowGroup, chunks: pq.RowGroupMetaData, column: ColumnSchema) -> int:
    stored = group.file.schema.columns.get(column.root)
    if stored is None:
        return 0 if getattr(group.file.derived[column.root], "is_valid", True) else group.rows
    if column.name not in stored.leaves or pa.types.is_null(stored.field.type):
        return group.rows
    statistics = chunks.column(stored.leaves[column.name]).statistics
    return int(statistics.null_count) if statistics and statistics.has_null_count else 0


def _value_bytes(path: Path, leaf: ColumnSchema, chunk: pq.ColumnChunkMetaData) -> int:
    count: int = chunk.num_values
    if leaf.dtype.name in ("string", "binary"):
        with open(path, "rb", buffering=0) as file:
            repeated = count * mean_dictionary_entry(file, chunk)
        return 8 * count + max(repeated, int(chunk.total_uncompressed_size))
    return count * (1 if leaf.dtype.kind in ("bool", "null") else int(leaf.dtype.arrow.byte_width))
