"""Which rows a caller means, by index or by condition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from merlin_arrow.backends import NUMPY, Array, Backend, Primitives, backend_of
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import DType
from merlin_arrow.table.layout import Layout, take_rows
from merlin_arrow.table.transfer import compute


class Indices:
    """Positions that are in range: on the host, or where only their framework sees them."""

    def __init__(self, positions: Array, framework: Backend = NUMPY) -> None:
        self._positions, self._framework = positions, framework

    @classmethod
    def checked(cls, given: Any, rows: Any) -> Indices:
        """Raises `IndexError` for an index outside 0 to `rows` - 1."""
        if isinstance(given, np.ndarray) and np.any(getattr(given, "mask", False)):
            raise TypeError("Indices cannot be masked")
        holder = None if isinstance(given, Sequence) else backend_of(given)
        if holder and (ops := _off_host(holder, given)):
            _check_form(given, holder.dtype_of(given).is_integer)
            if (wide := ops.run(_in_range, given, rows)) is not None:
                return cls(wide, holder)
        host = holder.to_numpy(given) if holder else np.asarray(given)
        _check_form(host, not host.size or host.dtype.kind in "iu")
        if host.size and (host.min() < 0 or host.max() >= rows):
            bad = host.min() if host.min() < 0 else host.max()
            raise IndexError(f"Index {bad} is out of range for {rows} rows")
        return cls(host.astype(np.int64, copy=False))

    @classmethod
    def where(cls, keep: Array, holder: Backend, rows: Any) -> Indices:
        """The positions where the boolean vector `keep` is true."""
        if isinstance(rows, int) and keep.shape[0] not in (None, rows):
            raise SchemaError(f"The condition has {keep.shape[0]:,} rows, and the table {rows:,}")
        if ops := _off_host(holder, keep):
            if not isinstance(fits := ops.length(keep) == rows, bool):
                ops.holds(fits, "The condition and the table differ in their number of rows")
            return cls.checked(ops.run(type(ops).nonzero, keep), rows)
        return cls(np.flatnonzero(holder.to_numpy(keep)))

    def take(self, layout: Layout, backend: Backend, name: str) -> Layout:
        if backend is self._framework is NUMPY:
            return take_rows(HOST, layout, self._positions)
        if backend is self._framework and self._is_beside(layout):
            return compute(backend, name, _take, layout, Layout(self._positions))
        host = self._framework.to_numpy(self._positions)

        def take(ops: Primitives, given: Layout) -> Layout:
            return take_rows(ops, given, ops.constant(host, next(given.arrays(), None)))

        return compute(backend, name, take, layout)

    def _is_beside(self, layout: Layout) -> bool:
        backend, first = self._framework, next(layout.arrays(), None)
        if first is None or backend.is_traced(self._positions):
            return True
        return backend.cuda_index(first) == backend.cuda_index(self._positions)


def _in_range(ops: Primitives, given: Array, rows: Any) -> Array | None:
    wide = ops.cast(given, DType("int64"))
    message = "An index is out of range for the table"
    return wide if ops.holds((wide >= 0) & (wide < rows), message) else None


def _take(ops: Primitives, layout: Layout, positions: Layout) -> Layout:
    return take_rows(ops, layout, positions.values)


def _off_host(holder: Backend, array: Array) -> Primitives | None:
    is_hidden = holder.is_traced(array) or holder.device_of(array) != "cpu"
    return holder.primitives([array]) if is_hidden else None


def _check_form(indices: Array, is_integer: bool) -> None:
    if len(indices.shape) != 1 or not is_integer:
        raise TypeError(
            f"Indices must be a vector of integers, not {indices.dtype} {tuple(indices.shape)}"
        )
