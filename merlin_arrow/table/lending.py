"""Handing a layout from one framework to another on the same GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import Array, Backend, Primitives
from merlin_arrow.backends.spans import Span
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import ColumnSchema, DType
from merlin_arrow.table.layout import Layout
from merlin_arrow.table.transfer import cast_on_device, refused_copy

_INT64 = np.dtype(np.int64)


class Loan:
    """From `source` to `target` on `device`. `is_read` promises that nothing will be written."""

    def __init__(self, source: Backend, target: Backend, device: str, is_read: bool = False):
        self._source, self._target, self._device = source, target, target.check_device(device)
        self._writes = target.writes_in_place and not is_read

    def layout(self, layout: Layout, schema: ColumnSchema, copy: bool | None) -> Layout:
        name, values, remedy = schema.name, layout.values, self._target.narrowing_remedy
        if not layout.is_opaque:
            stored = self._target.narrowed(schema.dtype.storage)
            held = self._source.dtype_of(values).storage
            if stored != held and copy is False:
                raise refused_copy(name, f"{self._target.name} holds it as {stored}")
            if stored.itemsize < held.itemsize:
                values = cast_on_device(layout, self._source, stored, name, remedy).values
            values = self._widened(self.array(values, name, copy), stored)
        copy = copy or None  # copy=False speaks of the values alone
        return Layout(
            values,
            tuple(self._offsets(level, name, copy) for level in layout.offsets),
            {slot: self.array(mask, name, copy) for slot, mask in layout.validity.items()},
        )

    def _offsets(self, level: Array, name: str, copy: bool | None) -> Array:
        stored = self._target.narrowed(_INT64)
        if stored != _INT64:
            if (most := int(self._source.to_numpy(level[-1:])[0])) > np.iinfo(stored).max:
                raise ConversionError(
                    f"{name!r} has {most:,} values, too many for {stored} offsets",
                    self._target.narrowing_remedy,
                )
            level = self._source.primitives_on(self._device).run(_cast, level, stored)
        return self._widened(self.array(level, name, copy), stored)

    def _widened(self, array: Array, dtype: np.dtype[Any]) -> Array:
        """JAX holds offsets and times in 32 bits."""
        if self._target.dtype_of(array).storage == dtype:
            return array
        return self._target.primitives_on(self._device).run(_cast, array, dtype)

    def array(self, array: Array, name: str, copy: bool | None) -> Array:
        source, target = self._source, self._target
        if 0 in tuple(array.shape):
            return self._by_host(array)
        span = Span.of(source.to_dlpack(array))
        reason = source.why_not_exported(array) or target.why_not_shared(span.outline())
        if self._writes and source.is_immutable(array):
            reason = f"its memory is read-only, and {target.name} writes in place"
        if copy is False and (reason or self._is_astray(span)):
            raise refused_copy(name, reason or f"{source.name} holds it on the host")
        if reason or copy:
            span = Span.of(source.to_dlpack(compacted(array, source)))
        return self._by_host(array) if self._is_astray(span) else target.from_dlpack(span)

    def _is_astray(self, span: Span) -> bool:
        """TensorFlow keeps some of a GPU's tensors on the host."""
        return span.lease.index is None and self._device != "cpu"

    def _by_host(self, array: Array) -> Array:
        with self._target.on(self._device):
            held = self._target.adopt(self._source.to_numpy(array), copy=True)
        return self._target.move(held, self._device, False)


def compacted(array: Array, backend: Backend) -> Array:
    """A contiguous copy, on the same device."""
    return backend.primitives_on(backend.device_of(array)).run(lambda ops: ops.compact(array))


def unshared(layout: Layout, backend: Backend, name: str, copy: bool | None) -> Layout:
    """`layout`, with copies of the arrays that `backend` could write to but must not."""

    def own(array: Array) -> Array:
        if not (backend.writes_in_place and backend.is_immutable(array)):
            return array
        if copy is False and array is layout.values:
            raise refused_copy(name, f"its memory is read-only, and {backend.name} writes in place")
        return compacted(array, backend)

    return layout.map(own)


def _cast(ops: Primitives, array: Array, dtype: np.dtype[Any]) -> Array:
    return ops.cast(array, DType(dtype))
