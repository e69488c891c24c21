"""Every way in which a table breaks a schema, where `conform` raises at the first."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import NUMPY, HostArray
from merlin_arrow.backends.casting import checked_cast, holds_all, kept_by_cast
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import ColumnSchema, Dimension, DType, Schema
from merlin_arrow.schema.declared import chosen_dtype
from merlin_arrow.schema.findings import Kind, Violation
from merlin_arrow.table import measures
from merlin_arrow.table.column import Column
from merlin_arrow.table.conform import conform
from merlin_arrow.table.flat import flattened
from merlin_arrow.table.layout import OWN
from merlin_arrow.table.table import Table

Rule = tuple[str, Kind, int]
"""A column, a kind of violation, and for a shape the dimension."""
Found = dict[Rule, Violation]

_NUMBERS = {"bool", "int", "uint", "float"}
_TEXT = {"string", "binary"}
# Tensors hold times as integers, and TensorFlow has one type for text.
_KINDRED = (_NUMBERS | {"decimal"}, {"temporal", "int"}, _TEXT)


class Demands(NamedTuple):
    """A schema, and how its dtypes are to be compared."""

    schema: Schema
    strict: bool
    delivered: Mapping[str, DType] = {}
    """For rows as they are stored: the dtypes that a reader gives them, by an exact cast."""
    untyped: Collection[str] = ()
    """The columns that are text only because they come from the names of folders."""


def unsized(schema: Schema) -> list[ColumnSchema]:
    """The columns that are declared fixed, with no size."""
    return [c for c in schema if any(d.is_uniform and not d.is_fixed for d in c.shape.dims[1:])]


def sized(declared: ColumnSchema, table: Table) -> ColumnSchema:
    """With each size that is left open set by the first list in `table` that fits the bounds."""
    dims, found = list(declared.shape.dims), table.schema.get(declared.name)
    for level, dim in enumerate(dims[1:]) if found and len(found.shape) == len(dims) else ():
        if dim.is_uniform and not dim.is_fixed:
            column = table[declared.name]
            lengths, real = measures.lengths(column, level), measures.real(column, level)
            fits = ~_outside(lengths, dim.min, dim.max) & (True if real is None else real)
            dims[level + 1] = Dimension.of(lengths.flat[fits.argmax()]) if fits.any() else dim
    return declared.with_shape(dims)


def check(demands: Demands, table: Table) -> Found:
    """The violations in a numpy-backed table, with rows counted from its start."""
    found: Found = {}
    for declared in demands.schema:
        for violation, dimension in _of_column(demands, declared, table):
            found[declared.name, violation.kind, dimension] = violation
    return found


def _of_column(
    demands: Demands, declared: ColumnSchema, table: Table
) -> Iterator[tuple[Violation, int]]:
    name = declared.name
    if name not in table:
        yield Violation(name, "missing", f"{name!r} is in the schema, but not in the data"), 0
        return
    if table.schema.get(name) is None:
        if declared.dtype.kind not in ("unknown", "struct"):
            yield _other_dtype(name, "a group of columns", declared.dtype), 0
        return
    column = _masked(table, name, demands.schema)
    given = demands.delivered.get(name, column.schema.dtype)
    dtype = declared.dtype if declared.dtype.kind == "struct" else chosen_dtype(given, declared)
    kinds, is_untyped = {given.kind, dtype.kind}, name in demands.untyped
    is_kindred = not demands.strict and (is_untyped or any(kinds <= x for x in _KINDRED))
    if dtype != given and given.kind != "null" and (dtype.kind == "struct" or not is_kindred):
        yield _other_dtype(name, given, dtype), 0
    elif column.schema.dtype.kind != "null":
        column, lost = _held(column, dtype)
        yield from [(lost, 0)] if lost else ()
    yield from _of_shape(column, declared)
    if outside := _of_domain(column, declared, dtype):
        yield outside, 0


def _other_dtype(name: str, given: object, dtype: DType) -> Violation:
    return Violation(name, "dtype", f"{name!r} is {given}, where the schema says {dtype}")


def _masked(table: Table, name: str, schema: Schema) -> Column:
    """A tensor dict has 0 for a null, and says so in `name__mask`."""
    column, key = table[name], f"{name}__mask"
    if key in schema or table.schema.get(key) is None or column.layout.is_opaque:
        return column
    mask, (values, _, validity) = table[key].values, column.layout
    if table.schema[key].dtype.kind != "bool" or mask.shape != values.shape:
        return column
    slot = len(column.schema.shape) - 1, OWN
    validity = validity | {slot: mask & validity.get(slot, True)}
    return Column(column.schema, column.layout._replace(validity=validity))


def _held(column: Column, dtype: DType) -> tuple[Column, Violation | None]:
    """The column, parsed if it is text, and the values of it that `dtype` cannot hold exactly."""
    found, name = column.schema, column.schema.name
    if found.dtype == dtype:
        return column, None
    if not {found.dtype.kind, dtype.kind} <= _NUMBERS and not (
        found.dtype.is_integer and dtype.kind == "temporal"
    ):
        wanted, exact = found.with_dtype(dtype), found.dtype.kind not in _TEXT
        try:
            return Column(wanted, conform(column.layout, NUMPY, found, wanted, exact)), None
        except ConversionError as error:
            rows = _lost_in_arrow(column, dtype) if exact else None
            return column, rows or Violation(name, "dtype", error.args[0], error.row)
    values, storage = measures.numbers(column), dtype.storage
    if holds_all(storage, values.dtype):
        return column, None
    cast, first = checked_cast(values, storage, exact=True)
    if first is None:
        return column, None
    with np.errstate(all="ignore"):
        lost = ~kept_by_cast(HOST, values, cast, DType(values.dtype), DType(storage), exact=True)
    rule = f", which {dtype} cannot"
    return column, _broken(column, "dtype", column.values.flat, lost, "holds", rule)


def _lost_in_arrow(column: Column, dtype: DType) -> Violation | None:
    """The times or decimals that a cast changes, which Arrow refuses without saying where."""
    import pyarrow.compute as pc

    given = flattened(column.layout, column.schema)
    try:
        back = given.cast(dtype.arrow, safe=False).cast(given.type, safe=False)
    except pa.ArrowException:
        return None
    lost = pc.not_equal(back, given).fill_null(False).to_numpy(zero_copy_only=False)
    lost = lost if column.layout.is_opaque else lost.reshape(column.values.shape)
    return _broken(column, "dtype", given, lost, "holds", f", which {dtype} cannot")


def _of_shape(column: Column, declared: ColumnSchema) -> Iterator[tuple[Violation, int]]:
    found, dims = column.schema, declared.shape.dims
    # Python rows without any values do not show how deep their lists go.
    is_shallow = found.dtype.kind == "null" and len(found.shape) < len(dims)
    if dims and len(dims) != len(found.shape) and not is_shallow:
        finding = (
            f"{found.name!r} is declared with the shape {declared.shape.as_tuple}, "
            f"but the data has {found.shape.as_tuple}"
        )
        yield Violation(found.name, "shape", finding), 0
        return
    for level, dim in enumerate(dims[1 : len(found.shape)]):
        if dim.size is None:
            continue
        lengths = measures.lengths(column, level)
        if not _is_within(lengths, dim.min, dim.max):
            wrong, rule = _outside(lengths, dim.min, dim.max), f" where its shape says {dim.size}"
            if broken := _broken(
                column, "shape", lengths.flat, wrong, "has a list of", rule, level
            ):
                yield broken, level + 1


def _of_domain(column: Column, declared: ColumnSchema, dtype: DType) -> Violation | None:
    domain = declared.properties.get("domain")
    if not domain or column.schema.dtype.kind not in _NUMBERS:
        return None
    low, high = (
        end if domain.get(key) is None else domain[key]
        for key, end in (("min", -math.inf), ("max", math.inf))
    )
    rule = f", outside its domain of {low} to {high}"
    if dtype.is_float:  # a bound of 0.1 admits the float32 that is nearest to it
        with np.errstate(over="ignore"):
            low, high = np.array([low, high], float).astype(dtype.storage).astype(float).tolist()
    values = measures.numbers(column)
    if _is_within(values, low, high):
        return None
    return _broken(column, "domain", column.values.flat, _outside(values, low, high), "holds", rule)


def _is_within(values: HostArray, low: Any, high: Any) -> bool:
    """Quick, since it needs no masks. What lies under a null may make it false."""
    span = measures.span(values)
    return span is None or (low <= span[0] and (high is None or span[1] <= high))


def _outside(values: HostArray, low: Any, high: Any) -> HostArray:
    """Exact, where numpy would round a bound to the values' dtype, or the values to a float."""
    high = math.inf if high is None else high
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            a, b = np.array([low, high], float).astype(values.dtype)
        below = values <= a if a.item() < low else values < a
        return below | (values >= b if b.item() > high else values > b)  # type: ignore[no-any-return]
    values = values.view(np.uint8) if values.dtype.kind == "b" else values
    low, high = (x if math.isinf(x) else f(x) for f, x in ((math.ceil, low), (math.floor, high)))
    return (values < low) | (values > high)  # type: ignore[no-any-return]


def _broken(
    column: Column,
    kind: Kind,
    things: Any,
    wrong: HostArray,
    verb: str,
    rule: str,
    depth: int | None = None,
) -> Violation | None:
    """For the `wrong` ones among the flat `things`: lists `depth` deep, or else the values."""
    real = measures.real(column, depth)
    wrong = wrong if real is None else wrong & real
    if not wrong.any():
        return None
    name, rows = column.schema.name, wrong.reshape(len(wrong), -1).any(axis=1)
    for offsets in reversed(column.layout.offsets[:depth]):
        rows = np.diff(HOST.offsets(rows)[offsets]) > 0
    finding = f"{name!r} {verb} {things[int(wrong.argmax())]!s}{rule}"
    return Violation(name, kind, finding, int(rows.argmax()), int(np.count_nonzero(rows)))
