"""Columns on a GPU as an Arrow device array. The host reads none of its buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import Array, Primitives, cuda, get_backend, spans
from merlin_arrow.backends.base import import_framework
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import ColumnSchema, DType
from merlin_arrow.table import arrow_export
from merlin_arrow.table.arrow_export import INT32_MAX, Descent
from merlin_arrow.table.arrow_import import check_order
from merlin_arrow.table.c_device import opened
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import Layout
from merlin_arrow.table.lending import Loan

# cuDF reads bitmaps in whole blocks of this many bytes.
_PADDING = 64


class Node(NamedTuple):
    """An Arrow array whose buffers are CuPy arrays."""

    type: pa.DataType
    rows: int
    null_count: int
    buffers: Sequence[Array | None]
    children: Sequence[Node] = ()


Exported = tuple[pa.Field, Node]


def _shared_device(columns: Sequence[Column]) -> str:
    """The one device of `columns`. Strings, which are on the host, can go with any."""
    devices = {c.device: c.schema.name for c in columns if list(c.layout.arrays())}
    if len(devices) > 1:
        found = ", ".join(f"{name!r} is on {device}" for device, name in devices.items())
        raise ConversionError(
            f"An Arrow array is on one device, but {found}", "Move the table with .to() first."
        )
    return next(iter(devices), "cpu")


def table_capsules(columns: Sequence[Column]) -> tuple[Any, Any]:
    device = _shared_device(columns)
    return Offer(*_as_struct("", exported(columns, device)), device).__arrow_c_device_array__()


def column_capsules(column: Column) -> tuple[Any, Any]:
    name, leaves, device = column.schema.name, column.leaves(), _shared_device(column.leaves())
    if leaves[0] is column:
        leaves = [column.described(column.schema.evolve(parents=()))]
    parts = exported(leaves, device)
    if parts[0][0].name == name:
        return Offer(*parts[0], device).__arrow_c_device_array__()
    fields = [(field.with_name(field.name[len(name) + 1 :]), node) for field, node in parts]
    return Offer(*_as_struct(name, fields), device).__arrow_c_device_array__()


def exported(columns: Sequence[Column], device: str) -> list[Exported]:
    """The top-level Arrow columns."""
    cupy = get_backend("cupy")

    def in_cupy(column: Column) -> tuple[ColumnSchema, Layout]:
        column.require_no_gradient()
        layout, schema = column.layout, column.schema
        if column.framework is not cupy:
            loan = Loan(column.framework, cupy, device, is_read=True)
            layout = loan.layout(layout, schema, None)
        return schema, layout

    def build(ops: Primitives) -> list[Exported]:
        return list(arrow_export.export_columns(list(map(in_cupy, columns)), ops, _build))

    return cupy.primitives_on(cupy.check_device(device)).run(build)


def _as_struct(name: str, columns: Sequence[Exported]) -> Exported:
    fields, nodes = zip(*columns, strict=True)
    node = Node(pa.struct(fields), nodes[0].rows, 0, [None], nodes)
    return pa.field(name, node.type, nullable=False), node


class Offer(NamedTuple):
    """One of the `exported` columns, for a consumer to take."""

    field: pa.Field
    root: Node
    device: str

    def __arrow_c_device_array__(self, requested_schema: Any = None) -> tuple[Any, Any]:
        """The GPU's work is done when this returns, so there is no `sync_event`."""
        devices = import_framework("nanoarrow.device", "nanoarrow")
        cuda.synchronize(index := cuda.index_in(self.device) or 0)
        host = devices.c_device_array(_unread(self.root, spans.Lease(self.root, index)))
        _, capsule = host.__arrow_c_device_array__()
        struct = opened(capsule)
        struct.device_type, struct.device_id = spans.CUDA, index
        return self.field.__arrow_c_schema__(), capsule


def _unread(node: Node, lease: spans.Lease) -> Any:
    """nanoarrow, unlike pyarrow, can be told not to look. Its release callback is native."""
    buffers = [
        None if x is None or not x.size else pa.foreign_buffer(x.data.ptr, x.nbytes, lease)
        for x in node.buffers
    ]
    children = [_unread(child, lease) for child in node.children]
    return import_framework("nanoarrow").c_array_from_buffers(
        node.type, node.rows, buffers, node.null_count, 0, children, "none", move=True
    )


def _build(leaves: list[Descent], like: pa.DataType | None) -> Node:
    """In the plainest types, with 32-bit offsets where they do: cuDF takes no others."""
    first = arrow_export.agreed(leaves)
    ops, layout, present = first.ops, first.layout, first.present
    rows = layout.rows(ops)
    nulls = 0 if present is None else rows - int(present.sum())
    validity = _packed(ops, present) if nulls else None
    if first.record:
        _, record = _as_struct("", list(arrow_export.fields_of(leaves, None, _build)))
        return record._replace(null_count=nulls, buffers=[validity])
    if first.dim is None:
        if layout.is_opaque:
            return _uploaded(ops, layout.values, first.schema.dtype)
        kind = first.schema.dtype.arrow
        if pa.types.is_boolean(kind):
            return Node(kind, rows, nulls, [validity, _packed(ops, layout.values)])
        values = ops.xp.ascontiguousarray(ops.cast(layout.values, DType(kind)))
        return Node(kind, rows, nulls, [validity, values])
    child = _build([leaf.inside() for leaf in leaves], None)
    if first.dim.is_fixed:
        return Node(pa.list_(child.type, first.dim.min), rows, nulls, [validity], [child])
    offsets = layout.offsets[0]
    if not ops.holds(offsets[1:] >= offsets[:-1], ""):  # the caller can reach them
        check_order(ops.to_host(offsets), first.schema.name)
    kind, is_large = pa.list_(child.type), child.rows > INT32_MAX
    if is_large:
        kind = pa.large_list(child.type)
    elif first.is_map and child.type.names == ["key", "value"]:
        kind = pa.map_(child.type[0].with_nullable(False), child.type[1])
        child = child._replace(type=kind.field(0).type)
    offsets = ops.xp.ascontiguousarray(offsets, np.int64 if is_large else np.int32)
    return Node(kind, rows, nulls, [validity, offsets], [child])


def _packed(ops: Primitives, flags: Array) -> Array:
    bits = ops.xp.zeros(len(flags) + -len(flags) % (8 * _PADDING), np.bool_)
    bits[: len(flags)] = flags
    return ops.xp.packbits(bits, bitorder="little")


def _uploaded(ops: Primitives, values: pa.Array, dtype: DType) -> Node:
    if dtype.kind == "null":
        return Node(values.type, len(values), len(values), [])
    values = pa.concat_arrays([values])  # which is no slice
    small = {"string": pa.string(), "binary": pa.binary()}.get(dtype.name)
    values = arrow_export.flavoured(values, dtype, small)
    buffers = [
        None if buffer is None else np.pad(np.frombuffer(buffer, np.uint8), (0, _PADDING))
        for buffer in values.buffers()
    ]
    on_device = [None if host is None else ops.constant(host, None) for host in buffers]
    return Node(values.type, len(values), values.null_count, on_device)
