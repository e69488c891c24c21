"""What Arrow types mean as columns."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import starmap

import pyarrow as pa

from merlin_arrow.errors import MOST_LEVELS, SchemaError, too_deep
from merlin_arrow.schema.column import ColumnSchema, Parent
from merlin_arrow.schema.dtype import DType

RAGGED_TYPES = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)


def infer_columns(field: pa.Field) -> list[ColumnSchema]:
    """One schema for each leaf of `field`, depth first."""
    try:
        return [
            leaf.evolve(name=field.name + leaf.name, origin=field)
            for leaf in starmap(_unnamed, _leaves(field.type, (None,), ()))
        ]
    except SchemaError as error:
        error.place = f"column {field.name!r}"
        raise


@lru_cache(maxsize=1024)
def _unnamed(
    dtype: DType, dims: tuple[int | None, ...], parents: tuple[Parent, ...]
) -> ColumnSchema:
    suffix = "".join(f".{parent.field}" for parent in parents)
    return ColumnSchema(suffix, dtype=dtype, dims=dims).evolve(parents=parents)


def decoded(kind: pa.DataType) -> pa.DataType:
    """`kind` without dictionary or run-end encoding, and without extensions other than tensors."""
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return decoded(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.FixedShapeTensorType):
        return decoded(kind.storage_type)
    return kind


def tensor_shape(kind: pa.FixedShapeTensorType) -> list[int]:
    """The logical shape: axis i is the stored axis `permutation[i]`."""
    return [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]


def _leaves(
    kind: pa.DataType, dims: tuple[int | None, ...], parents: tuple[Parent, ...]
) -> Iterator[tuple[DType, tuple[int | None, ...], tuple[Parent, ...]]]:
    if len(dims) + len(parents) > 1 + MOST_LEVELS:
        raise too_deep("The type")
    kind = decoded(kind)
    if isinstance(kind, pa.MapType):
        for name, child in (("key", kind.key_type), ("value", kind.item_type)):
            yield from _leaves(child, (*dims, None), (*parents, Parent(name, len(dims), "map")))
    elif isinstance(kind, RAGGED_TYPES):
        yield from _leaves(kind.value_type, (*dims, None), parents)
    elif isinstance(kind, pa.FixedSizeListType):
        yield from _leaves(kind.value_type, (*dims, kind.list_size), parents)
    elif isinstance(kind, pa.FixedShapeTensorType):
        yield from _leaves(kind.value_type, (*dims, *tensor_shape(kind)), parents)
    elif isinstance(kind, pa.StructType) and kind.num_fields:
        for child in kind:
            yield from _leaves(child.type, dims, (*parents, Parent(child.name, len(dims) - 1)))
    else:
        yield DType(kind), dims, parents


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """A type that holds the values of both, or None if they really differ.

    Nullability, field order, offset width and encoding make no difference. Nor does the null
    type, which writers give to a column that happens to have no values.
    """
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    a, b = decoded(a), decoded(b)
    if isinstance(a, pa.MapType) or isinstance(b, pa.MapType):
        if a.id != b.id:
            return None
        key, item = common_type(a.key_type, b.key_type), common_type(a.item_type, b.item_type)
        return None if key is None or item is None else pa.map_(key, item)
    if isinstance(a, RAGGED_TYPES) and isinstance(b, RAGGED_TYPES):
        item = common_type(a.value_type, b.value_type)
        return None if item is None else pa.large_list(item)
    if isinstance(a, pa.FixedSizeListType) and a.id == b.id and a.list_size == b.list_size:
        item = common_type(a.value_type, b.value_type)
        return None if item is None else pa.list_(item, a.list_size)
    if isinstance(a, pa.StructType) and a.id == b.id and sorted(a.names) == sorted(b.names):
        fields = {child.name: common_type(child.type, b.field(child.name).type) for child in a}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    if any(kind.num_fields or isinstance(kind, pa.BaseExtensionType) for kind in (a, b)):
        return None
    return DType(a).arrow if DType(a) == DType(b) else None
