"""What a caller's function returns: its schema, a safe copy of it, and who to name in errors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.memory import aligned_copy
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.table import Column, Table, table
from merlin_arrow.table.conditions import is_expression


@dataclass(frozen=True)
class Name:
    """`name_of` a function, put off until it is shown: an operator's digests all its weights."""

    function: Any

    def __str__(self) -> str:
        return name_of(self.function)


def name_of(function: Any) -> str:
    """The same in every process."""
    if isinstance(function, partial):
        given = [
            *map(name_of, function.args),
            *(f"{k}={name_of(x)}" for k, x in function.keywords.items()),
        ]
        return f"{name_of(function.func)}({', '.join(given)})"
    if is_expression(function):
        return str(function)
    if isinstance(function, set | frozenset):
        return repr(sorted(map(name_of, function)))
    if hasattr(function, "__qualname__"):
        return str(function.__qualname__)
    text = repr(function)
    return type(function).__qualname__ if " at 0x" in text else text


def inferred(
    sample: Any, before: Schema, declared: Any, maker: str | Name
) -> tuple[Schema, frozenset[str]]:
    """The schema of what `maker` returns, and the columns that `declared` gives a dtype."""
    declared = Schema.of(declared or ())
    columns = []
    for column in table(table(sample).to("numpy", detach=True), declared).schema:
        old = before.get(column.name)
        if column.dtype.kind == "null" and not (old and old.dtype.kind == "null"):
            raise SchemaError(
                f"{maker} returned no values for {column.name!r} at first, so its dtype is unknown",
                "Give it with schema=.",
            )
        is_bare = not column.tags and not isinstance(sample, Table)  # a Table says what it means
        columns.append(column.evolve(tags=old.tags) if old and is_bare else column)
    typed = frozenset(column.name for column in declared if column.dtype.kind != "unknown")
    return before.having(columns), typed


def owned(
    result: Table,
    schema: Schema,
    declared: frozenset[str],
    maker: str | Name,
    given: Table | None = None,
    is_fresh: bool = False,
) -> Table:
    """`result` under `schema`, in memory that its maker cannot reuse.

    If `is_fresh`, the maker keeps none of it, and only views of `given` need a copy.
    """
    if odd := sorted(result.keys() ^ set(schema.column_names)):
        raise SchemaError(
            f"{maker} returns {odd} only some of the time", "Always return the same columns."
        )
    passed_on = {} if given is None else {id(c.layout): c.layout for c in given.columns}
    taken = {_owner(x) for layout in passed_on.values() for x in layout.arrays() if is_fresh}

    def own(array: HostArray) -> HostArray:
        is_own = is_fresh and array.flags.carray and _owner(array) not in taken
        return array if is_own else aligned_copy(array)

    columns = []
    for wanted in schema:
        column = result[wanted.name]
        found = column.schema.dtype
        if (
            found != wanted.dtype
            and found.kind != "null"
            and wanted.name not in declared
            and len(column)
        ):
            raise SchemaError(
                f"{maker} returned {wanted.name!r} as {wanted.dtype} at first, and now as {found}",
                "Return one dtype, or give it with schema=.",
            )
        layout = passed_on.pop(id(column.layout), None)
        if layout is None or (found, column.schema.shape) != (wanted.dtype, wanted.shape):
            layout = (
                _deepened(column.to("numpy", detach=True), wanted).conformed(wanted).layout.map(own)
            )
        columns.append(Column(wanted, layout))
    return Table(columns, schema)


def _owner(array: HostArray) -> int:
    """The same for an array and its views."""
    return id(array.base if isinstance(array.base, np.ndarray) else array)


def _deepened(column: Column, wanted: ColumnSchema) -> Column:
    """Python rows without any values do not show how deep their lists go."""
    if column.schema.dtype.kind != "null" or len(column.schema.shape) >= len(wanted.shape):
        return column
    kind = pa.null()
    for _ in wanted.shape.dims[1:]:
        kind = pa.large_list(kind)
    return table({wanted.name: column.to_arrow().cast(kind)})[wanted.name]
