"""Numeric casts that notice when a value would change."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from merlin_arrow.backends.memory import aligned_copy
from merlin_arrow.backends.primitives import Primitives
from merlin_arrow.schema import DType


def checked_cast(
    values: NDArray[Any], dtype: np.dtype[Any], exact: bool = False
) -> tuple[NDArray[Any], int | None]:
    """`values` as `dtype`, and the flat position of the first value lost, if any.

    Unless `exact`, a float may round to a narrower float, but not overflow. All else must be exact.
    """
    with np.errstate(all="ignore"):
        cast = aligned_copy(values, dtype)
        lost = _lost(values, cast, exact) if values.size else None
    return cast, int(lost.argmax()) if lost is not None and lost.any() else None


def _lost(values: NDArray[Any], cast: NDArray[Any], exact: bool) -> Any:
    from_integer, to_integer = values.dtype.kind in "biu", cast.dtype.kind in "biu"
    if from_integer and to_integer:
        low, high = _bounds(cast.dtype)
        if low <= int(values.min()) and int(values.max()) <= high:
            return None
        return (values < low) | (values > high)
    if not from_integer and not to_integer:
        if exact:
            changed = cast != values
            return changed & (values == values) if changed.any() else None
        infinite = np.isinf(cast)
        return infinite & np.isfinite(values) if infinite.any() else None
    integers, floats = (values, cast) if from_integer else (cast, values)
    low, high = _bounds(integers.dtype)
    wide = floats.astype(np.float64)
    # high + 1 is a power of two, so it is exact as a float where high may not be.
    inside = (wide >= float(low)) & (wide < float(high + 1))
    return ~inside | (wide != np.trunc(wide)) | (wide.astype(integers.dtype) != integers)


def kept_by_cast(
    ops: Primitives, values: Any, cast: Any, old: DType, new: DType, exact: bool
) -> Any:
    """True where `checked_cast` would accept `cast`, worked out by the framework. None if always.

    Unsigned integers are only compared for equality, which is all that torch can do with them.
    """
    if holds_all(new.storage, old.storage):
        return None
    if old.is_float and new.is_float and not exact:
        return ops.is_finite(cast) | ~ops.is_finite(values)
    same = ops.cast(cast, old) == values
    if old.is_float and new.is_float:
        return same | (values != values)
    if old.is_float or new.is_float:
        # Out of range, a float may become the very integer that it was rounded from.
        floats, kind, integers = (values, old, new) if old.is_float else (cast, new, old)
        floats = floats if kind.name == "float64" else ops.cast(floats, DType("float32"))
        low, high = _bounds(integers.storage)
        return same & (floats >= float(low)) & (floats < float(high + 1))
    if (old.kind == "int") == (new.kind == "int"):
        return same
    return same & ((values if old.kind == "int" else cast) >= 0)


def _bounds(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def holds_all(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """Whether every value of `narrow` is also a value of `wide`."""
    if narrow.kind in "iu" and wide.kind == "f":
        return narrow.itemsize < wide.itemsize
    return bool(np.can_cast(narrow, wide, "safe"))
