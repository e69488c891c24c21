"""Numeric casts that notice when a value would change."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from merlin_arrow.backends.memory import aligned_copy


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


def _bounds(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def holds_all(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """Whether every value of `narrow` is also a value of `wide`."""
    if narrow.kind in "iu" and wide.kind == "f":
        return narrow.itemsize < wide.itemsize
    return bool(np.can_cast(narrow, wide, "safe"))
