"""Operators on the lists of a column."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import SchemaError, whole_number
from merlin_arrow.ops.base import Operator, Step
from merlin_arrow.schema import ColumnSchema, Dimension
from merlin_arrow.schema.schema import Names
from merlin_arrow.table import layout as layouts
from merlin_arrow.table.layout import Layout

_LONGEST = 1 << 61


class ListSlice(Operator):
    """`row[start:stop]` of each list, as Python slices. A ragged column stays ragged.

    >>> ListSlice("seen", -2)({"seen": [[1, 2, 3], [4], None]})["seen"].to_pylist()
    [[2, 3], [4], None]
    """

    def __init__(
        self, columns: Names, start: int = 0, stop: int | None = None, *, into: str | None = None
    ) -> None:
        start = whole_number("start", start, None)
        stop = None if stop is None else whole_number("stop", stop, None)
        super().__init__(columns, into, start=start, stop=stop)

    def step(self, schema: ColumnSchema, **settings: Any) -> Step:
        if not schema.is_list:
            raise SchemaError(f"{schema.name!r} holds no lists to slice", "Leave it out.")
        rows, old, *inner = schema.shape.dims
        start, stop = (
            _LONGEST if x is None else max(-_LONGEST, min(x, _LONGEST))
            for x in (settings["start"], settings["stop"])
        )
        new = _lengths(old, start, stop)

        def run(layout: Layout) -> Layout:
            bounds, child = layouts.outer_offsets(HOST, layout), layouts.items(HOST, layout)
            begins, ends = bounds[:-1], bounds[1:]
            starts = _position(start, begins, ends)
            offsets = HOST.offsets(np.maximum(_position(stop, begins, ends) - starts, 0))
            child = layouts.take_runs(HOST, child, starts, offsets)
            if new.is_fixed:
                return layouts.fixed(HOST, child, len(starts), new.min, layout.row_masks())
            return layouts.ragged(child, offsets, layout.row_masks())

        return Step(schema.with_shape((rows, new, *inner)).evolve(origin=None), run)


def _position(index: int, begins: HostArray, ends: HostArray) -> HostArray:
    if index in (0, _LONGEST):
        return ends if index else begins
    if index > 0:
        return np.minimum(begins + index, ends)  # type: ignore[no-any-return]
    return np.maximum(ends + index, begins)  # type: ignore[no-any-return]


def _lengths(old: Dimension, start: int, stop: int) -> Dimension:
    """The lengths that slices of such lists have."""
    longest = _LONGEST if old.max is None else old.max
    # A slice's length is linear in its list's between these, so the extremes lie among them.
    corners = (old.min, abs(start), abs(stop), longest)
    found = [len(range(max(old.min, min(n, longest)))[start:stop]) for n in corners]
    low, high = min(found), max(found)
    if low == high and not old.is_fixed:  # equal bounds would mean fixed
        low, high = 0, max(high, 1)
    return Dimension(low, None if high > _LONGEST // 2 else high)
