"""Moving a layout between frameworks by way of a numpy view, and between devices."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from merlin_arrow.backends import NUMPY, Backend, HostArray, Primitives, get_backend
from merlin_arrow.backends.casting import checked_cast, kept_by_cast
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.backends.torch import constant
from merlin_arrow.errors import ConversionError, CopyError
from merlin_arrow.schema import ColumnSchema, DType
from merlin_arrow.table.layout import OWN, Layout

FRAMES = ("arrow", "pyarrow", "pandas", "polars", "cudf")
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|meta)(:\d+)?")
_INT64 = np.dtype(np.int64)


def destination(backend: Any, device: Any) -> tuple[Backend | None, Any]:
    """The arguments of `to`, whose first may be a device. No backend means each column's own."""
    if isinstance(backend, str) and not _DEVICE.fullmatch(backend):
        if backend in FRAMES:
            raise ValueError(
                f"Use to_{backend.removeprefix('py')}(): a table is not held by {backend}."
            )
        return get_backend(backend), device
    if backend is None:
        return None, device
    if device is not None:
        raise TypeError(f"Two devices were given: {backend!r} and {device!r}")
    if isinstance(backend, str):
        return None, backend
    if f"{type(backend).__module__}.{type(backend).__name__}" != "torch.device":
        raise TypeError(f"Give the name of a backend, or a device, not {backend!r}")
    return get_backend("torch"), backend


def to_host(layout: Layout, backend: Backend) -> Layout:
    """Numpy views of `layout`, with 64-bit offsets."""
    if backend is NUMPY:
        return layout
    view = backend.to_numpy
    return layout.map(view, lambda offsets: view(offsets).astype(_INT64, copy=False))


def from_host(layout: Layout, backend: Backend, name: str, copy: bool | None = None) -> Layout:
    """`layout`, whose values have a dtype that `backend` holds, in that framework."""
    values = layout.values
    if not layout.is_opaque:
        try:
            values = backend.adopt(values, copy)
        except CopyError as error:
            raise refused_copy(name, error.args[0]) from None
    copy = copy or None  # copy=False speaks of the values alone
    return Layout(
        values,
        tuple(backend.adopt(narrow_offsets(x, backend, name), copy) for x in layout.offsets),
        {slot: backend.adopt(mask, copy) for slot, mask in layout.validity.items()},
    )


def on_device(layout: Layout, backend: Backend, device: str, no_wait: bool = False) -> Layout:
    return layout.map(lambda array: backend.move(array, device, no_wait))


def beside(like: Layout, host: Layout, backend: Backend, name: str) -> Layout:
    """`from_host`, on the device of `like`."""
    first = next(like.arrays(), None)
    if first is None or not backend.has_cuda:
        return from_host(host, backend, name)
    device = backend.device_of(first)
    if device == backend.default_device() or not _DEVICE.fullmatch(device):
        return from_host(host, backend, name)
    with backend.on(device):
        return on_device(from_host(host, backend, name), backend, device)


def compute(
    backend: Backend, name: str, operation: Callable[..., Layout], *layouts: Layout
) -> Layout:
    """`operation(primitives, *layouts)`, inside the framework or else through numpy."""
    arrays = [array for layout in layouts for array in layout.arrays()]
    ops = backend.primitives(arrays) if arrays else HOST
    if ops is not None:
        return operation(ops, *layouts) if ops.scope is None else ops.run(operation, *layouts)
    return from_host(operation(HOST, *(to_host(x, backend) for x in layouts)), backend, name)


def copied(layout: Layout, backend: Backend, name: str) -> Layout:
    """`layout` in new memory of the same framework, with its gradients."""
    ops = backend.primitives(layout.arrays())
    if ops:
        return ops.run(lambda _: layout.map(ops.copy))
    return from_host(to_host(layout, backend), backend, name, True)


def refused_copy(name: str, reason: str) -> CopyError:
    return CopyError(
        f"{name!r} cannot be shared: {reason}", "Leave out copy=False to allow one copy."
    )


def narrow_offsets(offsets: HostArray, backend: Backend, name: str) -> HostArray:
    dtype = backend.narrowed(_INT64)
    if dtype == _INT64:
        return offsets
    if (most := offsets[..., -1].max()) > np.iinfo(dtype).max:
        raise ConversionError(
            f"{name!r} has {most:,} values, too many for {backend.name}'s {dtype} offsets",
            backend.narrowing_remedy,
        )
    return offsets.astype(dtype)


def narrowed_schema(schema: ColumnSchema, backend: Backend) -> ColumnSchema:
    """`schema` with the dtype that its values have in `backend`. Times keep their unit."""
    dtype = schema.dtype
    if not backend.narrows or dtype.is_opaque or dtype.kind == "temporal":
        return schema
    stored = _narrowed(backend.name, dtype.name)
    return schema if stored == dtype.name else schema.with_dtype(stored)


@constant
def _narrowed(backend: str, dtype: str) -> str:
    wide = DType(dtype).storage
    stored = Backend.registered[backend].narrowed(wide)
    return dtype if stored is wide else str(stored.name)


def cast_values(
    layout: Layout, dtype: np.dtype[np.generic], name: str, remedy: str, exact: bool = False
) -> Layout:
    """A host layout with its values as `dtype`. Raises `ConversionError` if one would be lost."""
    values = layout.values
    if values.dtype == dtype:
        return layout
    if (present := _present_values(layout)) is not None:
        values = np.where(present, values, np.zeros((), values.dtype))
    cast, lost = checked_cast(values, dtype, exact)
    if lost is not None:
        raise ConversionError(
            f"{name!r} holds {values.flat[lost]}, which {DType(dtype)} cannot",
            remedy,
            row=layout.row_of(lost),
        )
    return layout._replace(values=cast)


def cast_on_device(
    layout: Layout,
    backend: Backend,
    dtype: np.dtype[Any],
    name: str,
    remedy: str,
    exact: bool = False,
) -> Layout:
    """`cast_values` inside the framework. The host sees the values only to say which is lost."""
    values, present = layout.values, _present_values(layout)
    old, new = backend.dtype_of(values), DType(dtype)

    def cast(ops: Primitives) -> Layout:
        result = ops.cast(values, new)
        kept = kept_by_cast(ops, values, result, old, new, exact)
        if kept is None or ops.holds(kept if present is None else kept | ~present, name):
            return layout._replace(values=result)
        host = cast_values(to_host(layout, backend), dtype, name, remedy, exact)
        return beside(layout, host, backend, name)

    return backend.primitives_on(backend.device_of(values)).run(cast)


def _present_values(layout: Layout) -> Any:
    return layout.validity.get((len(layout.offsets) + len(layout.values.shape) - 1, OWN))
