"""Ids of groups and items, in one form whatever framework and width they came in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.errors import ConversionError
from merlin_arrow.metrics.reading import Values

_INTEGERS = dict.fromkeys([pa.int64(), pa.uint64()], pa.decimal128(20))


def ids_of(given: Values) -> pa.Array:
    """Integers as int64 where they fit, and text as bytes, which is how TensorFlow has it."""
    kind, flat = given.dtype.kind, given.flat
    if kind in ("string", "binary"):
        return flat.cast(pa.large_binary())
    if not len(flat):
        return pa.array([], pa.int64())
    if kind == "decimal":  # Arrow cannot hash the narrow ones
        return flat.cast(_decimal(flat.type.precision, flat.type.scale))
    if kind == "float":
        raise ConversionError(
            f"{given.name!r} is {given.dtype}, in which large ids run together",
            "Give integers or strings.",
        )
    if kind == "temporal":
        return pa.array(flat).view(given.dtype.arrow)
    is_huge = flat.dtype == np.uint64 and int(flat.max()) >> 63
    return pa.array(flat if is_huge else flat.astype(np.int64, copy=False))


def common_type(types: set[pa.DataType], what: str) -> pa.DataType:
    if len(types) <= 1:
        return next(iter(types), pa.int64())
    numbers = [_INTEGERS.get(x, x) for x in types]
    if all(map(pa.types.is_decimal, numbers)):
        scale = max(x.scale for x in numbers)
        return _decimal(max(x.precision - x.scale for x in numbers) + scale, scale)
    found = " and ".join(sorted("text" if x == pa.large_binary() else str(x) for x in types))
    raise ConversionError(f"{what} are {found}, which never match", "Give them one type.")


def _decimal(precision: int, scale: int) -> pa.DataType:
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(min(precision, 76), scale)


def joined(parts: Sequence[pa.Array], what: str) -> pa.Array:
    """A copy of all the `parts`, in one type."""
    parts = [part for part in parts if len(part)]
    common = common_type({part.type for part in parts}, what)
    return pa.concat_arrays([part.cast(common) for part in parts] or [pa.array([], common)])


def numbered(ids: pa.Array) -> tuple[HostArray, int]:
    """A number for each id, counting from 0 as they first appear; and how many there are."""
    encoded = ids.dictionary_encode()
    return encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)
