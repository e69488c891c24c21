"""A column's innermost values, for code that looks at each or replaces it."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table.column import Column
from merlin_arrow.table.flat import flattened, refilled
from merlin_arrow.table.layout import OWN, REAL, Layout, items, real_values


class Values:
    """The innermost values of a host layout, flat, and which of them are null or padding."""

    def __init__(self, schema: ColumnSchema, layout: Layout) -> None:
        self._schema, self._layout, self.flat = schema, layout, layout
        self.name, self.dtype = schema.name, schema.dtype
        for _ in schema.shape.dims[1:]:
            self.flat = items(HOST, self.flat)
        self.array = self.flat.values
        self.present = self.flat.validity.get((0, OWN))
        if self.flat.is_opaque and self.array.null_count:
            self.present = self.array.is_valid().to_numpy(zero_copy_only=False)
        self.padding = _padding(layout, len(schema.shape) - 1) if layout.validity else None
        self.absent: HostArray | None = self.padding
        """True at nulls and padding, whose numbers mean nothing; None if there are neither."""
        if self.present is not None:
            self.absent = ~self.present if self.padding is None else ~self.present | self.padding

    @classmethod
    def of(cls, column: Column) -> Values:
        if column.schema.dtype.kind == "struct":
            raise SchemaError(f"{column.schema.name!r} is a group", "Take one of its fields.")
        return cls(column.schema, column.on_host(detach=True))

    def to_arrow(self) -> pa.Array:
        """With their nulls."""
        return flattened(self._layout, self._schema)

    def replaced(self, flat: Layout, same_nulls: bool) -> Layout:
        """The same lists over `flat`. Unless `same_nulls`, only a ragged list stays null."""
        layout = self._layout
        if layout is self.flat and not layout.validity:
            return flat
        return refilled(layout, self._schema.shape.dims[1:], flat, same_nulls)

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


def _padding(layout: Layout, levels: int) -> HostArray | None:
    """True for each innermost value that `pad` put there; None if it put none."""
    marks = {slot: mask for slot, mask in layout.validity.items() if slot[1] == REAL}
    values = np.empty(len(layout.values), np.bool_) if layout.is_opaque else layout.values
    real = real_values(HOST, Layout(values, layout.offsets, marks), levels) if marks else None
    return None if real is None else ~real.ravel()
