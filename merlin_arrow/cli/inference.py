"""`schema infer`: fill in, from all the rows, what the stored schema leaves open."""

from __future__ import annotations

import math
from typing import Any

from merlin_arrow.cli.data import Data
from merlin_arrow.cli.measures import Span, footer_summaries, joined, length_span, value_span
from merlin_arrow.cli.output import Report
from merlin_arrow.cli.schemas import destination, shown
from merlin_arrow.schema import ColumnSchema, Dimension

Spans = dict[tuple[str, int | None], Span | None]
"""By column and ragged level; under the level None, the span of the values."""


def infer(output: str | None, format: str | None, overwrite: bool, **opening: Any) -> Report:
    path = None if output is None else destination(output, format, overwrite)
    data = Data(**opening)
    known = _from_footers(data)
    spans: Spans = {
        (column.name, level): None
        for column in data.schema
        for level in _open(column)
        if (column.name, level) not in known
    }
    names = [name for name, _ in spans]
    for _, block in data.scan(data.dataset.select(names), "Inferring") if names else ():
        for (name, level), span in spans.items():
            found = value_span(block[name]) if level is None else length_span(block[name], level)
            spans[name, level] = joined(span, found)
    spans |= known
    schema = data.schema.having(_filled(column, spans) for column in data.schema)
    return shown(schema) if path is None else shown(schema, f"Wrote {schema.write(path, format)}")


def _open(column: ColumnSchema) -> list[int | None]:
    is_number = column.dtype.is_integer or column.dtype.is_float
    levels: list[int | None] = [None] if is_number and "domain" not in column.properties else []
    return levels + [i for i, dim in enumerate(column.shape.dims[1:]) if dim == Dimension()]


def _from_footers(data: Data) -> Spans:
    """Integers' ranges, where every row group states one. Writers differ on floats with NaN."""
    integers = [
        stored
        for stored in data.source.schema
        if stored.dtype.is_integer
        and stored.dtype == data.schema[stored.name].dtype
        and None in _open(data.schema[stored.name])
    ]
    return {
        (name, None): joined(*(group.span for group in groups))
        for name, groups in footer_summaries(data.source, integers).items()
        if all(group.span for group in groups)
    }


def _filled(column: ColumnSchema, spans: Spans) -> ColumnSchema:
    inner = (spans.get((column.name, i)) or dim for i, dim in enumerate(column.shape.dims[1:]))
    ends = zip(("min", "max"), spans.get((column.name, None)) or (), strict=False)
    domain = {key: end for key, end in ends if math.isfinite(end)}
    return column.with_shape((None, *inner)).with_properties({"domain": domain} if domain else {})
