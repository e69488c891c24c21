"""Offsets that a caller gave, checked before anything relies on them."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import Array, Backend, HostArray, Primitives, backend_of
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import DType
from merlin_arrow.table.arrow_import import check_order
from merlin_arrow.table.column import Column
from merlin_arrow.table.transfer import narrow_offsets

_RULE = "Offsets start at 0, never decrease, and end at the number of values."


def adopted_offsets(offsets: Any, child: Column) -> Array:
    """A checked copy of `offsets` into the rows of `child`, in its framework and on its device."""
    name, backend = child.schema.name, child.framework
    holder = None if isinstance(offsets, list) else backend_of(offsets)
    like = next(child.layout.arrays(), None)
    is_remote = like is not None and (backend.is_traced(like) or child.device != "cpu")
    ops = backend.primitives([like]) if is_remote else None
    if ops is not None and isinstance(offsets, list) and backend.cuda_index(like) is None:
        holder, offsets = backend, ops.constant(offsets, like)
    if ops is not None and holder is backend:
        _check_form(
            name, backend.dtype_of(offsets).is_integer and offsets.shape[:1] != (0,), offsets
        )
        is_on_gpu = backend.cuda_index(like) is not None
        offsets = backend.move(offsets, child.device, False) if is_on_gpu else offsets
        if (wide := ops.run(_checked_there, offsets, child, is_on_gpu)) is not None:
            return wide
    try:
        host = holder.to_numpy(offsets) if holder else np.asarray(offsets)
    except ValueError as error:
        if holder:
            raise
        raise SchemaError(f"The offsets of {name!r} are not a vector", _RULE) from error
    checked = checked_offsets(host, child.rows, name, backend)
    return backend.adopt(checked) if ops is None else ops.run(type(ops).constant, checked, like)


def _checked_there(ops: Primitives, offsets: Array, child: Column, copy: bool) -> Array | None:
    wide = ops.cast(ops.compact(offsets) if copy else offsets, DType("int64"))
    conditions = (wide[:1] == 0, wide[1:] >= wide[:-1], wide[-1:] == child.rows)
    message = f"The offsets of {child.schema.name!r} are wrong. {_RULE}"
    return wide if ops.holds(ops.concat(conditions), message) else None


def checked_offsets(host: HostArray, values: int, name: str, backend: Backend) -> HostArray:
    """A copy, in the dtype that `backend` wants, so that later writes cannot spoil it."""
    _check_form(name, host.dtype.kind in "iu" and host.size > 0, host)
    check_order(host, name)
    if host[0] != 0 or host[-1] != values:
        raise SchemaError(
            f"The offsets of {name!r} run from {host[0]} to {host[-1]}, "
            f"but there are {values} values",
            _RULE,
        )
    return narrow_offsets(host.astype(np.int64), backend, name)


def _check_form(name: str, is_integer: bool, offsets: Array) -> None:
    if len(offsets.shape) != 1 or not is_integer:
        raise SchemaError(
            f"The offsets of {name!r} are {offsets.dtype} {tuple(offsets.shape)}",
            "Give a vector of integers, one longer than the number of rows. "
            "For a tuple that is a group of arrays, pass nested=True.",
        )
