"""Python lists of rows, reduced to arrays without running Python code for each row."""

from __future__ import annotations

import array
import datetime
import operator
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, compress, repeat
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import NUMPY, Array, Backend, HostArray, backend_of
from merlin_arrow.backends.casting import holds_all
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import ConversionError
from merlin_arrow.table import times
from merlin_arrow.table.layout import Layout
from merlin_arrow.table.transfer import cast_values

_NULL_TYPES = ("NoneType", "NAType", "NaTType")  # the last two are pandas'
_NESTED = (list, tuple, Mapping)
_PLAIN = (int, float, str, bytes, list, tuple, dict, np.generic, datetime.date)


class Lists(NamedTuple):
    """Lists of `items`, which is anything that can be a column."""

    items: Any
    level: Any
    """Their offsets, or the size that all have."""
    present: HostArray | None = None


class Records(NamedTuple):
    fields: Mapping[Any, Any]
    kind: str = "struct"
    present: HostArray | None = None


class Fields(dict[Any, Any]):
    """Columns whose names are only names: `a__values` does not pair up with `a__offsets`."""


class Cells(NamedTuple):
    """Rows whose types have been looked at already."""

    rows: list[Any]
    kinds: set[type]


def simplified(name: str, rows: list[Any], kinds: set[type] | None = None) -> Any:
    """`rows`, whose types are `kinds`, as an array or as lists or records of something simpler."""
    kinds = kinds or set(map(type, rows))
    nulls = {kind for kind in kinds if kind.__name__ in _NULL_TYPES}
    kinds = kinds - nulls
    if nulls <= {NoneType} and (quick := _lists_of_numbers(rows, kinds, bool(nulls))) is not None:
        return quick
    holders = {kind: _holder(kind, rows) for kind in kinds}

    present, kept = None, rows
    is_flat = not any(holders.values()) and not any(issubclass(x, _NESTED) for x in kinds)
    if nulls and not (is_flat and nulls == {NoneType}):
        present = ~np.fromiter(map(nulls.__contains__, map(type, rows)), np.bool_, len(rows))
        kept = list(compress(rows, present.tolist()))
    if kinds and all(holders.values()) and len(set(holders.values())) == 1:
        return _from_arrays(name, kept, present, next(filter(None, holders.values())))
    if kinds and all(holders[kind] or issubclass(kind, list | tuple) for kind in kinds):
        if any(holders.values()):
            kept = list(map(_on_host, repeat(name), kept))
        return _lists(list(chain.from_iterable(kept)), _lengths(kept), present)
    if kinds and all(issubclass(kind, Mapping) for kind in kinds):
        keys = dict.fromkeys(chain.from_iterable(kept))
        fields = {k: _spread(map(operator.methodcaller("get", k), kept), present) for k in keys}
        return Records(Fields(fields), present=present)
    if any(holders.values()):
        kept = list(map(_on_host, repeat(name), kept))
        kinds = set(map(type, kept))
    return _scalars(
        name,
        rows if nulls <= {NoneType} and not any(holders.values()) else _spread(kept, present),
        kinds,
    )


def _lists_of_numbers(rows: list[Any], kinds: set[type], has_nulls: bool) -> Any:
    """The two usual kinds of ragged rows, by the quickest exact route. None for any others."""
    if kinds == {np.ndarray}:
        kept = list(filter(partial(operator.is_not, None), rows)) if has_nulls else rows
        dtype, *others = set(map(operator.attrgetter("dtype"), kept))
        if others or dtype.kind not in "iuf" or dtype.itemsize > 8 or not dtype.isnative:
            return None
        try:
            return pa.array(rows, pa.large_list(pa.from_numpy_dtype(dtype)))
        except pa.ArrowException:  # they are not vectors
            return None
    if kinds != {list} or has_nulls:
        return None
    code = {int: "q", float: "d"}.get(type(next(chain.from_iterable(rows), None)))
    if code is None:
        return None
    buffer = array.array(code)
    try:
        # An array of doubles takes whatever has __float__. Sums of those are no plain floats.
        if code == "d" and type(sum(map(sum, rows))) is not float:
            return None
        deque(map(buffer.fromlist, rows), maxlen=0)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    values = np.frombuffer(buffer, np.int64 if code == "q" else np.float64)
    if code == "d" and np.count_nonzero(np.abs(values) >= 2.0**53):
        return None  # among which there may be an integer that was rounded
    return _lists(values, _lengths(rows), None)


def _holder(kind: type, rows: Sequence[Any]) -> Backend | None:
    if issubclass(kind, _PLAIN):
        return None
    return backend_of(rows[operator.indexOf(map(type, rows), kind)])


