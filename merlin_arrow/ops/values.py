"""A column's innermost values, for operators that replace each by a number or a vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import ConversionError
from merlin_arrow.ops.base import Step
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table import Column
from merlin_arrow.table.elementwise import padding
from merlin_arrow.table.flat import refilled
from merlin_arrow.table.layout import OWN, Layout, items


class Values:
    """The innermost values of a host layout, flat, and which of them are null or padding."""

    def __init__(self, schema: ColumnSchema, layout: Layout) -> None:
        self.name, self._layout, self.flat = schema.name, layout, layout
        for _ in schema.shape.dims[1:]:
            self.flat = items(HOST, self.flat)
        self.array = self.flat.values
        self.present = self.flat.validity.get((0, OWN))
        if self.flat.is_opaque and self.array.null_count:
            self.present = self.array.is_valid().to_numpy(zero_copy_only=False)
        self.padding = padding(Column(schema, layout)) if layout.validity else None
        self.absent: HostArray | None = self.padding
        """True at nulls and padding, whose numbers mean nothing; None if there are neither."""
        if self.present is not None:
            self.absent = ~self.present if self.padding is None else ~self.present | self.padding

    def blanked(self) -> HostArray:
        """The numbers, with 0 for those that are absent."""
        return self.array if self.absent is None else HOST.where(~self.absent, self.array, 0)  # type: ignore[no-any-return]

    def outside(self, ids: HostArray, size: int) -> HostArray | None:
        """True where one of the int64 `ids` is there but not in `range(size)`; None if none is."""
        unsigned = ids.view(np.uint64)  # in which a negative id is too large
        if not len(ids) or unsigned.max() < size:
            return None
        wrong = unsigned >= size if self.absent is None else (unsigned >= size) & ~self.absent
        return wrong if wrong.any() else None

    def refusal(self, wrong: HostArray, reason: str, remedy: str) -> ConversionError:
        """The error for the first value where `wrong` is true."""
        at = int(wrong.argmax())
        value = repr(self.array[at].as_py()) if self.flat.is_opaque else self.array[at]
        finding = f"{self.name!r} holds {value}, {reason}"
        return ConversionError(finding, remedy, row=self._layout.row_of(at))


def elementwise(
    old: ColumnSchema,
    new: ColumnSchema,
    compute: Callable[[Values], HostArray],
    keeps_padding: bool = False,
) -> Step:
    """The step that puts `compute`'s new array, an entry for each value, into the same lists.

    A null stays null. Padding stays padding: zeros, or with `keeps_padding` the number it was.
    """

    def run(layout: Layout) -> Layout:
        values = Values(old, layout)
        result = compute(values)
        if values.absent is not None:
            result[values.absent] = 0
        if keeps_padding and values.padding is not None:
            result[values.padding] = values.array[values.padding]
        masks: dict[tuple[int, int], Any] = {}
        if values.present is not None:  # everything inside a null vector is null too
            for depth in range(result.ndim):
                inner = result.shape[1 : depth + 1]
                flags = np.repeat(values.present, np.prod(inner, dtype=int))
                masks[depth, OWN] = flags.reshape(len(result), *inner)
        return refilled(layout, old.shape.dims[1:], Layout(result, (), masks), same_nulls=True)

    return Step(new, run)
