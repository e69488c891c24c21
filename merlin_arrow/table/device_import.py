"""Arrow arrays on a GPU as normalised layouts of CuPy arrays.

The host reads the structs, and never a buffer. What it needs of offsets it asks CuPy for.
"""

from __future__ import annotations

import ctypes
from copy import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import Array, Primitives, cuda, get_backend, spans
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.schema import DType
from merlin_arrow.schema.arrow import RAGGED_TYPES
from merlin_arrow.table.arrow_import import Leaf, copies, import_array, in_record
from merlin_arrow.table.c_device import ArrowArray, opened
from merlin_arrow.table.layout import OWN, Layout, concat_rows, fixed, null_row, ragged, take_rows

_INT64 = DType("int64")
_TEXT = {pa.string(): "int32", pa.binary(): "int32"}
_TEXT |= {pa.large_string(): "int64", pa.large_binary(): "int64"}


def received(name: str, producer: Any) -> tuple[pa.Field, pa.Array | DeviceArray]:
    """What a producer's `__arrow_c_device_array__` gives, once it is ready to be read."""
    schema, capsule = producer.__arrow_c_device_array__()
    field = pa.field(SimpleNamespace(__arrow_c_schema__=lambda: schema))
    field = field.with_name(name).with_nullable(True)
    struct = opened(capsule)
    kind, index = struct.device_type, max(struct.device_id, 0)
    if kind not in (spans.CPU, spans.CUDA, spans.CUDA_HOST, spans.CUDA_MANAGED):
        raise ConversionError(
            f"{name!r} is on a device of Arrow's type {kind}", "Move it to the CPU or to CUDA."
        )
    if not struct.array.release:
        raise ConversionError(f"{name!r} is an Arrow array that was released")
    if kind != spans.CPU and struct.sync_event:
        cuda.wait_for(struct.sync_event[0], index)
    if kind in spans.ON_GPU:
        get_backend("cupy").check_device(f"cuda:{index}")
        lease = spans.Lease((capsule, producer), index)
        field = _numbered(field)
        return field, DeviceArray(field.type, struct.array, lease)
    struct.device_type, struct.device_id = spans.CPU, -1
    struct.sync_event = ctypes.POINTER(ctypes.c_void_p)()
    capsules = field.__arrow_c_schema__(), capsule
    return field, pa.array(SimpleNamespace(__arrow_c_device_array__=lambda *_, **__: capsules))


def _numbered(field: pa.Field) -> pa.Field:
    """`field`, with positions for the names that pylibcudf leaves out of tables and structs."""
    kind = field.type
    if pa.types.is_struct(kind):
        named = (x.with_name(x.name or str(number)) for number, x in enumerate(kind))
        return field.with_type(pa.struct(list(map(_numbered, named))))
    return field.with_type(pa.list_(_numbered(kind.field(0)))) if pa.types.is_list(kind) else field


def _is_in_order(axes: list[int] | None) -> bool:
    return not axes or axes == sorted(axes)


