"""Named columns of equal length."""

from __future__ import annotations

import builtins
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping
from typing import Any, NoReturn, SupportsIndex, overload

import pyarrow as pa

from merlin_arrow.backends import Backend, spans
from merlin_arrow.errors import ColumnNotFoundError, ConversionError, SchemaError
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import TagsLike
from merlin_arrow.table import display, edits
from merlin_arrow.table.arrow_export import export_columns
from merlin_arrow.table.column import Column, Traceable, refuse_options
from merlin_arrow.table.jagged import keyed_jagged
from merlin_arrow.table.packing import Packing, Ragged
from merlin_arrow.table.pad import Lengths, Side, Truncate, pad_columns
from merlin_arrow.table.selection import Indices
from merlin_arrow.table.tensors import tensor_dict
from merlin_arrow.table.transfer import destination


class Table(Traceable):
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
            schema = Schema([column.schema for column in listed])
            _check_lengths(listed)
        self.schema = schema

    @classmethod
    def unchecked(cls, columns: list[Column]) -> Table:
        """For columns whose lengths are known to agree, or cannot be known."""
        return cls(columns, Schema([column.schema for column in columns]))

    @property
    def rows(self) -> Any:
        """`len`, or in a traced function whatever stands for it."""
        return self._first.rows if self._first is not None else 0

    @property
    def _first(self) -> Column | None:
        return next(iter(self._columns.values()), None)

    def __len__(self) -> int:
        return int(self.rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __contains__(self, name: object) -> bool:
        return name in self.schema

    def keys(self) -> KeysView[str]:
        """The columns' names in order. A struct's fields have dotted names."""
        return self._columns.keys()

    def items(self) -> ItemsView[str, Column]:
        """Each column with its name, in order."""
        return self._columns.items()

    @property
    def columns(self) -> list[Column]:
        """The columns in order, with a struct as its fields."""
        return list(self._columns.values())

    @overload
    def __getitem__(self, key: str) -> Column: ...
    @overload
    def __getitem__(self, key: builtins.slice) -> Table: ...
    def __getitem__(self, key: str | builtins.slice) -> Column | Table:
        """A column by name, or rows by slice."""
        if isinstance(key, builtins.slice):
            start, stop = key.start or 0, key.stop
            if key.step is None and start >= 0 and (stop is None or stop >= start):
                return self.slice(start, None if stop is None else stop - start)
            rows = range(len(self))[key]
            return self.slice(rows.start, len(rows)) if rows.step == 1 else self.take(rows)
        if not isinstance(key, str):
            raise TypeError(
                f"Give a name or a slice, not {key!r:.40}. See select, take and filter."
            )
        if key in self._columns:
            return self._columns[key]
        return Record(key, self.select(key))

    def __repr__(self) -> str:
        return display.as_text(self.columns, display.title("Table", self._first, len(self.schema)))

    def _repr_html_(self) -> str:
        return display.as_html(self.columns, display.title("Table", self._first, len(self.schema)))

    def select(self, *names: Names, tags: TagsLike | None = None) -> Table:
        """The named columns, then those with any of `tags`. A struct's name selects its fields."""
        return self._only(self.schema.select(*names, tags=tags))

    def drop(self, *names: Names, tags: TagsLike | None = None) -> Table:
        """All but the named columns and those with any of `tags`. An unknown name raises."""
        return self._only(self.schema.drop(*names, tags=tags))

    def _only(self, schema: Schema) -> Table:
        return Table([self._columns[name] for name in schema.column_names], schema)

    def group(self, name: str) -> Table:
        """The fields of the group, struct or map `name`, under their own names."""
        if name in self._columns:
            raise SchemaError(f"{name!r} is a column, not a group", f"Use table[{name!r}].")
        members = [column for key, column in self.items() if key.startswith(f"{name}.")]
        if not members:
            raise ColumnNotFoundError.among(name, self)
        return Table([_rerooted(leaf, name, keep=False) for leaf in members])

    def rename(self, names: Mapping[str, str]) -> Table:
        """Columns or groups under new names, given by the old. A collision raises."""
        schemas = edits.renamed(self.schema, names)
        return Table([x.described(new) for x, new in zip(self.columns, schemas, strict=True)])

    def with_columns(self, columns: Any = None, /, **named: Any) -> Table:
        """With columns added or replaced, given as for `merlin_arrow.table` or as keywords.

        A replaced column keeps its place and its tags. Its properties, which described the old
        values, are dropped.
        """
        from merlin_arrow.table.construct import table

        made = self
        for given in (columns, named or None):
            if given is not None:
                new = table(given).columns
                _check_lengths([*made.columns[:1], *new[:1]])
                made = Table.unchecked(list(edits.replaced(made.columns, new)))
        return made

    def cast(self, dtypes: Any) -> Table:
        """With new dtypes: a dict by name, group or tag, or one for all columns.

        Floats may round to a narrower float. Any other change of a value raises `ConversionError`.
        """
        return Table(list(edits.cast(self._columns, self.schema, dtypes)))

    def fill_null(self, value: Any) -> Table:
        """With null values replaced: by a dict by column, or one value where it fits the dtype.

        NaN is not null. A null ragged row has no values to fill; the value `[]` makes it empty.
        """
        return Table(list(edits.fill_nulls(self._columns, self.schema, value)), self.schema)

    def pad(
        self,
        lengths: Lengths = None,
        value: Any = 0,
        side: Side = "right",
        truncate: Truncate = None,
        *,
        mask: bool = False,
    ) -> Table:
        """With lists padded by `value` to fixed lengths, in their own dtype.

        `lengths` is a dict by name, group or tag, or one length for all ragged columns. A tuple
        pads deeper levels too, and None is the greatest length that the shape allows. A longer
        list raises `SchemaError`, unless `truncate` is "keep_first" or "keep_last".

        `mask=True` adds the column `name__mask`, of shape [rows, length], true at real items.

        >>> import merlin_arrow as ma
        >>> ma.table({"a": [[1, 2, 3], [4]]}).pad({"a": 2}, truncate="keep_last").to_pylist()
        [{'a': [2, 3]}, {'a': [4, 0]}]
        """
        padded = pad_columns(self._columns, self.schema, lengths, value, side, truncate, mask)
        return Table.unchecked(list(padded))

    def slice(self, offset: int = 0, length: int | None = None) -> Table:
        """Up to `length` rows from `offset`, as views where the framework has them."""
        return Table([column.slice(offset, length) for column in self.columns], self.schema)

    def take(self, indices: Any) -> Table:
        """The rows at `indices`, copied. An index outside 0 to len - 1 raises `IndexError`."""
        return self._taken(
            Indices.checked(indices, 0) if self._first is None else self._first.indices(indices)
        )

    def filter(self, condition: Any) -> Table:
        """The rows where `condition` is true, copied. Where it is null, it is not true.

        It is a boolean array of any framework, a column's name, a `pyarrow.compute` expression,
        or a function from this table to an array.
        """
        from merlin_arrow.table.conditions import kept_rows

        return self._taken(kept_rows(self, condition))

    def _taken(self, indices: Indices) -> Table:
        return Table([column.take_checked(indices) for column in self.columns], self.schema)

    def to(
        self,
        backend: Any = None,
        device: Any = None,
        copy: bool | None = None,
        detach: bool = False,
        *,
        non_blocking: bool = False,
    ) -> Table:
        """Every column in the framework `backend`, or on a device. See `Column.to`."""
        target, device = destination(backend, device)
        new = [column.moved(target, device, copy, detach, non_blocking) for column in self.columns]
        return Table.unchecked(new) if target and target.narrows else Table(new, self.schema)

    def pin_memory(self) -> Table:
        """Torch tensors in page-locked memory, if there is an accelerator to copy them to."""
        return Table([column.pin_memory() for column in self.columns], self.schema)

    def to_dict(
        self,
        fill: Any = None,
        mask: Names = (),
        ragged: Ragged = "offsets",
        stack: Mapping[str, Names] | None = None,
        nested: bool = False,
    ) -> Any:
        """A plain dict of arrays, each in its column's framework and shared where unchanged.

        A ragged column gives `name__values` and `name__offsets`, or with `ragged="native"` a
        `tf.RaggedTensor` or torch jagged tensor. A null float is NaN, a null ragged row is empty,
        and a null in an object array is None. Any other null raises `NullError`, unless `fill`
        (a value, or a dict by column) or `mask` covers it.

        `mask` names columns that also get a boolean `name__mask`, false at nulls and padding.
        `stack` maps a new key to the names or tag of scalar columns, which one `[rows, n]` matrix
        then replaces. `nested=True` gives groups as dicts, lists and tuples, not as dotted names.
        """
        return self.tensors(fill, mask, ragged, stack, nested)

    def tensors(
        self,
        fill: Any = None,
        mask: Names = (),
        ragged: Ragged = "offsets",
        stack: Mapping[str, Names] | None = None,
        nested: bool = False,
        shared: bool = False,
    ) -> Any:
        """`to_dict`, where `shared` raises `CopyError` rather than copy values."""
        columns = self._columns
        if spans.immutable_leases:  # CuPy's arrays cannot be marked read-only, so they are copied
            columns = {
                name: x.to(copy=False if shared else None) if x.backend == "cupy" else x
                for name, x in columns.items()
            }
        arrays, outputs = tensor_dict(columns, self.schema, fill, mask, stack, shared)
        return Packing(self.schema, outputs, lambda x: self[x].framework, ragged, nested)(arrays)

    def to_keyed_jagged(self, *names: Names, tags: TagsLike | None = None) -> dict[str, Any]:
        """The `keys`, `values` and `lengths` of TorchRec's `KeyedJaggedTensor`, as a dict.

        Takes the named id columns, or all. A scalar is one id; nulls and padding are none.

        >>> import merlin_arrow as ma
        >>> ma.table({"a": [[1], []], "b": [[2, 3], [4]]}).to_keyed_jagged()
        {'keys': ['a', 'b'], 'values': array([1, 2, 3, 4]), 'lengths': array([1, 0, 2, 1])}
        """
        chosen = names or ([] if tags is not None else list(self))
        return keyed_jagged(self.select(*chosen, tags=tags).columns)

    def to_arrow(self, *, copy: bool | None = None, detach: bool = False) -> pa.Table:
        """A pyarrow table, with structs and maps rebuilt, sharing contiguous numeric values.

        Tags, properties and bounds go in the fields' metadata, where `merlin_arrow.table` finds
        them.
        """
        return pa.Table.from_batches([self._batch(copy, detach)])

    def _batch(self, copy: bool | None = None, detach: bool = False) -> pa.RecordBatch:
        exported = list(export_columns([c.exportable(copy, detach) for c in self.columns]))
        schema = pa.schema([field for field, _ in exported])
        return pa.RecordBatch.from_arrays([array for _, array in exported], schema=schema)

    def to_pandas(self, *, copy: bool | None = None, detach: bool = False) -> Any:
        """A pandas frame. Numbers with nulls get nullable dtypes, and lists `ArrowDtype`."""
        from merlin_arrow.frames.pandas import to_frame

        return to_frame(self, copy, detach)

    def to_polars(self, *, copy: bool | None = None, detach: bool = False) -> Any:
        """A polars frame, sharing contiguous numeric values."""
        from merlin_arrow.frames.polars import to_frame

        return to_frame(self, copy, detach)

    def to_cudf(self, *, copy: bool | None = None, detach: bool = False) -> Any:
        """A cuDF frame on the current GPU, sharing contiguous numeric values that are there.

        Fixed-size lists become plain lists, maps lists of records, and 16-bit floats `float32`.
        """
        from merlin_arrow.frames.cudf import to_frame

        return to_frame(self, copy, detach)

    def to_pylist(self) -> list[dict[str, Any]]:
        """One dict of Python objects for each row."""
        rows: list[dict[str, Any]] = self.to_arrow(detach=True).to_pylist()
        return rows

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        # Without this, numpy and pandas would take a table for the list of its names.
        raise ConversionError("A table is not one array", "Use to_dict() or to_pandas().")

    def __arrow_c_schema__(self) -> Any:
        return self._batch().schema.__arrow_c_schema__()

    def __arrow_c_array__(self, requested_schema: Any = None) -> Any:
        return self._batch().__arrow_c_array__(requested_schema)

    def __arrow_c_device_array__(self, requested_schema: Any = None, **options: Any) -> Any:
        refuse_options(options)
        if any(column.cuda_index is not None for column in self.columns):
            from merlin_arrow.table.device_export import table_capsules

            return table_capsules(self.columns)
        return self._batch().__arrow_c_device_array__(requested_schema)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._batch().__arrow_c_stream__(requested_schema)


class Record(Column):
    """A struct or map seen as one column. Its `values` is the table of its fields."""

    __slots__ = ("_leaves",)

    def __init__(self, name: str, leaves: Table) -> None:
        self._leaves = Table.unchecked([_rerooted(x, name, keep=True) for x in leaves.columns])
        first = self._leaves.columns[0]
        dims = first.schema.shape.dims[: first.schema.parents[0].depth + 1]
        schema = ColumnSchema(name, dtype="struct", dims=dims)
        super().__init__(schema, first.layout, first.framework)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return Record, (self.schema.name, self._leaves)

    @property
    def values(self) -> Table:
        return self._leaves.group(self.schema.name)

    def leaves(self) -> list[Column]:
        return self._leaves.columns

    def slice(self, offset: int = 0, length: int | None = None) -> Column:
        return Record(self.schema.name, self._leaves.slice(offset, length))

    def take_checked(self, indices: Indices) -> Column:
        return self._each(lambda leaf: leaf.take_checked(indices))

    def moved(
        self, target: Backend | None, device: Any, copy: bool | None, detach: bool, no_wait: bool
    ) -> Column:
        return self._each(lambda leaf: leaf.moved(target, device, copy, detach, no_wait))

    def pin_memory(self) -> Column:
        return self._each(Column.pin_memory)

    def _each(self, change: Callable[[Column], Column]) -> Column:
        return Record(self.schema.name, Table.unchecked(list(map(change, self.leaves()))))

    def exported(self, copy: bool | None = None, detach: bool = False) -> tuple[pa.Field, pa.Array]:
        name = self.schema.name
        parts = list(export_columns([leaf.exportable(copy, detach) for leaf in self.leaves()]))
        if parts[0][0].name == name:
            return parts[0]
        fields = [field.with_name(field.name[len(name) + 1 :]) for field, _ in parts]
        array = pa.StructArray.from_arrays([array for _, array in parts], fields=fields)
        return pa.field(name, array.type), array


def _rerooted(leaf: Column, group: str, keep: bool) -> Column:
    """`leaf` outside the records above `group`, and outside `group` too unless `keep`."""
    schema = leaf.schema
    if group not in schema.groups:  # a dot in its name is all that puts it there
        return leaf.described(schema.evolve(name=schema.name[len(group) + 1 :]))
    outside = schema.groups.index(group) + (not keep)
    if not outside:
        return leaf
    kind = "struct" if keep else schema.parents[outside - 1].kind.replace("map", "struct")
    name = schema.name if keep else schema.name[len(group) + 1 :]
    return leaf.described(
        schema.evolve(name=name, parents=schema.parents[outside:], root_kind=kind, origin=None)
    )


def _check_lengths(columns: list[Column]) -> None:
    expected = columns[0].rows if columns else 0
    for column in columns:
        differs = column.rows != expected
        if not isinstance(differs, bool):  # a tensor, because the lengths are traced
            if ops := column.framework.primitives(column.layout.arrays()):
                ops.holds(~differs, "Columns must have the same number of rows")
        elif differs:
            found = ", ".join(f"{c.schema.name!r} has {c.rows:,}" for c in (columns[0], column))
            raise SchemaError(f"Columns must have the same number of rows, but {found}")
