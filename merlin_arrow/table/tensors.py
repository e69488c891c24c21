"""Tensor dicts. Keys, dtypes and null rules are decided once, from the schema and the options."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from merlin_arrow.backends import Array, Backend, Primitives, get_backend
from merlin_arrow.backends.casting import holds_all
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.backends.torch import constant
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.schema import ColumnSchema, DType, Schema
from merlin_arrow.schema.schema import Names
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import Layout, fixed, items, ragged, real_values
from merlin_arrow.table.nulls import blank_value, fill_value, filled, held_value, refuse_nulls
from merlin_arrow.table.transfer import narrowed_schema, refused_copy

_INTEGERS = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
_FLOATS = ["float16", "float32", "float64"]


def offsets_key(name: str, level: int) -> str:
    return f"{name}__offsets_{level}" if level else f"{name}__offsets"


class Output(NamedTuple):
    """A column of the result, and the keys of its arrays."""

    schema: ColumnSchema
    source: str
    """The input column, or stack, that it comes from."""
    values_key: str
    offsets_keys: tuple[str, ...] = ()
    is_stack: bool = False

    @classmethod
    def of(cls, schema: ColumnSchema) -> Output:
        name, rank = schema.name, schema.shape.ragged_rank
        if not rank:
            return cls(schema, name, name)
        return cls(
            schema, name, f"{name}__values", tuple(offsets_key(name, i) for i in range(rank))
        )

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
        named = schema.by_column(fill) if isinstance(fill, Mapping) else {}
        for column in schema:
            value = named.get(column.name, None if isinstance(fill, Mapping) else fill)
            self._plan_nulls(column, target(column.name), value, column.name in named)

        if not isinstance(stack, Mapping | None):
            raise TypeError(f"stack must be a dict from a new key to names or a tag, not {stack!r}")
        self._stacks: dict[str, list[str]] = {}
        self.outputs: list[Output] = []
        stacks: dict[str, list[Output]] = {}
        for name, key in (stack or {}).items():
            members = self._stacks[name] = [m for m in schema.lookup(key) if m not in labels]
            output = _stacked(name, [schema[member] for member in members], target)
            stacks.setdefault(members[0], []).append(Output.of(output)._replace(is_stack=True))
        stacked = {member for members in self._stacks.values() for member in members}
        for column in schema:
            name = column.name
            self.outputs += stacks.get(name, ()) if name in stacked else [Output.of(column)]
            if name in self._masked:
                flags = ColumnSchema.plain(f"{name}__mask", "bool").evolve(shape=column.shape)
                self.outputs.append(Output(flags, name, flags.name))
        _check_keys(self.outputs)

    def _plan_nulls(self, column: ColumnSchema, target: Backend, value: Any, named: bool) -> None:
        name, dtype, holder, note = column.name, column.dtype, self._holder(column.name), ""
        if value is not None and (named or dtype.kind != "decimal"):
            # One value for all columns need not suit those that turn out to have no nulls.
            if (held := (fill_value if named else held_value)(column, holder, value)) is not None:
                self._fills[name] = held
                return
            note = f"It is {dtype}, which cannot hold the fill value {value!r}."
        is_text = dtype.kind in ("string", "binary")
        if dtype.is_opaque and not (is_text and target.has_strings):
            return
        if name in self._masked:
            self._fills[name] = blank_value(column, holder)
        elif dtype.is_float and (not note or isinstance(value, str | bytes)):
            self._fills[name] = math.nan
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
            if made.schema is not output.schema or made.layout.validity:
                made = Column(output.schema, Layout(*made.layout[:2]), made.framework)
            result.append(made)
        return result

    def _solid(self, column: Column) -> Column:
        name = column.schema.name
        if not _needs_work(column):
            return column
        if name in self.refused:
            refuse_nulls(column, self.refused[name])
        return filled(column, self._fills[name]) if name in self._fills else column


def _needs_work(column: Column) -> bool:
    return bool(column.layout.validity) or column.schema.dtype.is_opaque


def tensor_dict(
    columns: Mapping[str, Column],
    schema: Schema,
    fill: Any = None,
    mask: Names = (),
    stack: Mapping[str, Names] | None = None,
    shared: bool = False,
) -> tuple[dict[str, Array], list[Output]]:
    """The arrays of `columns`, each in its own framework. `shared` refuses to copy values."""

    def framework(name: str) -> Backend:
        return columns[name].framework

    solid = list(columns.values())
    if fill is None and not mask and not stack and not any(map(_needs_work, solid)):
        outputs = list(map(Output.of, schema))
    else:
        plan = TensorPlan(schema, framework, framework, fill=fill, mask=mask, stack=stack)
        outputs, solid = plan.outputs, plan.apply(columns)
    arrays, count = {}, 0
    for output, column in zip(outputs, solid, strict=True):
        values, offsets, _ = column.layout
        if output.schema.dtype.is_opaque:
            rank = output.schema.shape.ragged_rank
            rows = offsets[rank].shape[0] - 1 if output.trailing else len(values)
            values = column.framework.from_opaque(values, (rows, *output.trailing), output.source)
        if shared and output.schema.name == output.source:
            _check_shared(output, values, columns)
        if output.schema.name != output.source:
            values = _own_copy(values, column.framework)
        arrays[output.values_key] = values
        count += 1 + len(output.offsets_keys)
        for level, key in enumerate(output.offsets_keys):
            arrays[key] = _own_copy(offsets[level], column.framework)
    if len(arrays) != count:
        _check_keys(outputs)
    return arrays, outputs


def _own_copy(array: Array, backend: Backend) -> Array:
    """Offsets or a mask that the caller may edit without harm to the table or to other columns."""
    ops = backend.primitives([array]) if backend.writes_in_place else None
    return array if ops is None else ops.run(type(ops).copy, array)


def _check_shared(output: Output, values: Array, columns: Mapping[str, Column]) -> None:
    if output.is_stack:
        raise refused_copy(output.source, "it is stacked from several columns")
    given = columns[output.source]
    if values is not given.values and len(given):
        is_opaque = given.layout.is_opaque
        reason = f"Arrow holds its {given.schema.dtype} values" if is_opaque else "it has nulls"
        raise refused_copy(output.source, reason)


def _check_keys(outputs: list[Output]) -> None:
    owners: dict[str, Output] = {}
    for output in outputs:
        for key in (output.schema.name, output.values_key, *output.offsets_keys):
            if owners.setdefault(key, output) is not output:
                raise SchemaError(
                    f"{owners[key].source!r} and {output.source!r} both need the key {key!r}",
                    "Rename one of them, or leave it out.",
                )


def _mask_column(column: Column) -> Column:
    shape = column.schema.shape

    def flag(ops: Primitives, layout: Layout) -> Layout:
        real, like = real_values(ops, layout, len(shape) - 1), next(layout.arrays(), None)
        if real is None and layout.is_opaque:
            real = ops.trues((len(layout.values),), like)
        elif real is None:
            real = ops.trues((ops.length(layout.values), *layout.values.shape[1:]), like)
        return refold(ops, Layout(real, layout.offsets))

    def refold(ops: Primitives, flags: Layout, depth: int = 1) -> Layout:
        # Strings keep offsets for their fixed dimensions; their mask has them as axes.
        if not flags.offsets:
            return flags
        child = refold(ops, items(ops, flags), depth + 1)
        if depth <= shape.ragged_rank:
            return ragged(child, flags.offsets[0], {})
        return fixed(ops, child, flags.rows(ops), shape.dims[depth].min, {})

    if next(column.layout.arrays(), None) is None:  # strings alone, which no framework holds
        flags = column.framework.adopt(flag(HOST, column.layout).values)
        return Column(column.schema, Layout(flags), column.framework)
    return column.apply(flag)


def _stacked(
    name: str, members: list[ColumnSchema], target: Callable[[str], Backend]
) -> ColumnSchema:
    if not members:
        raise SchemaError(f"The stack {name!r} has no columns, once labels are left out")
    for member in members:
        if member.is_list or member.dtype.is_opaque:
            raise SchemaError(
                f"The stack {name!r} takes scalar numbers, but {member.name!r} is "
                f"{member.dtype} with the shape {member.shape.as_tuple}",
                "Leave it out of the stack.",
            )
    dtype = common_dtype(f"the stack {name!r}", members, target)
    return ColumnSchema.plain(name, dtype, (len(members),))


def common_dtype(what: str, members: list[ColumnSchema], target: Callable[[str], Backend]) -> DType:
    """The smallest dtype that holds every possible value of `members`."""
    backend = target(members[0].name)
    if any(target(member.name) is not backend for member in members):
        raise ConversionError(
            f"The columns of {what} are in different frameworks",
            "Convert the table with .to() first.",
        )
    dtypes = {member.dtype.name: member.name for member in members}
    if wide := _widest(backend.name, *dtypes):
        return DType(wide)
    listed = ", ".join(f"{column!r} is {dtype}" for dtype, column in dtypes.items())
    raise ConversionError(
        f"No {backend.name} dtype holds every column of {what} exactly: {listed}",
        "Keep integers and floats apart, or cast them to one dtype.",
    )


@constant
def _widest(backend: str, *names: str) -> str | None:
    dtypes = [DType(name).storage for name in names]
    integers = [dtype for dtype in dtypes if dtype.kind in "biu"]
    candidates = _INTEGERS if len(integers) == len(dtypes) else _FLOATS
    for wide in [*dtypes, *map(np.dtype, candidates)]:
        # Integers are range-checked when a framework narrows them, but floats are rounded.
        stored = get_backend(backend).narrowed(wide) if candidates is _FLOATS else wide
        if all(holds_all(stored if d in integers else wide, d) for d in dtypes):
            return str(wide.name)
    return None


def _stack(members: list[Column], schema: ColumnSchema) -> Column:
    def stack(ops: Primitives, *layouts: Layout) -> Layout:
        dtype = narrowed_schema(schema, members[0].framework).dtype
        return Layout(ops.stack([ops.cast(layout.values, dtype) for layout in layouts]))

    return members[0].apply(stack, *members[1:])
