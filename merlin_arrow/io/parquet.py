"""A set of parquet files as one sequence of row groups with one schema."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.errors import SchemaError
from merlin_arrow.io.files import Paths, find_files
from merlin_arrow.io.footer import File, Footers, reading
from merlin_arrow.io.pages import mean_dictionary_entry
from merlin_arrow.io.partitions import partition_columns
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.schema.arrow import common_type, infer_columns
from merlin_arrow.schema.schema import Names

_SAMPLED_GROUPS = 8


class RowGroup(NamedTuple):
    file: File
    number: int
    first_row: int
    rows: int


class ParquetSource:
    """The footers of a data set, read and reconciled. Decodes nothing."""

    def __init__(self, paths: Paths, columns: Names | None = None) -> None:
        found, root = find_files(paths)
        self.footers = Footers()
        described: list[File] = []
        for path in found:
            described.append(self.footers.describe(path, described[-1] if described else None))
        # Writers guess the types of a file without rows, so it has no say unless all are so.
        self.files = [file for file in described if any(file.group_rows)] or described[:1]
        _add_partitions(self.files, root)
        self.groups = [
            RowGroup(file, number, first, rows)
            for file in self.files
            for number, (first, rows) in enumerate(
                zip(accumulate(file.group_rows, initial=0), file.group_rows, strict=False)
            )
            if rows
        ]
        self.fields = _reconcile(self.files, columns)
        """The type that each selected top-level column has across all files."""
        leaves = Schema(leaf for field in self.fields.values() for leaf in infer_columns(field))
        self.schema = leaves if columns is None else leaves.select(columns)

    @cached_property
    def row_bytes(self) -> dict[str, float]:
        """Estimated decoded bytes a row for every leaf, selected or not.

        The default window, and so the row order, depends on this: it must stay a function of
        the files alone.
        """
        sample = self.groups[:: max(1, -(-len(self.groups) // _SAMPLED_GROUPS))]
        totals: dict[str, int] = {}
        for group in sample:
            with reading(group.file.path):
                for name, size in self._decoded_bytes(group).items():
                    totals[name] = totals.get(name, 0) + size
        rows = sum(group.rows for group in sample)
        return {name: size / rows for name, size in totals.items()}

    def weights(self, names: Collection[str]) -> dict[str, float]:
        """`row_bytes` of `names`, with a guess for any that the sampled files lack."""
        return {name: self.row_bytes.get(name, 8) for name in names}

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


def _add_partitions(files: Sequence[File], root: Path) -> None:
    paths = [file.path for file in files]
    for name, values in partition_columns(paths, root, files[0].schema.columns).items():
        for file, value in zip(files, values, strict=True):
            file.derived[name] = value


def _reconcile(files: Sequence[File], columns: Names | None) -> dict[str, pa.Field]:
    """One field for each selected top-level column. Raises if the files disagree on one."""
    firsts: dict[tuple[object, ...], File] = {}
    for file in files:
        firsts.setdefault((file.schema, *file.derived), file)
    distinct = list(firsts.values())
    fields: dict[str, tuple[pa.Field, File]] = {}
    for file in distinct:
        stored = (column.field for column in file.schema.columns.values())
        for field in (*stored, *(pa.field(name, file.type_of(name)) for name in file.derived)):
            if field.name not in fields or pa.types.is_null(fields[field.name][0].type):
                fields[field.name] = field, file
    names = list(fields)
    if columns is not None:
        leaves = Schema(leaf for field, _ in fields.values() for leaf in infer_columns(field))
        names = list(dict.fromkeys(leaf.root for leaf in leaves.select(columns)))
    return {name: _common_field(*fields[name], distinct) for name in names}


def _common_field(field: pa.Field, witness: File, files: Sequence[File]) -> pa.Field:
    name, remedy = field.name, "Rewrite one of the files, or leave the column out with columns=."
    for file in files:
        kind = file.type_of(name)
        if kind is None:
            raise SchemaError(
                f"{name!r} is {witness.type_of(name)} in {witness.path}, "
                f"but is missing from {file.path}",
                remedy,
            )
        common = common_type(field.type, kind)
        if common is None:
            raise SchemaError(
                f"{name!r} is {witness.type_of(name)} in {witness.path}, but {kind} in {file.path}",
                remedy,
            )
        if common == kind != field.type:
            witness = file
        field = field.with_type(common)
    return field
