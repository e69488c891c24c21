"""Any data to any framework in one call."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import NUMPY, Array, Backend, HostArray, backend_of, get_backend
from merlin_arrow.errors import ConversionError, Error
from merlin_arrow.schema import Schema
from merlin_arrow.table.column import Column
from merlin_arrow.table.construct import read_any, table
from merlin_arrow.table.groups import pairing
from merlin_arrow.table.leaves import NUMBERS, unwrapped
from merlin_arrow.table.offsets import checked_offsets
from merlin_arrow.table.packing import Ragged
from merlin_arrow.table.table import Table
from merlin_arrow.table.transfer import FRAMES

_NOT_TENSORS = (list, tuple, dict, np.ndarray, Column, Table)


def convert(
    data: Any,
    to: str,
    *,
    schema: Any = None,
    device: Any = None,
    copy: bool | None = None,
    detach: bool = False,
    nested: bool = False,
    **options: Any,
) -> Any:
    """`data` in the framework `to`, sharing memory where that is safe.

    An array gives an array, and a table-like gives a tensor dict. With "arrow", "pandas",
    "polars" or "cudf" they give a series and a frame. Ragged rows give `(values, offsets)`, or a
    ragged tensor if that is what was given and `to` has one, or with `ragged="native"`.

    The options are those of `table`, `Table.to` and `Table.to_dict`.

    >>> convert({"id": [1, 2], "history": [[7, 8], [9]]}, "numpy")
    {'id': array([1, 2]), 'history__values': array([7, 8, 9]), 'history__offsets': array([0, 2, 3])}
    """
    if to in FRAMES:
        if options or device is not None:
            raise TypeError(f"{sorted(options) or ['device']} cannot be used with {to!r}")
        found = _read(data, schema, nested)
        return getattr(found, f"to_{to.removeprefix('py')}")(copy=copy, detach=detach)
    target = get_backend(to)
    is_simple = copy is None or (copy is False and target.default_device() == "cpu")
    if is_simple and not (options or nested or detach) and schema is None and device is None:
        plain = data if type(data) is dict else unwrapped(data)
        data = plain if isinstance(plain, dict) else data
        try:
            if (result := _handed_over(data, target, copy)) is not None:
                return result
        except Error:
            pass  # raised again below, with the column's name
    found = _read(data, schema, nested).to(to, device, copy, detach)
    if options.get("mask") and isinstance(found, Column):
        found = Table(found.leaves())
    if isinstance(found, Table):
        return found.tensors(nested=nested, shared=copy is False, **options)
    is_native = target.has_ragged and not isinstance(data, _NOT_TENSORS) and backend_of(data)
    options.setdefault("ragged", "native" if is_native else "offsets")
    return _one_array(found, copy is False, **options)


def _read(data: Any, schema: Any, nested: bool) -> Table | Column:
    found = read_any(data, nested)
    if schema is None:
        return found
    if isinstance(found, Table):
        return table(found, schema)
    return found.conformed(Schema.of([schema] if hasattr(schema, "properties") else schema).first)


def _one_array(column: Column, shared: bool, ragged: Ragged, fill: Any = None) -> Any:
    if column.schema.dtype.kind == "struct":
        raise ConversionError("Lists of records are not one array", "Give them in a dict.")
    arrays = Table([column]).tensors(fill=fill, ragged=ragged, shared=shared)
    result, *levels = arrays.values()
    for offsets in reversed(levels):
        result = result, offsets
    return result


def _handed_over(data: Any, target: Backend, copy: bool | None) -> Any:
    """The result where `data` is plain arrays that need no change, else None.

    Building no columns and no schema makes this common case several times as fast.
    """
    adopt = target.adopt
    if not isinstance(data, dict):
        host = _plain(data, target)
        return None if host is None else adopt(host, copy)
    result, lengths = {}, set()
    ragged, offsets_keys = pairing(data)
    for key, array in data.items():
        if key in offsets_keys:
            continue
        host = _plain(array, target)
        if host is None or type(key) is not str:
            return None
        result[key], rows = adopt(host, copy), len(host)
        if key in ragged:
            name, levels = ragged[key]
            result.update(dict.fromkeys(levels))
            for level in reversed(levels):
                if name in data or (offsets := _plain(data[level], NUMPY)) is None:
                    return None
                result[level] = adopt(checked_offsets(offsets, rows, name, target))
                rows = len(offsets) - 1
        lengths.add(rows)
    return result if len(lengths) == 1 else None


def _plain(array: Array, target: Backend) -> HostArray | None:
    """The numpy view of a dense array of numbers that `target` can hold as they are."""
    if type(array) is not np.ndarray:
        source = None if isinstance(array, _NOT_TENSORS) else backend_of(array)
        if source is None or source is target or not source.is_plain(array):
            return None
        array = source.to_numpy(array)
    host: HostArray = array
    if host.dtype not in NUMBERS or (target.narrows and target.narrowed(host.dtype) != host.dtype):
        return None
    return host if host.ndim else None
