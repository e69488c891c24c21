"""Any value that can be a column, as checked leaf columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import NUMPY, Array, Backend, HostArray, backend_of, get_backend, spans
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import MOST_LEVELS, ConversionError, Error, SchemaError, too_deep
from merlin_arrow.schema import ColumnSchema, Parent
from merlin_arrow.schema.formats.arrow_field import described_columns
from merlin_arrow.table import times
from merlin_arrow.table.arrow_import import import_array
from merlin_arrow.table.column import Column
from merlin_arrow.table.groups import as_offsets, is_arrow_producer, paired
from merlin_arrow.table.layout import OWN, Layout, concat_rows, fixed, ragged
from merlin_arrow.table.offsets import adopted_offsets
from merlin_arrow.table.rows import Cells, Fields, Lists, Records, simplified
from merlin_arrow.table.table import Table
from merlin_arrow.table.transfer import beside

if TYPE_CHECKING:
    from merlin_arrow.table.device_import import DeviceArray

UNWRAPPERS: dict[str, Callable[[Any], Any]] = {}
"""By top-level module: turns that library's frames into dicts, and its series into arrays."""

NUMBERS = frozenset(map(np.dtype, "?bhiqBHIQefd"))

_numpy_schema = lru_cache(maxsize=4096)(ColumnSchema.plain)


