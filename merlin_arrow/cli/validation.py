"""`validate`: read every row, and report each column that contradicts its schema."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from merlin_arrow.backends import NUMPY
from merlin_arrow.cli.data import Data
from merlin_arrow.cli.measures import value_span
from merlin_arrow.cli.output import FOUND, Report
from merlin_arrow.errors import ColumnNotFoundError, ConversionError, DataError, Error, SchemaError
from merlin_arrow.schema import Schema
from merlin_arrow.schema.markup import counted
from merlin_arrow.table import Column
from merlin_arrow.table.conform import conform, declare
from merlin_arrow.table.nulls import value_mask

Problems = dict[str | None, Error]
"""The first of each column, and under None that which stopped the reading."""


def validate(paths: Sequence[str], schema: str | None, columns: Sequence[str]) -> Report:
    given = None if schema is None else Schema.read(schema)
    problems: Problems = {}
    rows, unlisted = 0, []
    try:
        data = Data(paths, columns, no_schema=given is not None)
        wanted = data.schema if given is None else given
        for name in () if columns else wanted.column_names:
            if name not in data.schema:
                problems[name] = SchemaError(f"{name!r} is in the schema, but not in the data")
        unlisted = [c.name for c in data.schema if c.name not in wanted and c.root not in wanted]
        checked = {c.name: c for c in wanted if data.schema.get(c.name)}
        for start, block in data.scan(data.as_stored, "Validating"):
            for name, declared in list(checked.items()):
                try:
                    found, layout = block[name].schema, block[name].layout
                    if not start:  # the first rows give a size that the schema leaves open
                        declared = checked[name] = declare(found, declared, layout)
                    layout = conform(layout, NUMPY, found, declared, exact=True)
                    _check_domain(Column(declared, layout))
                except (SchemaError, ConversionError) as error:
                    data.place(error, start)
                    problems[name] = error
                    del checked[name]
            rows += len(block)
    except ColumnNotFoundError:  # a mistake in the options, not in the data
        raise
    except (DataError, SchemaError, ConversionError) as error:
        problems[None] = error
    return _report(rows, problems, unlisted)


def _check_domain(column: Column) -> None:
    schema, values = column.schema, column.values
    domain = schema.properties.get("domain")
    if not domain or not (schema.dtype.is_integer or schema.dtype.is_float):
        return
    low, high = (
        end if domain.get(key) is None else domain[key]
        for key, end in (("min", -np.inf), ("max", np.inf))
    )
    if schema.dtype.is_float:  # a bound of 0.1 admits the float32 that is nearest to it
        with np.errstate(over="ignore"):
            low, high = np.array([low, high], float).astype(values.dtype).tolist()
    span = value_span(column)
    if span is None or low <= span[0] <= span[1] <= high:
        return
    outside, mask = (values < low) | (values > high), value_mask(column)
    at = int((outside if mask is None else outside & mask).argmax())
    raise SchemaError(
        f"{schema.name!r} holds {values.flat[at]!s}, outside its domain of "
        f"{domain.get('min', low)} to {domain.get('max', high)}",
        row=column.layout.row_of(at),
    )


def _report(rows: int, problems: Problems, unlisted: list[str]) -> Report:
    found: list[dict[str, Any]] = [
        {"column": name, "finding": error.args[0], "place": error.place}
        for name, error in problems.items()
    ]
    lines = [x["finding"] + (f" ({x['place']})" if x["place"] else "") for x in found]
    lines += [f"Not in the schema, so only decoded: {unlisted}"] if unlisted else []
    count = counted(len(found), "problem") if found else "No problems"
    if None in problems:
        lines.append(f"{count}. Stopped after {counted(rows, 'row')}.")
    else:
        lines.append(f"{count} in {counted(rows, 'row')}.")
    document = {
        "valid": not found,
        "complete": None not in problems,
        "rows": rows,
        "problems": found,
        "not_in_schema": unlisted,
    }
    return Report(document, lines, FOUND if found else 0)
