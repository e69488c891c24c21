"""The verbs that change some columns of a table and leave the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import REAL
from merlin_arrow.table.nulls import fill_value, filled


def renamed(schema: Schema, names: Mapping[str, str]) -> Iterator[ColumnSchema]:
    """Each column under its new name. Renaming a group renames its fields."""
    schema.expand(list(names))
    for column in schema:
        path = [*column.groups, column.name]
        named = [depth for depth, name in enumerate(path) if name in names]
        if not named:
            yield column
            continue
        depth = named[-1]
        new = column.with_name(names[path[depth]]).name
        above, below = column.parents[:depth], column.parents[depth:]
        if depth and new.startswith(f"{path[depth - 1]}."):
            field = above[-1]._replace(field=new[len(path[depth - 1]) + 1 :])
            below = (*above[:-1], field, *below)
        yield column.evolve(
            name=new + column.name[len(path[depth]) :],
            parents=below,
            root_kind="struct",
            origin=None if depth else column.origin,
        )


def replaced(columns: Sequence[Column], new: Sequence[Column]) -> Iterator[Column]:
    """`columns` with `new` ones in the place of those of the same name or group, or at the end."""
    pending: dict[str, list[Column]] = {}
    for column in new:
        pending.setdefault(column.schema.root, []).append(column)
    olds, roots = {column.schema.name: column.schema for column in columns}, set(pending)
    for column in columns:
        old = column.schema
        root = next((name for name in (*old.groups, old.name) if name in roots), None)
        if root is None:
            yield column
        for made in pending.pop(root, ()) if root is not None else ():
            yield _succeeding(made, olds.get(made.schema.name))
    for added in pending.values():
        yield from added


def _succeeding(column: Column, old: ColumnSchema | None) -> Column:
    # Tags say what a column is for. Properties, such as a domain, described the old values.
    if old is None:
        return column
    schema = column.schema.evolve(tags=column.schema.tags or old.tags, root_kind=old.root_kind)
    if all(parent.depth < len(schema.shape) for parent in old.parents):
        schema = schema.evolve(parents=old.parents, origin=None if old.parents else schema.origin)
    return column.described(schema)


def cast(columns: Mapping[str, Column], schema: Schema, dtypes: Any) -> Iterator[Column]:
    wanted = (
        schema.by_column(dtypes) if isinstance(dtypes, Mapping) else dict.fromkeys(columns, dtypes)
    )
    for name, column in columns.items():
        yield column.conformed(ColumnSchema.plain(name, wanted[name])) if name in wanted else column


def fill_nulls(columns: Mapping[str, Column], schema: Schema, value: Any) -> Iterator[Column]:
    is_named = isinstance(value, Mapping)
    values = schema.by_column(value) if is_named else dict.fromkeys(columns, value)
    suited, refusal = False, None
    for name, column in columns.items():
        if name in values:
            try:
                column, suited = _without_nulls(column, values[name]), True
            except ConversionError as error:
                if is_named:
                    raise
                refusal = error
        yield column
    if refusal and not suited:
        raise refusal


def _without_nulls(column: Column, value: Any) -> Column:
    schema, layout = column.schema, column.layout
    if not (isinstance(value, list) and not value and schema.is_ragged):
        return filled(column, fill_value(schema, column.framework, value))
    # A null ragged list already spans nothing, so forgetting that it is null makes it empty.
    rank = schema.shape.ragged_rank
    masks = {at: x for at, x in layout.validity.items() if at[0] >= rank or at[1] == REAL}
    return Column(schema, layout._replace(validity=masks), column.framework, column.copied)
