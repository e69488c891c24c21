"""`column` and `table`: data as people have it, checked once and wrapped."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from merlin_arrow.errors import ConversionError, SchemaError, too_deep
from merlin_arrow.schema import Schema
from merlin_arrow.table.column import Column
from merlin_arrow.table.groups import grouped, is_arrow_producer, paired
from merlin_arrow.table.leaves import from_arrow, leaves, produced, unwrapped
from merlin_arrow.table.rows import Records
from merlin_arrow.table.table import Record, Table
from merlin_arrow.table.trees import register_trees

DICT_CHECKS: list[Callable[[Mapping[Any, Any]], None]] = []
"""Each raises if the values of a dict cannot be put side by side by position."""


def column(values: Any, offsets: Any = None, *, name: str | None = None) -> Column:
    """A column from a framework's array or ragged tensor, a series, Arrow data or a list of rows.

    Arrays are shared. With `offsets`, row i is `values[offsets[i]:offsets[i + 1]]`. Offsets that
    decrease, or do not cover the values exactly, raise `SchemaError`.

    >>> column([0, 1, 2], [0, 2, 3]).to_pylist()
    [[0, 1], [2]]
    """
    register_trees()
    name = _own_name(values) if name is None else name
    try:
        return as_one(name, leaves(name, values if offsets is None else (values, offsets)))
    except RecursionError:
        raise too_deep(repr(name)) from None


def as_one(name: str, found: list[Column]) -> Column:
    return Record(name, Table(found)) if found[0].schema.parents else found[0]


def _own_name(values: Any) -> str:
    if isinstance(values, Column):
        return values.schema.name
    name = values.name if hasattr(values, "to_frame") else None
    return name if name and isinstance(name, str) else "column"


def table(data: Any, schema: Any = None, nested: bool = False) -> Table:
    """A table from a dict of columns, a data frame, a list of dicts, or any Arrow producer.

    In a dict, a list is rows, a tuple is (values, offsets), a dict is a group of fields, and
    `name__values` pairs up with `name__offsets`. With `nested=True`, lists and tuples of arrays
    are groups too. Memory is shared where it can be.

    `schema` (ours, Merlin's or Arrow's) adds tags and properties to the columns it names, and
    checks and applies their dtypes and shapes.

    >>> table({"id": [0, 1], "tags": [["a"], []]}).to_pylist()
    [{'id': 0, 'tags': ['a']}, {'id': 1, 'tags': []}]
    """
    made = read_any(data, nested)
    if not isinstance(made, Table):
        raise ConversionError(
            f"A {type(data).__name__} of single values is not a table",
            "Give a dict of columns or a data frame, or use column().",
        )
    if schema is None:
        return made
    schema = Schema.of(schema)
    declared = {c.name: made[made.schema[c.name].name].conformed(c) for c in schema}
    columns = [declared.get(name, found) for name, found in made.items()]
    return Table(columns, schema.having([column.schema for column in columns]))


def read_any(data: Any, nested: bool = False) -> Table | Column:
    """`data` as a table if it holds records, else as a column."""
    register_trees()
    try:
        return data if isinstance(data, Table) else _read(data, nested)
    except RecursionError:
        raise too_deep("The data") from None


def _read(data: Any, nested: bool) -> Table | Column:
    given, data = data, data if type(data) is dict else unwrapped(data)
    data = grouped(data) if nested else data
    if isinstance(data, Mapping):
        for check in DICT_CHECKS:
            check(data)
        return Table([leaf for name, x in paired(data) for leaf in leaves(_name(name), x)])
    if isinstance(data, Records):
        members = read_any(data.fields)
        assert isinstance(members, Table)
        return Table([c.described(c.schema.evolve(root_kind=data.kind)) for c in members.columns])
    if isinstance(data, pa.Table | pa.RecordBatch):
        return _of_fields(data.schema, data.columns)
    name = _own_name(given)
    if is_arrow_producer(data) and not isinstance(data, Column | pa.Array | pa.ChunkedArray):
        field, array = produced(name, data)
        if pa.types.is_struct(array.type):
            return _of_fields(array.type, array.flatten())
        found = as_one(name, from_arrow(field, array))
    else:
        found = as_one(name, leaves(name, data))
    is_records = isinstance(found, Record) and not found.schema.is_list
    return found.values if is_records else found


def _of_fields(fields: Iterable[pa.Field], arrays: Iterable[Any]) -> Table:
    pairs = zip(fields, arrays, strict=True)
    return Table([leaf for field, array in pairs for leaf in from_arrow(field, array)])


def _name(key: Any) -> str:
    if not isinstance(key, str):
        raise SchemaError(f"A column's name must be a string, not {key!r}")
    return key
