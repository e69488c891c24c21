"""Joining tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import NUMPY, Array
from merlin_arrow.backends.numpy import HostPrimitives
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.schema.declared import widened
from merlin_arrow.table.column import Column
from merlin_arrow.table.construct import table
from merlin_arrow.table.layout import concat_rows
from merlin_arrow.table.table import Table


class _Pooled(HostPrimitives):
    """Joins in Arrow's pool at any size. Fresh pages would add half to the time of the copy."""

    def concat(self, arrays: Sequence[Array]) -> Array:
        shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
        block = pa.allocate_buffer(math.prod(shape) * arrays[0].itemsize)
        return np.concatenate(arrays, out=np.ndarray(shape, arrays[0].dtype, block))


_POOLED = _Pooled(np)


def concat(tables: Iterable[Any], axis: Literal["rows", "columns"] = "rows") -> Table:
    """Tables or table-likes one after another, or side by side with `axis="columns"`.

    Rows are matched by column name, and joined in the first table's frameworks and devices.
    Columns that differ in dtype or shape raise `SchemaError`: nothing is promoted.

    >>> import merlin_arrow as ma
    >>> ma.concat([ma.table({"a": [[1]]}), ma.table({"a": [[2, 3]]})])["a"].to_pylist()
    [[1], [2, 3]]
    """
    parts = [table(part) for part in tables]
    if not parts:
        raise ValueError("concat needs at least one table")
    if axis == "columns":
        return Table([column for part in parts for column in part.columns])
    if axis != "rows":
        raise ValueError(f"axis must be 'rows' or 'columns', not {axis!r}")
    for number, part in enumerate(parts[1:], 1):
        if part.keys() != parts[0].keys():
            odd = sorted(part.keys() ^ parts[0].keys())
            raise SchemaError(
                f"Only one of tables 0 and {number} has the columns {odd}",
                "Select the columns that they share.",
            )
    return Table.unchecked([_concat_columns([part[name] for part in parts]) for name in parts[0]])


def _concat_columns(parts: list[Column]) -> Column:
    first, schema = parts[0], parts[0].schema
    others = [p if p.framework is first.framework else p.to(first.backend) for p in parts[1:]]
    has_cuda = first.framework.has_cuda
    index = first.cuda_index if has_cuda else None
    for number, other in enumerate(others):
        if has_cuda and other.cuda_index != index and first.is_concrete:
            others[number] = other.to(device=first.device)
        if other.schema is not schema:
            schema = _common(schema, other.schema)
    if first.framework is NUMPY:
        return Column(schema, concat_rows(_POOLED, first.layout, *[x.layout for x in others]))
    return Column(schema, first.apply(concat_rows, *others).layout, first.framework)


def _common(a: ColumnSchema, b: ColumnSchema) -> ColumnSchema:
    if a.dtype == b.dtype and a.shape == b.shape:
        return a
    forms = [[dim.is_fixed and (dim.min,) for dim in column.shape.dims[1:]] for column in (a, b)]
    if a.dtype != b.dtype or forms[0] != forms[1]:
        raise SchemaError(
            f"{a.name!r} is {a.dtype} {a.shape.as_tuple} in one table "
            f"and {b.dtype} {b.shape.as_tuple} in another",
            "Give both the same schema first.",
        )
    return widened(a, b)
