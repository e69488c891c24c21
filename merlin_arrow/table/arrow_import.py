"""Arrow arrays of any layout as normalised host layouts, one for each leaf."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import DType
from merlin_arrow.schema.arrow import RAGGED_TYPES, tensor_shape
from merlin_arrow.table.layout import OWN, Layout, fixed, ragged

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_NUMBERS = {pa.from_numpy_dtype(x).id: np.dtype(np.dtype(x).name) for x in "bhiqBHIQefd"}
_STRING_VIEWS = {pa.string_view().id, pa.binary_view().id}
_STRING_OFFSETS = {pa.string().id: _INT32, pa.binary().id: _INT32}
_STRING_OFFSETS |= {pa.large_string().id: _INT64, pa.large_binary().id: _INT64}


class Leaf(NamedTuple):
    layout: Layout
    copied: str | None = None
    """Why the values are not the Arrow array's own memory, if they are not."""
    records: int = 0


def import_array(array: pa.Array, name: str) -> list[Leaf]:
    """The leaves of `array`, in the order of `infer_columns`. Values are shared if they can be."""
    kind, rows = array.type, len(array)
    if kind.id in _NUMBERS and not array.null_count:
        return [Leaf(Layout(_view(array.buffers()[1], _NUMBERS[kind.id], array.offset, rows)))]
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        _validate(array, name)
        return copies(import_array(_decode(array), name), "Arrow holds it encoded")
    if isinstance(kind, pa.FixedShapeTensorType):
        leaves = import_array(_as_nested_lists(array), name)
        return copies(leaves, "its axes are permuted") if kind.permutation else leaves
    if isinstance(kind, pa.BaseExtensionType):
        return import_array(array.storage, name)
    if not kind.num_fields and (dtype := DType(kind)).is_opaque:
        _check_strings(array, name)
        return [Leaf(Layout(array if kind == dtype.arrow else array.cast(dtype.arrow)))]

    buffers = array.buffers()
    present = _bits(buffers[0], array.offset, rows) if array.null_count else None
    masks = {} if present is None else {(0, OWN): present}
    if isinstance(kind, pa.StructType):
        # flatten() slices the fields, and makes them null where the struct is.
        fields = [leaf for child in array.flatten() for leaf in import_array(child, name)]
        return [in_record(leaf, present) for leaf in fields]
    if isinstance(kind, pa.FixedSizeListType):
        size = kind.list_size
        child = array.values.slice(array.offset * size, rows * size)  # .values ignores the slice
        if present is not None:
            absent = pa.array(np.repeat(~present, size))
            child = pa.StructArray.from_arrays([child], ["item"], mask=absent).flatten()[0]
        return [
            leaf._replace(layout=fixed(HOST, leaf.layout, rows, size, masks))
            for leaf in import_array(child, name)
        ]
    if isinstance(kind, (*RAGGED_TYPES, pa.MapType)):
        offsets, leaves = _lists(array, buffers, present, name)
        return [leaf._replace(layout=ragged(leaf.layout, offsets, masks)) for leaf in leaves]
    if pa.types.is_boolean(kind):
        values = _bits(buffers[1], array.offset, rows)
        return [Leaf(Layout(values, (), masks), "Arrow packs booleans into bits")]
    return [Leaf(Layout(_view(buffers[1], dtype.storage, array.offset, rows), (), masks))]


def _view(buffer: pa.Buffer, dtype: np.dtype[np.generic], start: int, n: int) -> HostArray:
    """Writable exactly when the buffer is mutable. An empty array's buffer may be absent."""
    return np.frombuffer(buffer, dtype, n, start * dtype.itemsize) if n else np.empty(0, dtype)


