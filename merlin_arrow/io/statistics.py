"""What parquet footers say of a column's values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.io.chunks import statistics
from merlin_arrow.io.footer import File, reading
from merlin_arrow.io.parquet import ParquetSource
from merlin_arrow.io.remote_path import for_each
from merlin_arrow.io.source import RowGroup, Source, by_file
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table.measures import Span

# Writers differ on floats with NaN. This one leaves NaN out.
_EXACT_ON_FLOATS = "parquet-cpp-arrow"


class Summary(NamedTuple):
    """Of one column in one row group. None is unknown."""

    nulls: int | None = None
    """Footers count an empty list as one too."""
    span: Span | None = None
    is_tight: bool = False
    """Whether the ends of the span are known to be the least and the greatest number."""


def footer_summaries(source: Source, columns: Iterable[ColumnSchema]) -> dict[str, list[Summary]]:
    """For each row group."""
    wanted = list(columns)
    if not isinstance(source, ParquetSource) or not wanted:
        return {}

    def of_file(groups: list[RowGroup]) -> list[list[Summary]]:
        file = groups[0].file
        with reading(file.path):
            footer = source.footers.footer(file)
            writer = footer.created_by or ""
            chunks = [(footer.row_group(group.number), group.rows) for group in groups]
            return [[_summary(file, writer, column, *x) for column in wanted] for x in chunks]

    files = for_each(of_file, by_file(source.groups), source.found.files)
    groups = [group for file in files for group in file]
    return {column.name: [group[i] for group in groups] for i, column in enumerate(wanted)}


def _summary(file: File, writer: str, column: ColumnSchema, chunks: Any, rows: int) -> Summary:
    stored, dtype = file.schema.columns.get(column.root), column.dtype
    if stored is None:
        value = file.derived[column.root]
        if isinstance(value, range):
            return Summary(0)
        return Summary(0, (value.as_py(),) * 2, True) if value.is_valid else Summary(rows)
    if column.name not in stored.leaves or pa.types.is_null(stored.field.type):
        return Summary(rows)
    found = statistics(chunks, stored.leaves[column.name], file.schema.physical_types)
    if found is None:
        return Summary()
    nulls = found.null_count if found.has_null_count else None
    if not found.has_min_max or dtype.name == "float16" or dtype.kind == "decimal":
        return Summary(nulls)  # those two are stored as bytes, which sort in another order
    if dtype.is_integer:  # an unsigned one is stored as signed
        return Summary(nulls, (found.min, found.max), True)
    span = found.min_raw, found.max_raw
    if not (dtype.is_float and writer.startswith(_EXACT_ON_FLOATS)):
        return Summary(nulls, span)
    # It starts its search from the greatest finite float, and writes a least value of 0 as -0.
    is_tight = all(abs(end) < np.finfo(dtype.arrow.to_pandas_dtype()).max for end in span)
    return Summary(nulls, (span[0] + 0.0, span[1]), is_tight)
