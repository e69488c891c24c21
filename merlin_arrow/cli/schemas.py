"""`schema show`, `convert` and `diff`."""

from __future__ import annotations

import errno
import json
from pathlib import Path
from typing import Any

from merlin_arrow.cli.output import FOUND, Grid, Report
from merlin_arrow.io.schemas import SIDECARS
from merlin_arrow.io.urls import local_path
from merlin_arrow.schema import Change, ColumnSchema, Schema
from merlin_arrow.schema.formats import native
from merlin_arrow.schema.markup import counted

HEADER = ("column", "dtype", "shape", "tags", "properties")


def cells(column: ColumnSchema) -> tuple[object, ...]:
    tags = ", ".join(sorted(column.tags))
    properties = ", ".join(f"{key}={_text(x)}" for key, x in column.properties.items())
    return column.name, column.dtype, column.shape.as_tuple, tags, properties


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def shown(schema: Schema, *notes: str) -> Report:
    grid = Grid(HEADER, list(map(cells, schema)))
    return Report(native.to_document(schema, schema.tfmd), [grid, *notes])


def show(path: str) -> Report:
    return shown(Schema.read(path))


def convert(source: str, output: str, format: str | None, overwrite: bool) -> Report:
    schema = Schema.read(source)
    path = schema.write(destination(output, format, overwrite), format)
    line = f"Wrote {counted(len(schema), 'column')} to {path}"
    return Report({"path": str(path), "columns": len(schema)}, [line])


def destination(output: str, format: str | None, overwrite: bool) -> Path:
    """The file that `output` means. One that exists may have been edited by hand."""
    path = local_path(output, "Write the schema to a local disk, then copy it.")
    if path.is_dir() or output.endswith("/"):
        path /= SIDECARS[format or "native"]
    if path.exists() and not overwrite:
        raise FileExistsError(errno.EEXIST, "The file exists, and --overwrite was not given", path)
    return path


def diff(old: str, new: str) -> Report:
    found = Schema.read(old).diff(new)
    document = {
        "equal": not found,
        "differences": [x._asdict() for x in found],
    }
    if not found:
        return Report(document, ["The schemas are equal."])
    rows = [
        (name or "", what, *("" if x is None else _text(x) for x in values))
        for name, what, *values in found
    ]
    return Report(document, [Grid(Change._fields, rows)], FOUND)
