"""`column` and `table`: data as people have it, checked once and wrapped."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import NUMPY, Backend, HostArray, backend_of
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.schema import ColumnSchema, DType, Parent, Schema
from merlin_arrow.schema.arrow import infer_columns
from merlin_arrow.table.arrow_import import check_offsets, import_array
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import Layout, concat_rows, ragged
from merlin_arrow.table.table import Record, Table
from merlin_arrow.table.transfer import narrow_offsets


def column(values: Any, offsets: Any = None, *, name: str = "column") -> Column:
    """A column from a framework's array, Arrow data or a list of rows. Arrays are shared.

    With `offsets`, row i is `values[offsets[i]:offsets[i + 1]]`. Offsets that decrease, or do
    not cover the values exactly, raise `SchemaError`.

    >>> column(np.arange(3), [0, 2, 3]).to_pylist()
    [[0, 1], [2]]
    """
    leaves = _leaves(name, values if offsets is None else (values, offsets))
    return Record(name, Table(leaves)) if leaves[0].schema.parents else leaves[0]


def table(data: Any, schema: Schema | None = None) -> Table:
    """A table from a dict of columns, or from anything that produces Arrow record batches.

    In a dict, a list is rows, a tuple is (values, offsets), and a dict is a group of fields.
    Memory is shared where it can be.
    `schema` adds tags and properties to the columns it names, and checks and applies their
    dtypes and shapes.

    >>> table({"id": np.arange(2), "tags": [["a"], []]}).to_pylist()
    [{'id': 0, 'tags': ['a']}, {'id': 1, 'tags': []}]
    """
    if isinstance(data, Table):
        made = data
    elif isinstance(data, Mapping):
        made = Table(leaf for name, value in data.items() for leaf in _leaves(name, value))
    else:
        frame = _arrow_frame(data)
        fields = zip(frame.schema, frame.columns, strict=True)
        made = Table(leaf for field, array in fields for leaf in _from_arrow(field, array))
    if schema is None:
        return made
    declared = {c.name: made[made.schema[c.name].name].conformed(c) for c in schema}
    return Table(declared.get(name, found) for name, found in made.items())


def _arrow_frame(data: Any) -> pa.Table | pa.RecordBatch:
    # Buffers that come through the C interface are read-only, as other libraries' must be.
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data
    if hasattr(data, "__arrow_c_stream__"):
        return pa.RecordBatchReader.from_stream(data).read_all()
    if hasattr(data, "__arrow_c_array__"):
        return pa.record_batch(data)
    raise ConversionError(
        f"A {type(data).__name__} is not a table", "Give a dict of columns, or Arrow data."
    )


def _from_arrow(field: pa.Field, data: pa.Array | pa.ChunkedArray) -> list[Column]:
    """The leaves of an Arrow column. Several chunks are joined, which copies them."""
    schemas = infer_columns(field)
    chunks = [data] if isinstance(data, pa.Array) else [c for c in data.chunks if len(c)]
    imported = [import_array(chunk, field.name) for chunk in chunks or [pa.nulls(0, field.type)]]
    return [
        Column(
            schema,
            concat_rows(HOST, *(leaf.layout for leaf in leaves)),
            copied=None
            if schema.dtype.is_opaque
            else (leaves[0].copied if len(leaves) == 1 else "it is in several chunks"),
        )
        for schema, *leaves in zip(schemas, *imported, strict=True)
    ]


def _leaves(name: str, data: Any) -> list[Column]:
    if isinstance(data, Column):
        return [_renamed(leaf, data.schema.name, name) for leaf in data.leaves()]
    if isinstance(data, tuple):
        if len(data) != 2:
            raise ConversionError(
                f"{name!r} is a tuple of {len(data)}", "Give (values, offsets), or a list of rows."
            )
        return [_with_offsets(leaf, data[1]) for leaf in _leaves(name, data[0])]
    if isinstance(data, Mapping) and data:
        fields = ((key, leaf) for key in data for leaf in _leaves(f"{name}.{key}", data[key]))
        return [_as_field(leaf, str(key)) for key, leaf in fields]
    if isinstance(data, str | bytes | Mapping | Set):
        raise ConversionError(f"{name!r} is {data!r:.40}, not rows", "Give a list or an array.")
    if (backend := backend_of(data)) is not None:
        return _from_array(name, data, backend)
    data = _arrow_array(name, data)
    return _from_arrow(pa.field(name, data.type), data)


def _as_field(leaf: Column, field: str) -> Column:
    schema = leaf.schema.evolve(parents=(Parent(field), *leaf.schema.parents), origin=None)
    return Column(schema, leaf.layout, leaf.framework, leaf.copied)


def _renamed(leaf: Column, old: str, new: str) -> Column:
    name = new + leaf.schema.name[len(old) :]
    schema = leaf.schema.with_name(new) if name == new else leaf.schema.evolve(name=name)
    return Column(schema, leaf.layout, leaf.framework, leaf.copied)


def _from_array(name: str, array: Any, backend: Backend) -> list[Column]:
    shape = tuple(array.shape)
    if not shape:
        raise ConversionError(f"{name!r} is a scalar", "A column needs an axis of rows.")
    if backend is NUMPY and not array.dtype.isnative:
        swapped = _from_array(name, array.astype(array.dtype.newbyteorder("=")), backend)[0]
        return [Column(swapped.schema, swapped.layout, copied="its byte order is not native")]
    if backend is NUMPY:
        if array.dtype.kind in "SUT":
            array = array.astype(object)  # Arrow would end fixed-width text at its first zero
        if array.dtype.kind in "OMm" or np.ma.isMaskedArray(array):
            return _through_arrow(name, array)
        array = np.asarray(array)
    elif backend.dtype_of(array).is_opaque:
        return [leaf.to(backend.name) for leaf in _through_arrow(name, backend.to_numpy(array))]
    schema = ColumnSchema(name, dtype=DType(array.dtype), dims=(None, *shape[1:]))
    return [Column(schema, Layout(array), backend)]


def _through_arrow(name: str, host: HostArray) -> list[Column]:
    flat = _arrow_array(name, host.ravel())
    for size in reversed(host.shape[1:]):
        flat = pa.FixedSizeListArray.from_arrays(flat, size)
    return _leaves(name, flat)


def _arrow_array(name: str, data: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return data
    try:
        return pa.chunked_array(data) if hasattr(data, "__arrow_c_stream__") else pa.array(data)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ConversionError(f"{name!r} cannot be read as a column: {error}") from error


def _with_offsets(child: Column, offsets: Any) -> Column:
    name, backend, host = child.schema.name, child.framework, np.asarray(offsets)
    if host.ndim != 1 or not host.size or host.dtype.kind not in "iu":
        raise SchemaError(
            f"The offsets of {name!r} are {host.dtype} {host.shape}",
            "Give a vector of integers, one longer than the number of rows.",
        )
    check_offsets(host, len(child), name)
    if host[0] != 0 or host[-1] != len(child):
        raise SchemaError(
            f"The offsets of {name!r} run from {host[0]} to {host[-1]}, "
            f"but there are {len(child)} values",
            "Offsets start at 0 and end at the number of values.",
        )
    adopted = backend.adopt(narrow_offsets(host.astype(np.int64), backend, name))
    schema = child.schema.with_shape((None, None, *child.schema.shape.dims[1:]))
    parents = tuple(parent._replace(depth=parent.depth + 1) for parent in child.schema.parents)
    schema = schema.evolve(parents=parents, origin=None)
    return Column(schema, ragged(child.layout, adopted, {}), backend, child.copied)
