"""Tables and columns as trees of arrays, so that they pass through compiled functions.

Every buffer is a leaf, offsets included, so new row lengths never force a recompilation that
new array shapes would not. The schema is the static part.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import NUMPY, Backend, get_backend
from merlin_arrow.backends.registry import imported_backend_of
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.schema import ColumnSchema, Parent
from merlin_arrow.table import transfer
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import Layout, Slot
from merlin_arrow.table.table import Record, Table


class _Part(NamedTuple):
    schema: ColumnSchema
    structure: tuple[str, tuple[Parent, ...]]
    """What schemas leave out when they compare."""
    levels: int
    slots: tuple[Slot, ...]


class Structure:
    """All of a table or column but its arrays. No tuple, which frameworks would look inside."""

    def __init__(self, record: str | None, is_table: bool, parts: tuple[_Part, ...]) -> None:
        self.record, self.is_table, self.parts = record, is_table, parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(part.schema.name for part in self.parts))

    def __repr__(self) -> str:
        return repr([(part.schema, *part.slots) for part in self.parts])


def flatten(tree: Table | Column) -> tuple[list[Any], Structure]:
    arrays, parts = [], []
    for column in _columns(tree):
        values, offsets, masks = column.layout
        schema, slots = column.schema, tuple(sorted(masks))
        arrays += [values, *offsets, *[masks[slot] for slot in slots]]
        parts.append(_Part(schema, (schema.root_kind, schema.parents), len(offsets), slots))
    record = tree.schema.name if isinstance(tree, Record) else None
    return arrays, Structure(record, isinstance(tree, Table), tuple(parts))


def flatten_numbers(tree: Table | Column, framework: str) -> tuple[list[Any], Structure]:
    """`flatten` for a framework that turns each leaf into one of its own arrays."""
    for column in _columns(tree):
        name, dtype = column.schema.name, column.schema.dtype
        if column.layout.is_opaque:
            raise ConversionError(
                f"{name!r} is {dtype}, which stays in Arrow and cannot be traced by {framework}",
                "Drop it from the table, or pass to_dict() instead.",
            )
        if framework == "jax" and isinstance(column.values, np.ndarray):
            jax = get_backend("jax")  # which would keep the low 32 bits
            if column.values.dtype.kind in "iuf":
                stored = jax.narrowed(column.values.dtype)
                transfer.cast_values(column.layout, stored, name, jax.narrowing_remedy)
    return flatten(tree)


def flatten_for_tensorflow(tree: Any) -> tuple[Structure, tuple[Any, ...]]:
    arrays, structure = flatten_numbers(tree, "tensorflow")
    return structure, tuple(arrays)


def _columns(tree: Table | Column) -> list[Column]:
    return tree.columns if isinstance(tree, Table) else tree.leaves()


def unflatten(structure: Structure, arrays: Iterable[Any]) -> Table | Column:
    """Checks nothing, because frameworks also call it with placeholders for the arrays."""
    rest, columns = iter(arrays), []
    for schema, _, levels, slots in structure.parts:
        values, *offsets = islice(rest, 1 + levels)
        layout = Layout(values, tuple(offsets), {slot: next(rest) for slot in slots})
        is_opaque = isinstance(values, pa.Array)
        backend = imported_backend_of(next(layout.arrays(), None))
        if backend is NUMPY:  # to which jax.device_get brings 32-bit offsets and times
            layout = layout._replace(offsets=tuple(map(_widened, offsets)))
        if (
            backend is NUMPY
            and schema.dtype.kind == "temporal"
            and schema.dtype.storage == np.int64
        ):
            layout = layout._replace(values=_widened(values))
        if backend and not is_opaque:
            schema = _refreshed(schema, layout, backend)
        columns.append(Column(schema, layout, backend or NUMPY))
    if not structure.is_table and structure.record is None:
        return columns[0]
    table = Table.unchecked(columns)
    return table if structure.record is None else Record(structure.record, table)


def _widened(offsets: Any) -> Any:
    return offsets.astype(np.int64) if getattr(offsets, "dtype", None) == np.int32 else offsets


def _refreshed(schema: ColumnSchema, layout: Layout, backend: Backend) -> ColumnSchema:
    """A function mapped over the leaves may have changed their dtype or their trailing axes."""
    try:
        dtype = backend.dtype_of(layout.values)
    except SchemaError:  # JAX's gradient of an integer
        return schema
    stored = schema.dtype.storage
    # A column that JAX narrowed on the way in is still the same column.
    if dtype.storage not in (stored, backend.narrowed(stored)):
        schema = schema.with_dtype(dtype)
    elif dtype.storage != stored:
        schema = transfer.narrowed_schema(schema, backend)
    above, trailing = 1 + len(layout.offsets), tuple(layout.values.shape[1:])
    if trailing != schema.shape.as_tuple[above:] and all(isinstance(n, int) for n in trailing):
        schema = schema.with_shape((*schema.shape.dims[:above], *trailing))
    return schema


def hide_from_autograph(*public: Any) -> None:
    """Have `tf.function` run these functions and classes' methods as written, not rewrite them.

    It is `tf.autograph.experimental.do_not_convert`, without importing TensorFlow.
    """
    for given in public:
        for member in vars(given).values() if isinstance(given, type) else [given]:
            if isinstance(member, FunctionType):
                vars(member)["autograph_info__"] = None


def _register_jax(jax: Any) -> None:
    for kind in (Table, Column, Record):
        jax.tree_util.register_pytree_node(kind, lambda x: flatten_numbers(x, "jax"), unflatten)


def _register_torch(torch: Any) -> None:
    pytree = torch.utils._pytree

    def with_keys(tree: Table | Column) -> tuple[list[tuple[Any, Any]], Structure]:
        arrays, structure = flatten(tree)
        return [(pytree.SequenceKey(i), array) for i, array in enumerate(arrays)], structure

    def rebuild(arrays: Iterable[Any], structure: Structure) -> Table | Column:
        return unflatten(structure, arrays)

    for kind in (Table, Column, Record):
        pytree.register_pytree_node(kind, flatten, rebuild, flatten_with_keys_fn=with_keys)


_unregistered = {"jax": _register_jax, "torch": _register_torch}


def register_trees() -> None:
    """Tell the frameworks that are imported by now. TensorFlow needs no telling."""
    for name in list(_unregistered):
        if sys.modules.get(name) is not None:
            _register(name, Backend.registered[name].lib)


def _register(name: str, lib: Any) -> None:
    if register := _unregistered.pop(name, None):
        register(lib)


Backend.on_import.append(_register)