def _bits(buffer: pa.Buffer, start: int, count: int) -> HostArray:
    skip = start % 8
    packed = _view(buffer, np.dtype(np.uint8), start // 8, count and (skip + count + 7) // 8)
    return np.unpackbits(packed, bitorder="little")[skip : skip + count].view(np.bool_)


def copies(leaves: list[Leaf], reason: str) -> list[Leaf]:
    return [leaf._replace(copied=reason) for leaf in leaves]


def in_record(leaf: Leaf, present: HostArray | None) -> Leaf:
    layout = leaf.layout
    if present is not None:
        layout = layout._replace(validity=layout.validity | {(0, leaf.records): present})
    return Leaf(layout, leaf.copied, leaf.records + 1)


def _decode(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.DictionaryArray):
        values, indices = array.dictionary, array.indices
    else:
        values, rows = array.values, np.arange(array.offset, array.offset + len(array))
        indices = np.searchsorted(array.run_ends.to_numpy(), rows, side="right")
    if not values.type.num_fields and not isinstance(values.type, pa.BaseExtensionType):
        # Views have no take, and repeated strings can outgrow 32-bit offsets.
        values = values.cast(DType(values.type).arrow)
    return values.take(indices)


def _lists(
    array: pa.Array, buffers: list[pa.Buffer | None], present: HostArray | None, name: str
) -> tuple[HostArray, list[Leaf]]:
    kind, rows, child = array.type, len(array), array.values
    if not rows:  # its offsets buffer may be absent, or hold garbage
        return np.zeros(1, _INT64), import_array(child.slice(0, 0), name)
    width = _INT64 if isinstance(kind, pa.LargeListType | pa.LargeListViewType) else _INT32
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        starts, lengths = (_view(b, width, array.offset, rows).astype(_INT64) for b in buffers[1:3])
        _validate(array, name)
    else:
        bounds = _view(buffers[1], width, array.offset, rows + 1).astype(_INT64, copy=False)
        _check_offsets(bounds, len(child), name)
        if present is None:
            first, last = int(bounds[0]), int(bounds[-1])
            leaves = import_array(child.slice(first, last - first), name)
            return bounds - first if first else bounds, leaves
        starts, lengths = bounds[:-1], np.diff(bounds)
    if present is not None:
        lengths = lengths * present
    offsets = HOST.offsets(lengths)
    shifts = (starts - offsets[:-1])[lengths > 0]
    if not len(shifts) or shifts.min() == shifts.max():
        return offsets, import_array(
            child.slice(shifts[0] if len(shifts) else 0, offsets[-1]), name
        )
    if isinstance(kind, pa.MapType):
        array = array.view(pa.list_(child.type))
    _validate(array, name)
    return offsets, copies(import_array(array.flatten(), name), "its lists are not back to back")


def _validate(array: pa.Array, name: str) -> None:
    """Arrow's own kernels trust indices and offsets too."""
    try:
        array.validate(full=True)
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        raise SchemaError(f"{name!r} is not valid Arrow data: {error}") from error


def _check_strings(array: pa.Array, name: str) -> None:
    if array.type.id in _STRING_VIEWS:
        _validate(array, name)
        # That passes over nulls, whose lengths Arrow's cast adds up all the same.
        lengths = _view(array.buffers()[1], _INT32, 4 * array.offset, 4 * len(array))[::4]
        if lengths.min(initial=0) < 0:
            raise SchemaError(f"{name!r} is not valid Arrow data: a string's length is negative")
    elif len(array) and (width := _STRING_OFFSETS.get(array.type.id)):
        _, bounds, text = array.buffers()
        offsets = _view(bounds, width, array.offset, len(array) + 1)
        _check_offsets(offsets, text.size if text else 0, name)


def check_order(offsets: HostArray, name: str) -> None:
    falls = offsets[1:] < offsets[:-1]
    if np.count_nonzero(falls):
        row = int(falls.argmax())
        raise SchemaError(
            f"The offsets of {name!r} fall from {offsets[row]} to {offsets[row + 1]}",
            "Offsets must never decrease.",
            row=row,
        )


def _check_offsets(offsets: HostArray, values: int, name: str) -> None:
    check_order(offsets, name)
    if offsets[0] < 0 or offsets[-1] > values:
        raise SchemaError(
            f"The offsets of {name!r} run from {offsets[0]} to {offsets[-1]}, "
            f"but there are {values} values"
        )


def reorder_tensors(storage: pa.Array, shape: list[int], axes: list[int]) -> pa.Array:
    """Flat tensors of `shape`, each transposed to `axes`."""
    rows, size = len(storage), math.prod(shape)
    within = np.arange(size).reshape(shape).transpose(axes).ravel()
    starts = (np.arange(rows) + storage.offset) * size
    values = storage.values.take((starts[:, None] + within).ravel())
    return fixed_lists(storage.type, values, storage)


def fixed_lists(kind: pa.DataType, values: pa.Array, rows: pa.Array) -> pa.Array:
    """Fixed-size lists over `values`, with the length and the nulls of `rows`."""
    validity = rows.is_valid().buffers()[1] if rows.null_count else None
    return pa.Array.from_buffers(kind, len(rows), [validity], children=[values])


def _as_nested_lists(array: pa.Array) -> pa.Array:
    kind, storage = array.type, array.storage
    if kind.permutation:
        storage = reorder_tensors(storage, kind.shape, kind.permutation)
    shape, rows = tensor_shape(kind), len(storage)
    values = storage.values.slice(storage.offset * math.prod(shape), rows * math.prod(shape))
    for axis in range(len(shape) - 1, 0, -1):
        inner, count = pa.list_(values.type, shape[axis]), rows * math.prod(shape[:axis])
        values = pa.Array.from_buffers(inner, count, [None], children=[values])
    return fixed_lists(pa.list_(values.type, shape[0]), values, storage)
