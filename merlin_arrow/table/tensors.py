"""Tensor dicts. Keys, dtypes and null rules are decided once, from the schema and the options."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from merlin_arrow.backends import Array, Backend, Primitives
from merlin_arrow.backends.casting import holds_all
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.schema import ColumnSchema, DType, Schema
from merlin_arrow.schema.schema import Names
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import Layout, fixed, items, ragged
from merlin_arrow.table.nulls import fill_value, filled, refuse_nulls, value_mask

_INTEGERS = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
_FLOATS = ["float16", "float32", "float64"]


class Output(NamedTuple):
    """A column of the result, and the keys of its arrays."""

    schema: ColumnSchema
    source: str
    """The input column, or stack, that it comes from."""
    values_key: str
    offsets_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, schema: ColumnSchema) -> Output:
        name, rank = schema.name, schema.shape.ragged_rank
        keys = tuple(f"{name}__offsets" + (f"_{i}" if i else "") for i in range(rank))
        return cls(schema, name, f"{name}__values" if rank else name, keys)

    @property
    def trailing(self) -> tuple[int, ...]:
        """The fixed dimensions of the values, after their first axis."""
        shape = self.schema.shape
        return tuple(dim.min for dim in shape.dims[shape.ragged_rank + 1 :])


class TensorPlan:
    """How columns of `schema` become null-free columns, and which keys their arrays get.

    `target` gives the framework that each column's arrays are meant for, and `holder` the one
    that holds it when the plan is applied.
    """

    def __init__(
        self,
        schema: Schema,
        target: Callable[[str], Backend],
        holder: Callable[[str], Backend],
        *,
        fill: Any = None,
        mask: Names = (),
        stack: Mapping[str, Names] | None = None,
        labels: Collection[str] = (),
    ) -> None:
        self._schema, self._holder = schema, holder
        self._masked = set(schema.lookup(mask))
        self._fills: dict[str, Any] = {}
        self.refused: dict[str, str] = {}
        """The columns whose null values raise, each with a note on why a fill does not apply."""
        given = fill.items() if isinstance(fill, Mapping) else ()
        named = {name: value for key, value in given for name in schema.expand(key)}
        for column in schema:
            value = named.get(column.name, None if isinstance(fill, Mapping) else fill)
            self._plan_nulls(column, target(column.name), value, column.name in named)

        self._stacks: dict[str, list[str]] = {}
        self.outputs: list[Output] = []
        stacks: dict[str, list[Output]] = {}
        for name, key in (stack or {}).items():
            members = self._stacks[name] = [m for m in schema.lookup(key) if m not in labels]
            output = _stacked(name, [schema[member] for member in members], target)
            stacks.setdefault(members[0], []).append(Output.of(output))
        stacked = {member for members in self._stacks.values() for member in members}
        for column in schema:
            name = column.name
            self.outputs += stacks.get(name, ()) if name in stacked else [Output.of(column)]
            if name in self._masked:
                flags = ColumnSchema(f"{name}__mask", dtype="bool", dims=column.shape)
                self.outputs.append(Output(flags, name, flags.name))
        _check_keys(self.outputs)

    def _plan_nulls(self, column: ColumnSchema, target: Backend, value: Any, named: bool) -> None:
        name, dtype, holder, note = column.name, column.dtype, self._holder(column.name), ""
        if value is not None and (named or dtype.kind != "decimal"):
            try:
                self._fills[name] = fill_value(column, holder, value)
                return
            except ConversionError:
                # One value for all columns need not suit those that turn out to have no nulls.
                if named:
                    raise
                note = f"It is {dtype}, which cannot hold the fill value {value!r}."
        is_text = dtype.kind in ("string", "binary")
        if dtype.is_opaque and not (is_text and target.has_strings):
            return
        if name in self._masked:
            width = dtype.arrow.byte_width if dtype.name.startswith("fixed") else 0
            self._fills[name] = fill_value(column, holder, "\0" * width if is_text else 0)
        elif dtype.is_float and (not note or isinstance(value, str | bytes)):
            self._fills[name] = fill_value(column, holder, np.nan)
        else:
            self.refused[name] = note

    def apply(self, columns: Mapping[str, Column]) -> list[Column]:
        """One column for each of `outputs`, whose validity is to be ignored."""
        solid = {name: self._solid(columns[name]) for name in self._schema.column_names}
        result = []
        for output in self.outputs:
            if output.schema.name != output.source:
                made = _mask_column(columns[output.source])
            elif output.source in self._stacks:
                made = _stack([solid[name] for name in self._stacks[output.source]], output.schema)
            else:
                made = solid[output.source]
            result.append(Column(output.schema, Layout(*made.layout[:2]), made.framework))
        return result

    def _solid(self, column: Column) -> Column:
        name = column.schema.name
        if not column.layout.validity and not column.layout.is_opaque:
            return column
        if name in self.refused:
            refuse_nulls(column, self.refused[name])
        return filled(column, self._fills[name]) if name in self._fills else column


def tensor_dict(columns: Mapping[str, Column], schema: Schema, **options: Any) -> dict[str, Array]:
    """The arrays of `columns`, each in its own framework."""

    def framework(name: str) -> Backend:
        return columns[name].framework

    plan = TensorPlan(schema, framework, framework, **options)
    arrays = {}
    for output, column in zip(plan.outputs, plan.apply(columns), strict=True):
        values, offsets = column.layout[:2]
        if column.layout.is_opaque:
            rank = output.schema.shape.ragged_rank
            count = offsets[rank].shape[0] - 1 if output.trailing else len(values)
            values = column.framework.from_opaque(values, (count, *output.trailing), output.source)
        arrays[output.values_key] = values
        arrays.update(zip(output.offsets_keys, offsets, strict=False))
    return arrays


def _check_keys(outputs: list[Output]) -> None:
    owners: dict[str, Output] = {}
    for output in outputs:
        for key in dict.fromkeys((output.schema.name, output.values_key, *output.offsets_keys)):
            if owners.setdefault(key, output) is not output:
                raise SchemaError(
                    f"{owners[key].source!r} and {output.source!r} both need the key {key!r}",
                    "Rename one of them, or leave it out.",
                )


def _mask_column(column: Column) -> Column:
    layout, shape, present = column.layout, column.schema.shape, value_mask(column)
    if present is None:
        size = len(layout.values) if layout.is_opaque else tuple(layout.values.shape)
        present = column.framework.adopt(np.ones(size, np.bool_))

    def refold(ops: Primitives, flags: Layout, depth: int = 1) -> Layout:
        # Strings keep offsets for their fixed dimensions; their mask has them as axes.
        if not flags.offsets:
            return flags
        child = refold(ops, items(ops, flags), depth + 1)
        if depth <= shape.ragged_rank:
            return ragged(child, flags.offsets[0], {})
        return fixed(ops, child, flags.rows(ops), shape.dims[depth].min, {})

    return Column(column.schema, Layout(present, layout.offsets), column.framework).apply(refold)


def _stacked(
    name: str, members: list[ColumnSchema], target: Callable[[str], Backend]
) -> ColumnSchema:
    if not members:
        raise SchemaError(f"The stack {name!r} has no columns, once labels are left out")
    backend = target(members[0].name)
    for member in members:
        if member.is_list or member.dtype.is_opaque:
            raise SchemaError(
                f"The stack {name!r} takes scalar numbers, but {member.name!r} is "
                f"{member.dtype} with the shape {member.shape.as_tuple}",
                "Leave it out of the stack.",
            )
        if target(member.name) is not backend:
            raise ConversionError(
                f"The columns of the stack {name!r} are in different frameworks",
                "Convert the table with .to() first.",
            )
    dtypes = {member.dtype.storage: member.name for member in members}
    integers = [dtype for dtype in dtypes if dtype.kind in "biu"]
    candidates = _INTEGERS if len(integers) == len(dtypes) else _FLOATS
    for wide in [*dtypes, *map(np.dtype, candidates)]:
        # Integers are range-checked when a framework narrows them, but floats are rounded.
        stored = backend.narrowed(wide) if candidates is _FLOATS else wide
        if all(holds_all(stored if d in integers else wide, d) for d in dtypes):
            return ColumnSchema(name, dtype=DType(wide), dims=(None, len(members)))
    listed = ", ".join(f"{column!r} is {dtype}" for dtype, column in dtypes.items())
    raise ConversionError(
        f"No {backend.name} dtype holds every column of the stack {name!r} exactly: {listed}",
        "Stack integers and floats apart, or cast them to one dtype.",
    )


def _stack(members: list[Column], schema: ColumnSchema) -> Column:
    def stack(ops: Primitives, *layouts: Layout) -> Layout:
        dtype = DType(members[0].framework.narrowed(schema.dtype.storage))
        vectors = [layout.values for layout in layouts]
        return Layout(
            ops.stack([v if DType(v.dtype) == dtype else ops.cast(v, dtype) for v in vectors])
        )

    return members[0].apply(stack, *members[1:])
