"""`schema show`, `convert` and `diff`."""

from __future__ import annotations

import errno
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from merlin_arrow.cli.output import FOUND, Grid, Report
from merlin_arrow.io.schemas import SIDECARS
from merlin_arrow.io.urls import local_path
from merlin_arrow.schema import ColumnSchema, Schema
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
    found = list(_differences(Schema.read(old), Schema.read(new)))
    document = {
        "equal": not found,
        "differences": [dict(zip(("column", "what", "old", "new"), x, strict=True)) for x in found],
    }
    if not found:
        return Report(document, ["The schemas are equal."])
    rows = [
        (name or "", what, *("" if x is None else _text(x) for x in values))
        for name, what, *values in found
    ]
    return Report(document, [Grid(("column", "what", "old", "new"), rows)], FOUND)


def _differences(old: Schema, new: Schema) -> Iterator[tuple[str | None, str, Any, Any]]:
    yield from ((c.name, "removed", c.dtype.name, None) for c in old - new)
    yield from ((c.name, "added", None, c.dtype.name) for c in new - old)
    first, second = ([c.name for c in a if b.get(c.name)] for a, b in ((old, new), (new, old)))
    for name in first:
        a, b = _facts(old[name]), _facts(new[name])
        for key in a | b:
            if (key in a, a.get(key)) != (key in b, b.get(key)):
                yield name, key, a.get(key), b.get(key)
    if first != second:
        yield None, "order", first, second


def _facts(column: ColumnSchema) -> dict[str, Any]:
    """What equality compares, in the stored form, where NaN equals NaN."""
    entry = native.describe(column)
    properties = {f"properties.{key}": x for key, x in entry.get("properties", {}).items()}
    return {key: entry.get(key, []) for key in ("dtype", "dims", "tags")} | properties