def unwrapped(data: Any) -> Any:
    """`data`, or the dict or array that it stands for."""
    for kind in type(data).__mro__:
        if unwrap := UNWRAPPERS.get(kind.__module__.partition(".")[0]):
            return unwrap(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return Fields({name: data[name] for name in data.dtype.names})
    return data


def leaves(name: str, data: Any) -> list[Column]:
    """The column `name`, or the columns `name.field` if `data` holds records."""
    if type(data) is np.ndarray and data.dtype in NUMBERS and data.ndim:
        return [Column(_numpy_schema(name, data.dtype, data.shape[1:]), Layout(data))]
    if isinstance(data, Column):
        return [_renamed(leaf, data.schema.name, name) for leaf in data.leaves()]
    if isinstance(data, Lists):
        return [_in_lists(leaf, data) for leaf in leaves(name, data.items)]
    if isinstance(data, Cells):
        return leaves(name, simplified(name, *data))
    if isinstance(data, Records):
        return _from_records(name, data)
    if isinstance(data, tuple):
        if len(data) != 2:
            raise ConversionError(
                f"{name!r} is a tuple of {len(data)}",
                "Give (values, offsets) or a list of rows, or pass nested=True for a group.",
            )
        return leaves(name, Lists(data[0], as_offsets(data[1])))
    if isinstance(data, list):
        return leaves(name, simplified(name, data))
    if isinstance(data, Mapping):
        return _from_records(name, Records(data))
    if isinstance(data, Table):
        return [_as_field(leaf, name) for leaf in data.columns]
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return from_arrow(pa.field(name, data.type), data)
    if isinstance(data, str | bytes | Set | np.generic | int | float | None):
        raise ConversionError(f"{name!r} is {data!r:.40}, not rows", "Give a list or an array.")
    try:
        plain = unwrapped(data)
        backend = backend_of(data) if plain is data else None
        parts = backend and backend.split_ragged(data)
    except Error as error:
        error.place = error.place or f"column {name!r}"
        raise
    if parts:
        plain, levels = parts
        for level in reversed(levels):
            plain = Lists(plain, level)
    if plain is not data:
        return leaves(name, plain)
    return _from_array(name, data, backend) if backend else _from_protocol(name, data)


def from_arrow(field: pa.Field, data: pa.Array | pa.ChunkedArray | DeviceArray) -> list[Column]:
    """The leaves of an Arrow column. Several chunks are joined, which copies them."""
    schemas, backend = described_columns(field), NUMPY
    if not isinstance(data, pa.Array | pa.ChunkedArray):
        imported, backend = [data.leaves(field.name)], get_backend("cupy")
    else:
        chunks = [data] if isinstance(data, pa.Array) else [c for c in data.chunks if len(c)]
        imported = [import_array(x, field.name) for x in chunks or [pa.nulls(0, field.type)]]
    columns = []
    for (found, stored), *parts in zip(schemas, *imported, strict=True):
        copied = parts[0].copied if len(parts) == 1 else "it is in several chunks"
        layout = concat_rows(HOST, *(part.layout for part in parts))
        column = Column(found, layout, backend, None if found.dtype.is_opaque else copied)
        columns.append(column if stored is found else _as_stored(column, stored))
    return columns


def _as_stored(column: Column, stored: ColumnSchema) -> Column:
    try:
        checked = column.conformed(stored, exact=True)
    except ConversionError:  # it was edited in Arrow, and no longer fits the narrower dtype
        return _as_stored(column, stored.with_dtype(column.schema.dtype))
    return checked.described(stored)


def produced(name: str, data: Any) -> tuple[pa.Field, pa.Array | pa.ChunkedArray | DeviceArray]:
    """What an Arrow producer holds. Its buffers are read-only, as other libraries' must be."""
    try:
        if hasattr(data, "__arrow_c_device_array__"):  # the others would copy it to the host
            from merlin_arrow.table.device_import import received

            return received(name, data)
        if hasattr(data, "__arrow_c_stream__"):
            # Asked first, because reading uses a stream up.
            metadata = pa.field(data).metadata if hasattr(data, "__arrow_c_schema__") else None
            array = pa.chunked_array(data)
        else:
            schema, _ = data.__arrow_c_array__()
            metadata = pa.field(SimpleNamespace(__arrow_c_schema__=lambda: schema)).metadata
            array = pa.array(data)
    except pa.ArrowException as error:
        raise ConversionError(f"{name!r} cannot be read through Arrow: {error}") from error
    return pa.field(name, array.type, metadata=metadata), array


def _from_protocol(name: str, data: Any) -> list[Column]:
    if is_arrow_producer(data):
        return from_arrow(*produced(name, data))
    if hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] in spans.ON_GPU:
        cupy = get_backend("cupy")
        return leaves(name, cupy.from_dlpack(spans.Span.of(data.__dlpack__())))
    if hasattr(data, "__cuda_array_interface__"):
        cupy = get_backend("cupy")
        span = spans.Span.of(cupy.to_dlpack(cupy.lib.asarray(data)))
        _, is_read_only = data.__cuda_array_interface__["data"]
        return leaves(name, cupy.from_dlpack(span.protect() if is_read_only else span))
    if hasattr(data, "__dlpack__"):
        try:
            return leaves(name, np.from_dlpack(data))
        except (BufferError, RuntimeError) as error:
            raise ConversionError(f"{name!r} cannot be read through DLPack: {error}") from error
    if any(hasattr(data, x) for x in ("__array__", "__array_interface__", "itemsize")):
        return leaves(name, np.asanyarray(data))
    if isinstance(data, Iterable) and not hasattr(data, "toarray"):
        return leaves(name, list(data))
    raise ConversionError(
        f"{name!r} is a {type(data).__name__}, not rows", "Give a list or a dense array."
    )


def _from_records(name: str, records: Records) -> list[Column]:
    if not records.fields:
        raise ConversionError(f"{name!r} is a group with no fields", "Leave it out.")
    columns = []
    for key, value in paired(records.fields):
        if key == "":  # a ragged member of a list, as `to_dict` gives it
            columns += leaves(name, value)
            continue
        for leaf in leaves(f"{name}.{key}", value):
            layout, inside = leaf.layout, leaf.schema.parents
            if records.present is not None:
                absent = {(0, len(inside)): _mask_beside(leaf, records.present)}
                layout = layout._replace(validity=layout.validity | absent)
            parents = (Parent(str(key), 0, records.kind), *inside)
            schema = _shallow(leaf.schema.evolve(parents=parents, origin=None))
            columns.append(Column(schema, layout, leaf.framework, leaf.copied))
    return columns


