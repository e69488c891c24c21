"""polars, through Arrow, less the types that it would get wrong."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from merlin_arrow.backends.base import import_framework
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table.column import Column
from merlin_arrow.table.rows import Fields
from merlin_arrow.table.table import Record, Table


def unwrap(data: Any) -> Any:
    pl = sys.modules["polars"]
    if isinstance(data, pl.LazyFrame):
        data = data.collect()
    if isinstance(data, pl.DataFrame):
        return Fields({series.name: series for series in data})
    if not isinstance(data, pl.Series):
        return data
    if data.dtype == pl.Object:  # which polars exports as the objects' addresses
        return data.to_list()
    return SimpleNamespace(__arrow_c_stream__=data.__arrow_c_stream__)


def to_frame(table: Table, copy: bool | None, detach: bool) -> Any:
    pl = import_framework("polars")
    arrow = Table([_held(leaf) for leaf in table.columns]).to_arrow(copy=copy, detach=detach)
    columns = map(_series, arrow.column_names, arrow.columns)
    return pl.DataFrame({series.name: series for series in columns})


def to_series(column: Column, copy: bool | None, detach: bool) -> Any:
    held = [_held(leaf) for leaf in column.leaves()]
    whole = Record(column.schema.name, Table(held)) if isinstance(column, Record) else held[0]
    return _series(column.schema.name, whole.to_arrow(copy=copy, detach=detach))


def _series(name: str, array: pa.Array | pa.ChunkedArray) -> Any:
    pl = import_framework("polars")
    try:
        return pl.Series(name, array)
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ConversionError(f"polars cannot hold {name!r}: {reason}") from error


def _held(column: Column) -> Column:
    """`column` as plain lists of a type that polars has, by a cast that is checked."""
    schema, kind = column.schema, column.schema.dtype.arrow
    column = column.described(schema.evolve(origin=None))
    if schema.dtype.name.startswith(("timestamp[s", "duration[s")):  # polars would wrap these
        kind = pa.timestamp("ms", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("ms")
    elif pa.types.is_decimal256(kind):  # and panic on these
        kind = pa.decimal128(min(kind.precision, 38), kind.scale)
    else:
        return column
    return column.conformed(ColumnSchema(schema.name, dtype=kind))
