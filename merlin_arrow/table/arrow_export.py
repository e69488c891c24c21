"""Host layouts as Arrow arrays, with records and the original flavours of type restored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray, Primitives
from merlin_arrow.backends.memory import bitmap
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.schema import ColumnSchema, Dimension, DType, Parent
from merlin_arrow.schema.arrow import RAGGED_TYPES, tensor_shape
from merlin_arrow.schema.formats.arrow_field import annotated
from merlin_arrow.table.arrow_import import check_order, fixed_lists, reorder_tensors
from merlin_arrow.table.layout import OWN, Layout, items

INT32_MAX = 2**31 - 1


class Descent:
    """What is left of a column on the way down from its root."""

    def __init__(
        self, ops: Primitives, schema: ColumnSchema, layout: Layout, depth: int = 0, level: int = 0
    ):
        self.ops = ops
        self.schema, self.layout, self.depth, self.level = schema, layout, depth, level
        parents = schema.parents[level:]
        self.record: Parent | None = parents[0] if parents and parents[0].depth == depth else None
        self.is_map = bool(parents) and parents[0][1:] == (depth + 1, "map")
        self.dim: Dimension | None = next(iter(schema.shape.dims[depth + 1 :]), None)
        self.present = layout.validity.get((0, len(parents) - 1 if self.record else OWN))

    def inside(self) -> Descent:
        if self.record:
            return Descent(self.ops, self.schema, self.layout, self.depth, self.level + 1)
        child = items(self.ops, self.layout)
        return Descent(self.ops, self.schema, child, self.depth + 1, self.level)


Build = Callable[[list[Descent], pa.DataType | None], Any]
"""Makes an array of some leaves, in the flavours of a type. It has a `type` and a `null_count`."""


class _NotOneRecord(Exception):
    """The fields of a record no longer have the same lists or nulls above them."""


def export_columns(
    columns: Sequence[tuple[ColumnSchema, Layout]],
    ops: Primitives = HOST,
    build: Build | None = None,
) -> Iterator[tuple[pa.Field, pa.Array]]:
    """Top-level Arrow columns. Fields that cannot form their record keep their dotted names."""
    roots: dict[str, list[Descent]] = {}
    for schema, layout in columns:
        roots.setdefault(schema.root, []).append(Descent(ops, schema, layout))
    for root, leaves in roots.items():
        origin = leaves[0].schema.origin
        try:
            array = (build or _build)(leaves, None if origin is None else origin.type)
        except _NotOneRecord:
            loose = [(leaf.schema.evolve(parents=(), origin=None), leaf.layout) for leaf in leaves]
            yield from export_columns(loose, ops, build)
        else:
            field = _field(origin, root, array).with_name(root)
            yield annotated(field, [leaf.schema for leaf in leaves]), array


def why_copied(schema: ColumnSchema, layout: Layout) -> str | None:
    """The reason that export has to copy the values of a host layout, if it does."""
    if layout.is_opaque or not layout.values.size:
        return None
    if schema.dtype.kind == "bool":
        return "Arrow packs booleans into bits"
    if layout.values.dtype != schema.dtype.storage or schema.dtype.name == "bfloat16":
        return f"Arrow holds it as {schema.dtype.arrow}"
    flags = layout.values.flags
    return None if flags.c_contiguous and flags.aligned else "Arrow cannot use its strides"


def _field(like: pa.Field | None, name: str, array: pa.Array) -> pa.Field:
    if like is None:
        return pa.field(name, array.type)
    return like.with_type(array.type).with_nullable(like.nullable or array.null_count > 0)


def _build(leaves: list[Descent], like: pa.DataType | None) -> pa.Array:
    if isinstance(like, pa.FixedShapeTensorType):
        return _tensors(_build(leaves, None), like)
    if isinstance(like, pa.BaseExtensionType):
        storage = _build(leaves, like.storage_type)
        return like.wrap_array(storage) if storage.type == like.storage_type else storage
    first = agreed(leaves)
    rows, validity = first.layout.rows(HOST), bitmap(first.present)
    if first.record:
        fields, children = zip(*fields_of(leaves, like, _build), strict=True)
        return pa.Array.from_buffers(pa.struct(fields), rows, [validity], children=children)
    if first.dim is None:
        return _values(first.layout.values, first.schema.dtype, validity, like)

    if first.layout.offsets:  # which the caller can reach, and Arrow trusts
        check_order(first.layout.offsets[0], first.schema.name)
    has_items = isinstance(like, (*RAGGED_TYPES, pa.FixedSizeListType, pa.MapType))
    like_item = like.field(0) if like is not None and has_items else None
    child = _build([leaf.inside() for leaf in leaves], like_item and like_item.type)
    item = _field(like_item, "item", child)
    if first.dim.is_fixed:
        kind = pa.list_(item, first.dim.min)
        return pa.Array.from_buffers(kind, rows, [validity], children=[child])
    kind, arrays = _ragged(first, item, like)
    buffers = [validity, *(pa.py_buffer(np.ascontiguousarray(array)) for array in arrays)]
    if isinstance(kind, pa.MapType):
        child = pa.StructArray.from_arrays(child.flatten(), fields=list(kind.field(0).type))
    return pa.Array.from_buffers(kind, rows, buffers, children=[child])


def agreed(leaves: list[Descent]) -> Descent:
    """The first of `leaves`, if all have the same lists and nulls at this level."""
    if not all(_agree(leaves[0], other) for other in leaves[1:]):
        raise _NotOneRecord
    return leaves[0]


def _agree(a: Descent, b: Descent) -> bool:
    equal = a.ops.xp.array_equal
    masks = [leaf.present for leaf in (a, b) if leaf.present is not None]
    if masks and not (equal(*masks) if len(masks) == 2 else masks[0].all()):
        return False
    if a.record or b.record:
        return bool(a.record and b.record)
    if a.dim is None or b.dim is None or a.dim.is_fixed != b.dim.is_fixed:
        return False
    if a.dim.is_fixed:
        return a.dim == b.dim
    return a.layout.offsets[0] is b.layout.offsets[0] or bool(
        equal(a.layout.offsets[0], b.layout.offsets[0])
    )


def fields_of(
    leaves: list[Descent], like: pa.DataType | None, build: Build
) -> Iterator[tuple[pa.Field, pa.Array]]:
    def name_of(leaf: Descent) -> str:
        return leaf.schema.parents[leaf.level].field

    names = list(dict.fromkeys(map(name_of, leaves)))
    known = {field.name: field for field in like} if isinstance(like, pa.StructType) else {}
    ordered = sorted(leaves, key=lambda leaf: names.index(name_of(leaf)))
    for name, members in groupby(ordered, name_of):
        field = known.get(name)
        child = build([leaf.inside() for leaf in members], field and field.type)
        yield _field(field, name, child), child


def _ragged(
    leaf: Descent, item: pa.Field, like: pa.DataType | None
) -> tuple[pa.DataType, list[HostArray]]:
    offsets = leaf.layout.offsets[0]
    if isinstance(like, pa.LargeListViewType):
        return pa.large_list_view(item), [offsets[:-1], np.diff(offsets)]
    if offsets[-1] > INT32_MAX:
        return pa.large_list(item), [offsets]
    if leaf.is_map and item.type.names == ["key", "value"]:
        key, value = item.type
        keys_sorted = isinstance(like, pa.MapType) and like.keys_sorted
        return pa.map_(key.with_nullable(False), value, keys_sorted), [offsets.astype(np.int32)]
    if isinstance(like, pa.ListType):
        return pa.list_(item), [offsets.astype(np.int32)]
    if isinstance(like, pa.ListViewType):
        return pa.list_view(item), [x.astype(np.int32) for x in (offsets[:-1], np.diff(offsets))]
    return pa.large_list(item), [offsets]


def _values(
    values: HostArray | pa.Array, dtype: DType, validity: pa.Buffer | None, like: pa.DataType | None
) -> pa.Array:
    if isinstance(values, pa.Array):
        return flavoured(values, dtype, like)
    if dtype.kind == "bool":
        data = bitmap(values)
    else:
        stored = np.float32 if dtype.name == "bfloat16" else dtype.storage
        data = pa.py_buffer(np.require(values, stored, ["C", "A"]))
    return pa.Array.from_buffers(dtype.arrow, len(values), [validity, data])


def flavoured(values: pa.Array, dtype: DType, like: pa.DataType | None) -> pa.Array:
    flavours = {
        "string": (pa.string(), pa.string_view()),
        "binary": (pa.binary(), pa.binary_view()),
    }
    fits = like in flavours.get(dtype.name, ()) and values.get_total_buffer_size() <= INT32_MAX
    return values.cast(like) if fits else values


def _tensors(lists: pa.Array, like: pa.FixedShapeTensorType) -> pa.Array:
    shape, values = [], lists
    while isinstance(values, pa.FixedSizeListArray):
        shape.append(values.type.list_size)
        values = values.values
    if shape != tensor_shape(like) or values.type != like.value_type:
        return lists
    storage = fixed_lists(like.storage_type, values, lists)
    if like.permutation:
        storage = reorder_tensors(storage, shape, np.argsort(like.permutation).tolist())
    return like.wrap_array(storage)