def _shallow(schema: ColumnSchema) -> ColumnSchema:
    if len(schema.shape.dims) + len(schema.parents) > 1 + MOST_LEVELS:
        raise too_deep(f"{schema.name!r:.40}")
    return schema


def _mask_beside(column: Column, present: HostArray) -> Array:
    return beside(column.layout, Layout(present), column.framework, column.schema.name).values


def _as_field(leaf: Column, name: str) -> Column:
    old = leaf.schema
    parents = (Parent(old.root, 0, old.root_kind), *old.parents)
    return leaf.described(
        _shallow(
            old.evolve(name=f"{name}.{old.name}", parents=parents, root_kind="struct", origin=None)
        )
    )


def _renamed(leaf: Column, old: str, new: str) -> Column:
    name = new + leaf.schema.name[len(old) :]
    parents = () if name == new else leaf.schema.parents
    return leaf.described(leaf.schema.evolve(name=name, parents=parents, root_kind="struct"))


def _from_array(name: str, array: Array, backend: Backend) -> list[Column]:
    if backend is NUMPY and array.ndim:
        if not array.dtype.isnative:
            [swapped] = _from_array(name, array.astype(array.dtype.newbyteorder("=")), backend)
            return [Column(swapped.schema, swapped.layout, copied="its byte order is not native")]
        if array.dtype.kind in "SUTOMm" or np.ma.isMaskedArray(array):
            return leaves(name, _through_arrow(name, array))
        array = np.asarray(array)
    column = _dense(name, array, backend)
    if column.schema.dtype.is_opaque:
        if backend.is_traced(array):
            raise ConversionError(
                f"{name!r} holds strings, which a table keeps in Arrow and cannot trace",
                "Keep it outside the table.",
            )
        strings = leaves(name, _through_arrow(name, backend.to_numpy(array), pa.binary()))
        return [leaf.to(backend.name) for leaf in strings]
    return [column]


def _dense(name: str, array: Array, backend: Backend) -> Column:
    shape = array.shape
    if not len(shape):
        raise ConversionError(f"{name!r} is a scalar", "A column needs an axis of rows.")
    try:
        dtype = backend.dtype_of(array)
    except SchemaError as error:
        error.place = f"column {name!r}"
        raise
    inner = tuple(shape[1:])
    if None in inner:
        raise SchemaError(f"{name!r} has the shape {tuple(shape)}", "Only its rows may be unknown.")
    return Column(ColumnSchema.plain(name, dtype, inner), Layout(array), backend)


def _through_arrow(name: str, host: HostArray, empty: pa.DataType | None = None) -> Any:
    flat: Any = host.ravel()
    if host.dtype.kind in "SUTO":
        # As objects, because Arrow would end fixed-width text at its first zero.
        empty = {"S": pa.binary(), "U": pa.string(), "T": pa.string()}.get(host.dtype.kind, empty)
        flat = flat.tolist() if flat.size else pa.array([], empty)
    else:
        try:
            is_time = host.dtype.kind in "Mm"
            flat = (
                times.from_numpy(np.ma.filled(flat, np.full(1, "NaT", flat.dtype)[0]))
                if is_time
                else pa.array(flat)
            )
        except pa.ArrowException as error:
            raise ConversionError(f"{name!r} cannot be read as a column: {error}") from error
    for axis in range(host.ndim - 1, 0, -1):
        flat = Lists(flat, host.shape[axis])
    return flat


def _in_lists(child: Column, lists: Lists) -> Column:
    name, backend, level = child.schema.name, child.framework, lists.level
    masks = {} if lists.present is None else {(0, OWN): _mask_beside(child, lists.present)}
    size = level if isinstance(level, int) else None
    if size == 0:
        raise ConversionError(f"{name!r} has an axis of length 0", "Give it as Arrow data.")
    if size:
        layout = child.apply(lambda ops, x: fixed(ops, x, x.rows(ops) // size, size, masks)).layout
    else:
        layout = ragged(child.layout, adopted_offsets(level, child), masks)
    schema = _shallow(child.schema.in_lists(size))
    return Column(schema, layout, backend, child.copied)
