"""Where data sets start."""

from __future__ import annotations

from contextlib import closing

from merlin_arrow.errors import ColumnNotFoundError
from merlin_arrow.io import ParquetSource, Piece
from merlin_arrow.io.files import Paths
from merlin_arrow.pipeline.dataset import Dataset
from merlin_arrow.pipeline.engine import Run
from merlin_arrow.pipeline.order import Window
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.schema.schema import Names
from merlin_arrow.table.conform import declare
from merlin_arrow.table.layout import Layout

_ROWS_TO_FIND_A_SIZE = 1024


def read_parquet(
    paths: Paths, columns: Names | None = None, *, schema: Schema | None = None
) -> Dataset:
    """A data set over a parquet file, a glob, a folder (hive partitions included) or a list.

    Reads the footers alone. Files are matched by column name, and `SchemaError` names any of
    `columns` that they disagree on. An unreadable file raises `DataError`.

    `schema` adds tags and properties to the columns it names, and applies their dtypes and
    shapes, checking every row as it is read.
    """
    source = ParquetSource(paths, columns)
    declared = {column.name: column for column in schema or ()}
    for name in declared if columns is None else ():
        if name not in source.schema.column_names:
            raise ColumnNotFoundError.among(name, source.schema.column_names)
    resolved = (
        declare(found, wanted, _first_rows(source, wanted))
        if (wanted := declared.get(found.name))
        else found
        for found in source.schema
    )
    return Dataset(Plan(source, Schema(resolved)))


def _first_rows(source: ParquetSource, wanted: ColumnSchema) -> Layout | None:
    """The start of a column that is declared fixed with no size."""
    if not source.groups or all(dim.is_ragged or dim.is_fixed for dim in wanted.shape.dims[1:]):
        return None
    rows = min(source.groups[0].rows, _ROWS_TO_FIND_A_SIZE)
    plan = Plan(source, source.schema.select(wanted.name))
    with closing(Run(plan, [Window(0, rows, (Piece(0, 0, rows),), None)])) as run:
        return next(run.tables())[wanted.name].layout
