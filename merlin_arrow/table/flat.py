"""A host layout's innermost values as one Arrow array, and others put in their place."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from merlin_arrow.backends.numpy import HOST
from merlin_arrow.schema import ColumnSchema, Dimension
from merlin_arrow.table import layout as layouts
from merlin_arrow.table.arrow_export import export_columns
from merlin_arrow.table.layout import OWN, REAL, Layout


def flattened(layout: Layout, schema: ColumnSchema) -> pa.Array:
    for _ in schema.shape.dims[1:]:
        layout = layouts.items(HOST, layout)
    [(_, array)] = export_columns([(ColumnSchema.plain(schema.name, schema.dtype, ()), layout)])
    return array


def refilled(old: Layout, dims: Sequence[Dimension], flat: Layout, same_nulls: bool) -> Layout:
    """The lists of `old` over `flat`. Unless `same_nulls`, only a ragged list stays null."""
    is_ragged = bool(dims) and not dims[0].is_fixed
    masks = {
        (depth, kind): mask
        for (depth, kind), mask in old.row_masks().items()
        if kind == REAL or (is_ragged or (same_nulls and dims) if kind == OWN else same_nulls)
    }
    if not dims:
        return flat._replace(validity=flat.validity | masks)
    child = refilled(layouts.items(HOST, old), dims[1:], flat, same_nulls)
    if is_ragged:
        return layouts.ragged(child, old.offsets[0], masks)
    return layouts.fixed(HOST, child, old.rows(HOST), dims[0].min, masks)


def first_changed(given: pa.Array, cast: pa.Array) -> int | None:
    """Where a cast lost something. Arrow's safe ones still drop hours, and round decimals."""
    back = cast.cast(given.type, safe=False)
    if back.equals(given):
        return None
    import pyarrow.compute as pc

    position: int = pc.index(pc.not_equal(back, given), True).as_py()
    return None if position < 0 else position
