"""Finding and replacing null values."""

from __future__ import annotations

import decimal
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import Array, Backend, Primitives, get_backend
from merlin_arrow.backends.casting import checked_cast
from merlin_arrow.backends.torch import constant
from merlin_arrow.errors import ConversionError, NullError
from merlin_arrow.schema import ColumnSchema, DType
from merlin_arrow.schema.dtype import TEXT_KINDS
from merlin_arrow.table import times
from merlin_arrow.table.column import Column
from merlin_arrow.table.flat import first_changed
from merlin_arrow.table.layout import OWN, REAL, Layout

_TEXT: dict[str, Any] = {"string": str, "binary": (bytes, str), "decimal": (decimal.Decimal, int)}


def fill_value(schema: ColumnSchema, backend: Backend, value: Any) -> Any:
    """`value` in the column's own type: an Arrow scalar or a number. Never a changed value."""
    held = held_value(schema, backend, value)
    if held is None:
        raise ConversionError(
            f"{schema.name!r} is {schema.dtype}, which cannot hold {value!r}",
            "Give a value of its type.",
        )
    return held


def held_value(schema: ColumnSchema, backend: Backend, value: Any) -> Any:
    """`fill_value`, or None if the column cannot hold `value`."""
    return _held(schema.dtype.name, backend.name, value)


@constant
def _held(dtype_name: str, backend: str, value: Any) -> Any:
    dtype = DType(dtype_name)
    try:
        if dtype.is_opaque:
            fits = isinstance(value, _TEXT.get(dtype.kind, ()))
            return pa.scalar(value, dtype.arrow) if fits else None
        if dtype.kind == "temporal" and isinstance(value, times.TYPES):
            time = times.from_objects([value], {type(value)})
            held = time.cast(dtype.arrow)
            has_zone = {getattr(x.type, "tz", None) is not None for x in (time, held)}
            value = (
                held[0].value if len(has_zone) == 1 and first_changed(time, held) is None else None
            )
    except (pa.ArrowException, ValueError, TypeError):
        return None
    given = np.asarray([value])
    if given.ndim != 1 or given.dtype.kind not in "biuf":
        return None
    cast, lost = checked_cast(given, get_backend(backend).narrowed(dtype.storage))
    return cast.item() if lost is None else None


def blank_value(schema: ColumnSchema, backend: Backend) -> Any:
    """The `fill_value` that stands for nothing: zero, or empty text."""
    dtype = schema.dtype
    if dtype.kind == "null":
        return pa.scalar(None)
    if not dtype.is_opaque:
        return 0
    width = dtype.arrow.byte_width if dtype.name.startswith("fixed") else 0
    return fill_value(schema, backend, "\0" * width if dtype.kind in TEXT_KINDS else 0)


def value_mask(column: Column) -> Array | None:
    """True where a value is present, shaped like `column.values`; None if all are."""
    values = column.values
    if not column.layout.is_opaque:
        return column.layout.validity.get((len(column.schema.shape) - 1, OWN))
    if not values.null_count:
        return None
    return column.framework.adopt(values.is_valid().to_numpy(zero_copy_only=False))


def filled(column: Column, value: Any) -> Column:
    """`column` with a result of `fill_value` for each null value. Null ragged rows stay null."""
    innermost, depth = column.schema.shape.ragged_rank, len(column.schema.shape) - 1

    def fill(ops: Primitives, layout: Layout) -> Layout:
        values = layout.values
        if layout.is_opaque:
            values = values.fill_null(value) if values.null_count else values
        elif (depth, OWN) in layout.validity:
            values = ops.where(layout.validity[depth, OWN], values, value)
        outer = {at: x for at, x in layout.validity.items() if at[0] < innermost or at[1] == REAL}
        return Layout(values, layout.offsets, outer)

    return column.apply(fill)


def null_error(name: str, count: int, row: int | None = None, note: str = "") -> NullError:
    nulls = "a null" if count == 1 else f"{count:,} nulls"
    return NullError(f"{name!r} has {nulls}", f"{note} {_remedy(name)}".lstrip(), row=row)


def _remedy(name: str) -> str:
    return f'Pass fill={{"{name}": ...}} or mask=["{name}"].'


def refuse_nulls(column: Column, note: str) -> None:
    """Raise `NullError`, with the first row, if any value is null."""
    mask = value_mask(column)
    name, ops = column.schema.name, column.framework.primitives([mask] * (mask is not None))
    if mask is None or (ops and ops.holds(mask, f"{name!r} has a null. {_remedy(name)}")):
        return
    if (present := column.framework.to_numpy(mask)).all():
        return
    row = column.on_host(detach=True).row_of(int(present.argmin()))
    raise null_error(column.schema.name, int((~present).sum()), row, note)