def _spread(kept: Iterable[Any], present: HostArray | None) -> list[Any]:
    """`kept`, with None put back where rows are absent."""
    if present is None:
        return list(kept)
    rows = np.full(len(present), None)
    rows[present] = np.fromiter(kept, object)
    return list(rows)


def _lengths(rows: Sequence[Any]) -> HostArray:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def _lists(items: Any, lengths: HostArray, present: HostArray | None) -> Lists:
    if present is not None:
        given, lengths = lengths, np.zeros(len(present), np.int64)
        lengths[present] = given
    return Lists(items, HOST.offsets(lengths), present)


def _on_host(name: str, row: Any) -> Any:
    backend = None if isinstance(row, _PLAIN) else backend_of(row)
    if backend is None:
        return row
    if backend.has_gradient(row):
        raise ConversionError(
            f"{name!r} mixes rows that have gradients with rows of another kind",
            "Give tensors of one framework and one dtype.",
        )
    return (row if backend is NUMPY else backend.to_numpy(row))[()]


def _scalars(name: str, rows: list[Any], kinds: set[type]) -> pa.Array:
    try:
        if any(issubclass(kind, times.TYPES) for kind in kinds):
            return times.from_objects(rows, kinds)
        if any(issubclass(kind, (*_NESTED, np.ndarray)) for kind in kinds):
            raise ValueError("it mixes lists or records with other values")
        if len(kinds) > 1 and any(issubclass(kind, np.generic) for kind in kinds):
            # Arrow would make integers of float16 beside an integer.
            rows = [row.item() if isinstance(row, np.generic) else row for row in rows]
        try:
            return pa.array(rows)
        except OverflowError:
            if not all(issubclass(kind, int | np.integer) for kind in kinds):
                raise
            return pa.array(rows, pa.uint64())
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise ConversionError(f"{name!r} cannot be read as a column: {error}") from error


def _from_arrays(
    name: str, rows: Sequence[Array], present: HostArray | None, backend: Backend
) -> Any:
    shapes = list(map(operator.attrgetter("shape"), rows))
    ranks = set(map(len, shapes))
    if 0 in ranks:
        if len(ranks) == 1 and present is None and (ops := backend.primitives(rows)):
            return _joined(name, list(map(ops.reshape, rows, repeat((1,)))), backend)
        return _spread(map(_on_host, repeat(name), rows), present)
    lengths = np.fromiter(map(operator.itemgetter(0), shapes), np.int64, len(rows))
    if lengths.any() and not lengths.all():
        # An empty row, as people write it, has an arbitrary dtype and no trailing axes.
        rows, shapes = (list(compress(x, lengths.tolist())) for x in (rows, shapes))
    if (
        ranks != {1}
        and len(inner := set(map(tuple, map(operator.itemgetter(slice(1, None)), shapes)))) > 1
    ):
        raise ConversionError(
            f"The rows of {name!r} differ beyond their first axis: {sorted(inner)[:3]}",
            "Resize them, or give nested lists for a column that is ragged on every axis.",
        )
    return _lists(_joined(name, rows, backend), lengths, present)


def _joined(name: str, rows: Sequence[Array], backend: Backend) -> Any:
    dtypes = set(map(operator.attrgetter("dtype"), rows))
    if backend is not NUMPY:
        if len(dtypes) == 1 and (ops := backend.primitives(rows)):
            return ops.run(type(ops).concat, rows)
        joined = _joined(name, list(map(_on_host, repeat(name), rows)), NUMPY)
        return backend.adopt(joined) if len(dtypes) == 1 and joined.dtype != object else joined
    if np.ma.MaskedArray in set(map(type, rows)):
        return np.ma.concatenate(rows)  # type: ignore[no-untyped-call]
    if len(dtypes) > 1:
        return _promoted(name, rows, dtypes)
    if rows[0].dtype.kind in "biuf" and rows[0].size:
        try:  # four times as fast as concatenate on short rows
            flat = np.frombuffer(bytearray().join(rows), rows[0].dtype)
            return flat.reshape(-1, *rows[0].shape[1:])
        except TypeError:  # a row is not contiguous
            pass
    return np.concatenate(rows)


def _promoted(name: str, rows: Sequence[HostArray], dtypes: set[np.dtype[Any]]) -> Any:
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        return list(chain.from_iterable(rows))
    wide = np.result_type(*dtypes)
    for dtype in dtypes:
        if not holds_all(wide, dtype):
            alike = map(dtype.__eq__, map(operator.attrgetter("dtype"), rows))
            values = Layout(np.concatenate(list(compress(rows, alike))))
            try:
                cast_values(values, wide, name, "Give its rows one dtype.")
            except ConversionError as error:
                error.row = error.place = None  # it counted only the rows of this dtype
                raise
    return np.concatenate(rows, dtype=wide)
