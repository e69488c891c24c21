"""What the footers and schema files of a data set say about its columns."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from merlin_arrow.errors import Error, SchemaError
from merlin_arrow.io import schemas
from merlin_arrow.io.files import find_anywhere
from merlin_arrow.io.formats import format_of
from merlin_arrow.io.ipc import IpcSource
from merlin_arrow.io.parquet import ParquetSource
from merlin_arrow.io.remote_path import Location
from merlin_arrow.io.source import Source
from merlin_arrow.schema import ColumnSchema, Schema, declared
from merlin_arrow.schema.formats import arrow_field, native


class Described(NamedTuple):
    columns: dict[str, ColumnSchema]
    tfmd: bytes = b""


def described(source: Source, given: Mapping[str, ColumnSchema]) -> Described:
    """The stored schema of each column that has one. Raises if files disagree beyond `given`."""
    columns: dict[str, tuple[ColumnSchema, Location]] = {}
    tfmd = b""
    for stored in _stored(source):
        tfmd = tfmd or stored.schema.tfmd
        for found in source.schema:
            if (column := _about(found, stored, source)) is None:
                continue
            first, witness = columns.setdefault(found.name, (column, stored.path))
            if first is column:
                continue
            a, b = (
                declared.overridden(c, given.get(c.name, ColumnSchema(""))) for c in (first, column)
            )
            if len(a.shape) != len(b.shape) or _text(a) != _text(b):
                raise SchemaError(
                    f"{witness} describes {first!r}, but {stored.path} describes {column!r}",
                    "Say which holds with schema=, or ignore both with schema=False.",
                )
            if len(first.shape) == len(column.shape):
                columns[found.name] = declared.widened(first, column), witness
    return Described({name: column for name, (column, _) in columns.items()}, tfmd)


def _text(column: ColumnSchema) -> str:
    """All but the shape, in a form where NaN equals NaN."""
    bare = column.with_shape(None).evolve(tfmd=b"", parents=(), root_kind="struct")
    return json.dumps(native.describe(bare), sort_keys=True)


def _stored(source: Source) -> Iterator[schemas.Stored]:
    """Each distinct footer that has a schema, and the schema files beside the other files."""
    footers: dict[int, bool] = {}
    folders: dict[Location, schemas.Stored | None] = {}
    for path, arrow in source.headers():
        if id(arrow) not in footers:
            footers[id(arrow)] = arrow_field.is_annotated(arrow)
            if footers[id(arrow)]:
                yield schemas.Stored(_from_footer(path, arrow), path, False)
        if not footers[id(arrow)]:
            for folder in source.found.homes(path):
                if folder not in folders:
                    folders[folder] = stored = schemas.sidecar(folder)
                    yield from [stored] if stored else ()
                if folders[folder]:
                    break


def _from_footer(path: Location, arrow: object) -> Schema:
    try:
        columns, tfmd = arrow_field.described_schema(arrow)
    except Error as error:
        error.place = str(path)
        raise
    home = str(path.parent)
    return Schema([c.evolve(home=home) if c.properties else c for c in columns], tfmd=tfmd)


def _about(found: ColumnSchema, stored: schemas.Stored, source: Source) -> ColumnSchema | None:
    column = stored.schema.get(found.name)
    if column is None:
        # To Merlin a struct is one column, whose tags then hold for its fields.
        whole = stored.schema.get(found.root)
        return whole and ColumnSchema(found.name, tags=whole.tags)
    if column.dtype.kind == "null":  # it happened to have no values in that file
        column = column.with_dtype(None)
    if stored.is_merlins:
        column = declared.from_merlin(found, column, found.name in source.partitions)
    return column.with_dtype(declared.chosen_dtype(found.dtype, column))


def refined(stored: schemas.Stored, folder: Location) -> Schema:
    """A folder's schema, with the dtypes that Merlin lost taken from the data beside it."""
    first: Location | None = None
    for pattern in ("*.parquet", "*=*/**/*.parquet"):
        matches: list[Location] = [] if first else [*folder.glob(pattern)]
        first = min(matches, key=str, default=first)
    if first is None or not stored.is_merlins:
        return stored.schema
    source = ParquetSource(first)
    columns = []
    for column in stored.schema:
        found = source.schema.get(column.name)
        if found and (about := _about(found, stored, source)):
            if column.doubt or column.dtype.kind == "unknown":
                column = column.with_dtype(about.dtype)
            if column.shape.dims and column.is_list != found.is_list:
                column = column.with_shape(about.shape.dims or found.shape.dims)
        columns.append(column)
    return Schema(columns, tfmd=stored.schema.tfmd)


def schema_of_data(path: Location) -> Schema:
    """What `read_parquet` or `read_ipc` would deliver, but for sizes that only the rows show."""
    is_ipc = format_of(find_anywhere(path).files[0]) == "ipc"
    source = IpcSource(str(path)) if is_ipc else ParquetSource(path)
    stored = described(source, {})
    columns = [
        declared.completed(found, stored.columns[found.name])
        if found.name in stored.columns
        else found
        for found in source.schema
    ]
    return Schema(columns, tfmd=stored.tfmd)