class DeviceArray:
    """`rows` rows of a producer's array, from the position `start` of its buffers."""

    def __init__(self, kind: pa.DataType, struct: ArrowArray, lease: spans.Lease) -> None:
        self.type, self.struct, self.lease = kind, struct, lease
        self.start, self.rows = struct.offset, struct.length
        self.above: Array | None = None
        """False where the record or fixed list around a row is null."""
        self.dictionary: DeviceArray | None = None
        if isinstance(kind, pa.DictionaryType):
            self.dictionary = DeviceArray(kind.value_type, struct.dictionary[0], lease)

    @property
    def _ops(self) -> Primitives:
        return get_backend("cupy").primitives_on(f"cuda:{self.lease.index}")

    def leaves(self, name: str) -> list[Leaf]:
        """As `import_array`."""
        return self._ops.run(self._leaves, name)

    def flatten(self) -> list[DeviceArray]:
        """A struct's fields, which are null where it is."""
        return self._fields(self._ops.run(self._present))

    def _fields(self, present: Array | None) -> list[DeviceArray]:
        return [
            self._child(number, field.type, self.start, self.rows, present)
            for number, field in enumerate(self.type)
        ]

    def _child(
        self, number: int, kind: pa.DataType, start: int, rows: int, above: Array | None = None
    ) -> DeviceArray:
        if number >= self.struct.n_children:
            raise ConversionError(f"An Arrow array of the type {self.type} lacks a child")
        child = DeviceArray(kind, self.struct.children[number][0], self.lease)
        if rows and not 0 <= start <= child.rows - rows:
            raise SchemaError(
                f"An Arrow array needs the items {start} to {start + rows}, of {child.rows}"
            )
        child.start, child.rows, child.above = child.start + start, rows, above
        return child

    def _buffer(self, ops: Primitives, number: int, dtype: Any, start: int, count: int) -> Array:
        dtype = np.dtype(dtype)
        if not count:  # the buffer may be absent
            return ops.xp.empty(0, dtype)
        if number >= self.struct.n_buffers or not (address := self.struct.buffers[number]):
            raise ConversionError(f"An Arrow array of the type {self.type} lacks a buffer")
        span = spans.Span(self.lease, address + start * dtype.itemsize, (count,), dtype)
        return get_backend("cupy").from_dlpack(span.protect())

    def _bits(self, ops: Primitives, number: int) -> Array:
        if not self.rows:
            return ops.xp.empty(0, np.bool_)
        skip = self.start % 8
        packed = self._buffer(ops, number, np.uint8, self.start // 8, (skip + self.rows + 7) // 8)
        return ops.xp.unpackbits(packed, bitorder="little")[skip : skip + self.rows].view(np.bool_)

    def _present(self, ops: Primitives) -> Array | None:
        struct = self.struct  # whose null count is -1 if it is not known
        if not (self.rows and struct.null_count and struct.n_buffers and struct.buffers[0]):
            return self.above
        return self._bits(ops, 0) if self.above is None else self._bits(ops, 0) & self.above

    def _leaves(self, ops: Primitives, name: str) -> list[Leaf]:
        kind = self.type
        if isinstance(kind, pa.FixedShapeTensorType) and _is_in_order(kind.permutation):
            return self._fixed(ops, kind.value_type, kind.shape, name)
        if isinstance(kind, pa.FixedSizeListType):
            return self._fixed(ops, kind.value_type, [kind.list_size], name)
        if isinstance(kind, pa.FixedShapeTensorType | pa.RunEndEncodedType) or kind in (
            pa.string_view(),
            pa.binary_view(),
        ):
            raise ConversionError(
                f"{name!r} is {kind}, which is not read on a GPU", "Give it in a plain layout."
            )
        if isinstance(kind, pa.BaseExtensionType):
            storage = copy(self)
            storage.type = kind.storage_type
            return storage._leaves(ops, name)
        present = self._present(ops)
        masks = {} if present is None else {(0, OWN): present}
        if self.dictionary is not None:
            return self._decoded(ops, self.dictionary, present, name)
        if isinstance(kind, pa.StructType):
            fields = (field._leaves(ops, name) for field in self._fields(present))
            return [in_record(leaf, present) for leaves in fields for leaf in leaves]
        if isinstance(kind, (*RAGGED_TYPES, pa.MapType)):
            offsets, leaves = self._lists(ops, present, name)
            return [leaf._replace(layout=ragged(leaf.layout, offsets, masks)) for leaf in leaves]
        if DType(kind).is_opaque:
            return import_array(self._downloaded(ops, present, name), name)
        if pa.types.is_boolean(kind):
            return [Leaf(Layout(self._bits(ops, 1), (), masks), "Arrow packs booleans into bits")]
        values = self._buffer(ops, 1, DType(kind).storage, self.start, self.rows)
        return [Leaf(Layout(values, (), masks))]

    def _fixed(self, ops: Primitives, item: pa.DataType, shape: list[int], name: str) -> list[Leaf]:
        present, counts = self._present(ops), np.cumprod([1, *shape]).tolist()
        spread = [None if present is None else ops.xp.repeat(present, n) for n in counts]
        child = self._child(0, item, self.start * counts[-1], self.rows * counts[-1], spread[-1])
        leaves = child._leaves(ops, name)
        for size, count, mask in reversed(list(zip(shape, counts, spread, strict=False))):
            masks = {} if mask is None else {(0, OWN): mask}
            rows = self.rows * count
            leaves = [x._replace(layout=fixed(ops, x.layout, rows, size, masks)) for x in leaves]
        return leaves

    def _bounds(self, ops: Primitives, width: str, name: str) -> Array:
        bounds = ops.cast(self._buffer(ops, 1, width, self.start, self.rows + 1), _INT64)
        if not ops.holds((bounds[1:] >= bounds[:-1]) & (bounds[:-1] >= 0), ""):
            raise SchemaError(f"The offsets of {name!r} fall", "Offsets must never decrease.")
        return bounds

    def _lists(self, ops: Primitives, present: Array | None, name: str) -> tuple[Array, list[Leaf]]:
        kind, item = self.type, self.type.field(0).type
        if not self.rows:
            return ops.xp.zeros(1, np.int64), self._child(0, item, 0, 0)._leaves(ops, name)
        width = "int64" if isinstance(kind, pa.LargeListType | pa.LargeListViewType) else "int32"
        is_view = isinstance(kind, pa.ListViewType | pa.LargeListViewType)
        if is_view:
            starts, lengths = (
                ops.cast(self._buffer(ops, n, width, self.start, self.rows), _INT64) for n in (1, 2)
            )
            if not ops.holds(lengths >= 0, ""):
                raise SchemaError(f"{name!r} has a list of negative length")
        else:
            bounds = self._bounds(ops, width, name)
            starts, lengths = bounds[:-1], bounds[1:] - bounds[:-1]
        first, last = int(starts.min()), int((starts + lengths).max())
        leaves = self._child(0, item, first, last - first)._leaves(ops, name)
        offsets = ops.offsets(lengths if present is None else lengths * present)
        if is_view or int(offsets[-1]) != last - first:  # a null list must span nothing
            places = ops.runs(starts - first, offsets)
            leaves = [x._replace(layout=take_rows(ops, x.layout, places)) for x in leaves]
            leaves = copies(leaves, "its lists are not back to back")
        return offsets, leaves

    def _decoded(
        self, ops: Primitives, dictionary: DeviceArray, present: Array | None, name: str
    ) -> list[Leaf]:
        width = DType(self.type.index_type).storage
        codes = ops.cast(self._buffer(ops, 1, width, self.start, self.rows), _INT64)
        is_known = (codes >= 0) & (codes < dictionary.rows)
        if not ops.holds(is_known if present is None else is_known | ~present, ""):
            raise SchemaError(f"{name!r} has a code that is not in its dictionary")
        leaves = dictionary._leaves(ops, name)
        if present is not None:
            codes = ops.choose(present, codes, dictionary.rows)
            leaves = [
                x._replace(layout=concat_rows(ops, x.layout, null_row(ops, x.layout, codes)))
                for x in leaves
            ]
        taken = [x._replace(layout=take_rows(ops, x.layout, codes)) for x in leaves]
        return copies(taken, "Arrow holds it encoded")

    def _downloaded(self, ops: Primitives, present: Array | None, name: str) -> pa.Array:
        """Strings, binary and decimals, which a table keeps on the host."""
        kind, rows = self.type, self.rows
        if not rows or pa.types.is_null(kind):
            return pa.nulls(rows, kind)
        if kind in _TEXT:
            bounds = ops.to_host(self._bounds(ops, _TEXT[kind], name))
            first, size = int(bounds[0]), int(bounds[-1] - bounds[0])
            data = ops.to_host(self._buffer(ops, 2, np.uint8, first, size))
            parts = [(bounds - first).astype(_TEXT[kind]), data]
        else:
            width = kind.byte_width
            parts = [ops.to_host(self._buffer(ops, 1, np.uint8, self.start * width, rows * width))]
        bits = None if present is None else np.packbits(ops.to_host(present), bitorder="little")
        buffers = [None if part is None else pa.py_buffer(part) for part in (bits, *parts)]
        return pa.Array.from_buffers(kind, rows, buffers)
