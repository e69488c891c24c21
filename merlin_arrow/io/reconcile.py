"""One type for each column of several files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import Schema
from merlin_arrow.schema.arrow import common_type, infer_columns
from merlin_arrow.schema.schema import Names

_REMEDY = "Rewrite one of the files, or leave the column out with columns=."


def reconcile(
    files: Mapping[Path, Sequence[pa.Field]], columns: Names | None
) -> tuple[dict[str, pa.Field], Schema]:
    """A field for each selected top-level column, and its leaves. Raises if the files disagree."""
    firsts: dict[str, tuple[pa.Field, Path]] = {}
    for path, stored in files.items():
        for field in stored:
            if field.name not in firsts or pa.types.is_null(firsts[field.name][0].type):
                firsts[field.name] = field, path
    names = list(firsts)
    if columns is not None:
        leaves = Schema(leaf for field, _ in firsts.values() for leaf in infer_columns(field))
        names = list(dict.fromkeys(leaf.root for leaf in leaves.select(columns)))
    types = {path: {field.name: field.type for field in stored} for path, stored in files.items()}
    fields = {name: _common_field(*firsts[name], types) for name in names}
    leaves = Schema(leaf for field in fields.values() for leaf in infer_columns(field))
    return fields, leaves if columns is None else leaves.select(columns)


def _common_field(
    field: pa.Field, witness: Path, files: Mapping[Path, Mapping[str, pa.DataType]]
) -> pa.Field:
    name = field.name
    for path, types in files.items():
        common = common_type(field.type, types[name]) if name in types else None
        if common is None:
            other = f"{types[name]} in" if name in types else "is missing from"
            raise SchemaError(
                f"{name!r} is {files[witness][name]} in {witness}, but {other} {path}", _REMEDY
            )
        if common == types[name] != field.type:
            witness = path
        field = field.with_type(common)
    return field
