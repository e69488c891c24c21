"""Where data sets start."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Any

from merlin_arrow.errors import ColumnNotFoundError, SchemaError
from merlin_arrow.io import IpcSource, ParquetSource, Piece, Source
from merlin_arrow.io.described import Described, described
from merlin_arrow.io.files import Paths
from merlin_arrow.pipeline.dataset import Dataset
from merlin_arrow.pipeline.engine import Run
from merlin_arrow.pipeline.order import Window
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.schema import ColumnSchema, Schema, declared
from merlin_arrow.schema.schema import Names
from merlin_arrow.table.conform import declare
from merlin_arrow.table.layout import Layout

_ROWS_TO_FIND_A_SIZE = 1024


def read_parquet(
    paths: Paths, columns: Names | None = None, *, schema: Any = None, filesystem: Any = None
) -> Dataset:
    """A data set over a parquet file, a glob, a folder (hive partitions included) or a list.

    Reads the footers alone. Files are matched by column name, and `SchemaError` names any of
    `columns` that they disagree on. An unreadable file raises `DataError`.

    The schema in the footers, or else in the schema files beside them, gives tags, properties,
    dtypes and shapes, against which every row is checked as it is read. `schema` (a schema or
    the path of one) overrides it for the columns that it names, and `False` ignores it.
    """
    return _dataset(ParquetSource(paths, columns, filesystem), schema, columns is None)


def read_ipc(paths: Paths, columns: Names | None = None, *, schema: Any = None) -> Dataset:
    """`read_parquet` for Arrow IPC files (Feather) and streams, which are mapped into memory."""
    return _dataset(IpcSource(paths, columns), schema, columns is None)


def _dataset(source: Source, schema: Any, is_whole: bool) -> Dataset:
    override = (
        Schema.read(schema) if isinstance(schema, str | os.PathLike) else Schema.of(schema or ())
    )
    given, names = {column.name: column for column in override}, source.schema.column_names
    for name in given.keys() - names if is_whole else ():
        raise ColumnNotFoundError.among(name, names)
    try:
        stored = Described({}) if schema is False else described(source, given)
    except SchemaError:
        if not given.keys() >= set(names):
            raise
        stored = Described({})  # nothing of it is needed
    wanted = stored.columns | {
        name: declared.overridden(stored.columns[name], column)
        if name in stored.columns
        else column
        for name, column in given.items()
    }
    try:
        resolved = [
            declare(found, column, _first_rows(source, column))
            if (column := wanted.get(found.name))
            else found
            for found in source.schema
        ]
    except SchemaError as error:
        error.place = error.place or str(source.found.files[0])
        raise
    # Rounding a float is something that only the caller can ask for.
    asked = {name for name, column in given.items() if column.dtype.kind != "unknown"}
    delivered = Schema(resolved, tfmd=override.tfmd or stored.tfmd)
    return Dataset(Plan(source, delivered, exact=frozenset(stored.columns.keys() - asked)))


def _first_rows(source: Source, wanted: ColumnSchema) -> Layout | None:
    """The start of a column that is declared fixed with no size."""
    if not source.groups or all(dim.is_ragged or dim.is_fixed for dim in wanted.shape.dims[1:]):
        return None
    rows = min(source.groups[0].rows, _ROWS_TO_FIND_A_SIZE)
    plan = Plan(source, source.schema.select(wanted.name))
    with closing(Run(plan, [Window(0, rows, (Piece(0, 0, rows),), None)])) as run:
        return next(run.tables())[wanted.name].layout
