"""A table that has a schema's columns and no rows."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.schema import ColumnSchema, Dimension, Schema
from merlin_arrow.table import layout as layouts
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import Layout
from merlin_arrow.table.table import Table


def empty_table(schema: Schema) -> Table:
    def empty(column: ColumnSchema) -> Column:
        dtype = column.dtype
        layout = Layout(pa.nulls(0, dtype.arrow) if dtype.is_opaque else np.empty(0, dtype.storage))
        for dim in reversed(column.shape.dims[1:]):
            layout = in_lists(layout, dim, np.zeros(1, np.int64))
        return Column(column, layout)

    return Table(list(map(empty, schema)), schema)


def in_lists(child: Layout, dim: Dimension, offsets: HostArray) -> Layout:
    """Lists of a host layout's rows, fixed or ragged as `dim` is."""
    if dim.is_fixed:
        return layouts.fixed(HOST, child, len(offsets) - 1, dim.min, {})
    return layouts.ragged(child, offsets, {})
