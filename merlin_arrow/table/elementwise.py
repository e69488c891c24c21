"""Replacing each innermost value of a column, while its lists stay as they are."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import ColumnSchema, DType
from merlin_arrow.table import layout as layouts
from merlin_arrow.table.arrow_import import import_array
from merlin_arrow.table.column import Column
from merlin_arrow.table.flat import flattened, refilled
from merlin_arrow.table.layout import REAL, Layout


def flat_values(column: Column) -> pa.Array:
    """All the innermost values in order, with their nulls."""
    if column.schema.dtype.kind == "struct":
        raise SchemaError(f"{column.schema.name!r} is a group", "Take one of its fields.")
    return flattened(column.on_host(detach=True), column.schema)


def padding(column: Column) -> HostArray | None:
    """True for each of `flat_values` that `pad` put there; None if it put none."""
    if all(kind != REAL for _, kind in column.layout.validity):
        return None
    values, offsets, masks = column.on_host(detach=True)
    marks = {slot: mask for slot, mask in masks.items() if slot[1] == REAL}
    values = np.empty(len(values), np.bool_) if isinstance(values, pa.Array) else values
    real = layouts.real_values(HOST, Layout(values, offsets, marks), len(column.schema.shape) - 1)
    return None if real is None else ~real.ravel()


def with_values(column: Column, values: HostArray | pa.Array, schema: ColumnSchema) -> Column:
    """`column` with `values` for its `flat_values`, and the tags and properties of `schema`."""
    is_arrow = isinstance(values, pa.Array)
    flat = import_array(values, schema.name)[0].layout if is_arrow else Layout(values)
    dtype = DType(values.type if isinstance(values, pa.Array) else values.dtype)
    layout = refilled(column.on_host(detach=True), column.schema.shape.dims[1:], flat, False)
    described = schema.with_dtype(dtype).with_shape(column.schema.shape)
    return Column(described, layout).to(
        column.backend, None if column.cuda_index is None else column.device
    )
