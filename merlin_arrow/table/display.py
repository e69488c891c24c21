"""How columns and tables print."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from merlin_arrow.backends.numpy import HOST
from merlin_arrow.schema.markup import counted, html_table
from merlin_arrow.table.arrow_export import export_columns
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import slice_rows

_HEADER = ("name", "dtype", "shape", "in", "tags", "first rows")
_MOST_COLUMNS = 60
_MOST_ITEMS = 4
_WIDTH = 60


def as_text(columns: Sequence[Column], title: str) -> str:
    rows = _rows(columns)
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ("  ".join(c.ljust(n) for c, n in zip(row, widths, strict=True) if n) for row in rows)
    return "\n  ".join([title, *map(str.rstrip, lines)])


def as_html(columns: Sequence[Column], title: str) -> str:
    return html_table(title, _HEADER, _rows(columns))


def title(kind: str, first: Column | None, columns: int | None = None) -> str:
    rows = 0 if first is None else first.rows if first.is_concrete else None
    both = "" if columns is None else f" and {counted(columns, 'column')}"
    return f"{kind} of {counted(rows, 'row')}{both}"


def _rows(columns: Sequence[Column]) -> list[list[str]]:
    rows = list(map(_cells, columns[:_MOST_COLUMNS]))
    if more := len(columns) - len(rows):
        rows.append([f"({more:,} more)", *[""] * (len(_HEADER) - 1)])
    return rows


def _cells(column: Column) -> list[str]:
    schema = column.schema
    is_real = column.is_concrete
    device = column.device if is_real else "traced"
    cells = [
        schema.name,
        schema.dtype.name,
        str(schema.shape.as_tuple),
        column.backend + ("" if device == "cpu" else f" ({device})"),
        ",".join(sorted(schema.tags)),
        _preview(column) if device == "cpu" else "",
    ]
    return [cell if cell.isprintable() else repr(cell) for cell in cells]


def _preview(column: Column) -> str:
    rows = min(len(column), _MOST_ITEMS + 1)
    if isinstance(column.values, np.ndarray) and not column.values.itemsize:
        return ""  # JAX's gradient of an integer
    head = slice_rows(HOST, column.on_host(detach=True), 0, rows)
    [(_, array)] = export_columns([(column.schema.evolve(parents=(), origin=None), head)])
    text = _items(array)
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."


def _items(array: pa.Array) -> str:
    shown = [_item(scalar) for scalar in array.slice(0, _MOST_ITEMS)]
    return ", ".join(shown + ["..."] * (len(array) > _MOST_ITEMS))


def _item(scalar: pa.Scalar) -> str:
    if not scalar.is_valid:
        return "None"
    if scalar.type.num_fields:
        return f"[{_items(scalar.values)}]"
    try:
        value = scalar.as_py()
    except (ValueError, OverflowError):  # a time that Python cannot hold, or text that is not UTF-8
        return "?"
    if isinstance(value, float):
        return str(float(f"{value:.6g}"))
    return reprlib.repr(value) if isinstance(value, str | bytes) else str(value)
