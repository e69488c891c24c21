"""`validate`: read every row, and report each rule of the schema that is broken."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from merlin_arrow.cli.data import Data
from merlin_arrow.cli.output import FOUND, Report, progress
from merlin_arrow.errors import ColumnNotFoundError, ConversionError, DataError, Error, SchemaError
from merlin_arrow.pipeline.validation import Validation
from merlin_arrow.schema import Schema
from merlin_arrow.schema.markup import counted


def validate(
    paths: Sequence[str], schema: str | None, columns: Sequence[str], strict: bool
) -> Report:
    given = None if schema is None else Schema.read(schema)
    validation, unlisted = Validation(Schema()), []
    try:
        data = Data(paths, columns, no_schema=given is not None)
        wanted = data.schema if given is None else given
        wanted = Schema([c for c in wanted if not columns or c.name in data.schema])
        unlisted = [c.name for c in data.schema if c.name not in wanted and c.root not in wanted]
        validation = Validation(wanted, strict)
        with progress("Validating", data.rows) as advance:
            validation.read(data.dataset, advance, every_column=True)
    except ColumnNotFoundError:  # a mistake in the options, not in the data
        raise
    except (DataError, SchemaError, ConversionError) as error:
        return _report(validation, unlisted, error)
    return _report(validation, unlisted, None)


def _report(validation: Validation, unlisted: list[str], stop: Error | None) -> Report:
    violations, rows = validation.violations(), counted(validation.rows, "row")
    found, lines = list(map(asdict, violations)), list(map(str, violations))
    if stop:
        unreadable = {"column": None, "kind": "unreadable", "finding": stop.args[0]}
        found.append(unreadable | {"row": None, "count": None, "place": stop.place})
        lines.append(stop.args[0] + (f" ({stop.place})" if stop.place else ""))
    lines += [f"Not in the schema, so only decoded: {unlisted}"] if unlisted else []
    count = counted(len(found), "problem") if found else "No problems"
    lines.append(f"{count}. Stopped after {rows}." if stop else f"{count} in {rows}.")
    document = {
        "valid": not found,
        "complete": stop is None,
        "rows": validation.rows,
        "problems": found,
        "not_in_schema": unlisted,
    }
    return Report(document, lines, FOUND if found else 0)
