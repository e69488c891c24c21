"""What is known of a column's values: from the parquet footers, or from a block of its rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.io import ParquetSource, Source
from merlin_arrow.io.chunks import statistics
from merlin_arrow.io.footer import File, reading
from merlin_arrow.io.remote_path import for_each
from merlin_arrow.io.source import RowGroup, by_file
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table import Column
from merlin_arrow.table.layout import OWN
from merlin_arrow.table.nulls import value_mask

Span = tuple[Any, Any]
"""The least and the greatest of some values."""


class Summary(NamedTuple):
    """Of one column in one row group. None is unknown."""

    nulls: int | None = None
    span: Span | None = None


def footer_summaries(source: Source, columns: Iterable[ColumnSchema]) -> dict[str, list[Summary]]:
    """For each row group. Lists are left out, because footers count an empty one as a null."""
    scalars = [column for column in columns if not column.is_list]
    if not isinstance(source, ParquetSource) or not scalars:
        return {}

    def of_file(groups: list[RowGroup]) -> list[list[Summary]]:
        file = groups[0].file
        with reading(file.path):
            footer = source.footers.footer(file)
            chunks = [(footer.row_group(group.number), group.rows) for group in groups]
            return [[_summary(file, column, *x) for column in scalars] for x in chunks]

    files = for_each(of_file, by_file(source.groups), source.found.files)
    groups = [group for file in files for group in file]
    return {column.name: [group[i] for group in groups] for i, column in enumerate(scalars)}


def _summary(file: File, column: ColumnSchema, chunks: Any, rows: int) -> Summary:
    stored = file.schema.columns.get(column.root)
    if stored is None:
        value = file.derived[column.root]
        if isinstance(value, range):
            return Summary(0)
        return Summary(0, (value.as_py(),) * 2) if value.is_valid else Summary(rows)
    if column.name not in stored.leaves or pa.types.is_null(stored.field.type):
        return Summary(rows)
    found = statistics(chunks, stored.leaves[column.name], file.schema.physical_types)
    if found is None:
        return Summary()
    nulls = found.null_count if found.has_null_count else None
    if not found.has_min_max or column.dtype.name == "float16" or column.dtype.kind == "decimal":
        return Summary(nulls)  # those two are stored as bytes, which sort in another order
    if column.dtype.is_integer:  # an unsigned one is stored as signed
        return Summary(nulls, (found.min, found.max))
    return Summary(nulls, (found.min_raw, found.max_raw))


def joined(*spans: Span | None) -> Span | None:
    known = [span for span in spans if span]
    return (min(low for low, _ in known), max(high for _, high in known)) if known else None


def null_count(column: Column) -> int:
    """Of values. A null row of a ragged column has none."""
    mask = value_mask(column)
    return 0 if mask is None else int(mask.size - np.count_nonzero(mask))


def value_span(column: Column) -> Span | None:
    """Of a column of numbers, leaving out nulls and NaN."""
    mask = value_mask(column)
    return _span(column.values if mask is None else column.values[mask])


def length_span(column: Column, level: int) -> Span | None:
    """Of the lists at a ragged level, leaving out null ones."""
    lengths = np.diff(column.layout.offsets[level])
    mask = column.layout.validity.get((level, OWN))
    return _span(lengths if mask is None else lengths[mask])


def _span(values: Any) -> Span | None:
    if not values.size:
        return None
    low, high = (end.reduce(values, axis=None).item() for end in (np.fmin, np.fmax))
    return (low, high) if low <= high else None
