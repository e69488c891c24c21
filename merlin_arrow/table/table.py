"""Named columns of equal length."""

from __future__ import annotations

import builtins
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping
from typing import Any, overload

import pyarrow as pa

from merlin_arrow.backends import Array
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import TagsLike
from merlin_arrow.table.arrow_export import export_columns
from merlin_arrow.table.column import Column, checked_indices
from merlin_arrow.table.tensors import tensor_dict


class Table:
    """Ordered, named columns of equal length, each in any framework. `len` counts rows.

    Make one with `merlin_arrow.table`. Every verb returns a new table.

    >>> import merlin_arrow as ma
    >>> table = ma.table({"user": [7, 8], "history": [[1, 2], [3]]})
    >>> table.select("history").take([1, 0]).to_dict()
    {'history__values': array([3, 1, 2]), 'history__offsets': array([0, 1, 3])}
    """

    __slots__ = ("_columns", "schema")

    def __init__(self, columns: Iterable[Column], schema: Schema | None = None) -> None:
        """`schema` is that of the columns, where the caller has it and has checked the lengths."""
        listed = list(columns)
        self._columns = {column.schema.name: column for column in listed}
        if schema is None:
            schema = Schema(column.schema for column in listed)
            _check_lengths(listed)
        self.schema = schema

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __contains__(self, name: object) -> bool:
        return name in self.schema

    def keys(self) -> KeysView[str]:
        return self._columns.keys()

    def items(self) -> ItemsView[str, Column]:
        return self._columns.items()

    @property
    def columns(self) -> list[Column]:
        return list(self._columns.values())

    @overload
    def __getitem__(self, key: str) -> Column: ...
    @overload
    def __getitem__(self, key: builtins.slice) -> Table: ...
    def __getitem__(self, key: str | builtins.slice) -> Column | Table:
        """A column by name, or rows by slice."""
        if isinstance(key, builtins.slice):
            rows = range(len(self))[key]
            return self.slice(rows.start, len(rows)) if rows.step == 1 else self.take(rows)
        if key in self._columns:
            return self._columns[key]
        return Record(key, self.select(key))

    def __repr__(self) -> str:
        lines = "".join(f"\n  {column!r}" for column in self.columns)
        return f"<Table of {len(self):,} rows>{lines}"

    def select(self, *names: Names, tags: TagsLike | None = None) -> Table:
        """The named columns, then those with any of `tags`. A struct's name selects its fields."""
        schema = self.schema.select(*names, tags=tags)
        return Table((self._columns[name] for name in schema.column_names), schema)

    def group(self, name: str) -> Table:
        """The fields of the struct or map `name`, under their own names."""
        if name in self._columns:
            raise SchemaError(f"{name!r} is a column, not a group", f"Use table[{name!r}].")
        return Table(_rerooted(leaf, name, keep=False) for leaf in self.select(name).columns)

    def slice(self, offset: int = 0, length: int | None = None) -> Table:
        """Up to `length` rows from `offset`, as views where the framework has them."""
        return Table((column.slice(offset, length) for column in self.columns), self.schema)

    def take(self, indices: Any) -> Table:
        """The rows at `indices`, copied. An index outside 0 to len - 1 raises `IndexError`."""
        checked = checked_indices(indices, len(self))
        return Table((column.take_checked(checked) for column in self.columns), self.schema)

    def to(
        self, backend: str, device: Any = None, copy: bool | None = None, detach: bool = False
    ) -> Table:
        """Every column in the framework `backend`. The options are those of `Column.to`."""
        return Table(column.to(backend, device, copy, detach) for column in self.columns)

    def to_dict(
        self, fill: Any = None, mask: Names = (), *, stack: Mapping[str, Names] | None = None
    ) -> dict[str, Array]:
        """A plain dict of arrays, each in its column's framework and shared where unchanged.

        A ragged column gives `name__values` and `name__offsets`. A null float is NaN, a null
        ragged row is empty, and a null in an object array is None. Any other null raises
        `NullError`, unless `fill` (a value, or a dict by column) or `mask` covers it.

        `mask` names columns that also get a boolean `name__mask`. `stack` maps a new key to the
        names or tag of scalar columns, which one `[rows, n]` matrix then replaces.
        """
        return tensor_dict(self._columns, self.schema, fill=fill, mask=mask, stack=stack)

    def to_arrow(self, *, detach: bool = False) -> pa.Table:
        """A pyarrow table, with structs and maps rebuilt, sharing contiguous numeric values."""
        exported = list(export_columns([(c.schema, c.on_host(detach)) for c in self.columns]))
        schema = pa.schema([field for field, _ in exported])
        return pa.Table.from_arrays([array for _, array in exported], schema=schema)

    def to_pylist(self) -> list[dict[str, Any]]:
        """One dict of Python objects for each row."""
        rows: list[dict[str, Any]] = self.to_arrow(detach=True).to_pylist()
        return rows


class Record(Column):
    """A struct or map seen as one column. Its `values` is the table of its fields."""

    __slots__ = ("_leaves",)

    def __init__(self, name: str, leaves: Table) -> None:
        self._leaves = Table(_rerooted(leaf, name, keep=True) for leaf in leaves.columns)
        first = self._leaves.columns[0]
        dims = first.schema.shape.dims[: first.schema.parents[0].depth + 1]
        schema = ColumnSchema(name, dtype="struct", dims=dims)
        super().__init__(schema, first.layout, first.framework)

    @property
    def values(self) -> Table:
        return self._leaves.group(self.schema.name)

    def leaves(self) -> list[Column]:
        return self._leaves.columns

    def slice(self, offset: int = 0, length: int | None = None) -> Column:
        return Record(self.schema.name, self._leaves.slice(offset, length))

    def take(self, indices: Any) -> Column:
        return Record(self.schema.name, self._leaves.take(indices))

    def to(
        self, backend: str, device: Any = None, copy: bool | None = None, detach: bool = False
    ) -> Column:
        return Record(self.schema.name, self._leaves.to(backend, device, copy, detach))

    def to_arrow(self, *, detach: bool = False) -> pa.Array:
        name = self.schema.name
        parts = export_columns([(leaf.schema, leaf.on_host(detach)) for leaf in self.leaves()])
        arrays = {field.name: array for field, array in parts}
        if name in arrays:
            return arrays[name]
        return pa.StructArray.from_arrays(arrays.values(), [key[len(name) + 1 :] for key in arrays])


def _rerooted(leaf: Column, group: str, keep: bool) -> Column:
    """`leaf` outside the records above `group`, and outside `group` too unless `keep`."""
    schema = leaf.schema
    outside = schema.groups.index(group) + (not keep)
    if outside:
        name = schema.name if keep else schema.name[len(group) + 1 :]
        schema = schema.evolve(name=name, parents=schema.parents[outside:], origin=None)
    return Column(schema, leaf.layout, leaf.framework, leaf.copied)


def _check_lengths(columns: list[Column]) -> None:
    lengths = {len(column): column.schema.name for column in reversed(columns)}
    if len(lengths) > 1:
        found = ", ".join(f"{name!r} has {rows:,}" for rows, name in reversed(lengths.items()))
        raise SchemaError(f"Columns must have the same number of rows, but {found}")
