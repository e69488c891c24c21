"""Id lists in the layout of TorchRec's KeyedJaggedTensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from merlin_arrow.backends import Primitives
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import DType
from merlin_arrow.table import layout as layouts
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import Layout
from merlin_arrow.table.tensors import common_dtype
from merlin_arrow.table.transfer import narrowed_schema


def keyed_jagged(columns: Sequence[Column]) -> dict[str, Any]:
    """All the ids of the first column, then of the next; and likewise each row's count of them."""
    for column in columns:
        schema = column.schema
        if not schema.dtype.is_integer or len(schema.shape) > 2:
            raise SchemaError(
                f"{schema.name!r} is {schema.dtype} with the shape {schema.shape.as_tuple}",
                "The keyed jagged layout takes integer ids, and lists of them.",
            )
    first = columns[0]
    frameworks = {column.schema.name: column.framework for column in columns}
    wide = common_dtype("the jagged values", [c.schema for c in columns], frameworks.__getitem__)
    dtype = narrowed_schema(first.schema.with_dtype(wide), first.framework).dtype

    def join(ops: Primitives, *parts: Layout) -> Layout:
        values, lengths = zip(*(_ids(ops, part) for part in parts), strict=True)
        alike = [ops.cast(ids, dtype) for ids in values]
        return Layout(ops.concat(alike), (ops.offsets(ops.concat(lengths)),))

    values, [ends], _ = first.apply(join, *columns[1:]).layout
    lengths = (first.framework.primitives([ends]) or HOST).run(lambda _: ends[1:] - ends[:-1])
    return {"keys": list(frameworks), "values": values, "lengths": lengths}


def _ids(ops: Primitives, layout: Layout) -> tuple[Any, Any]:
    """The ids that are present, and how many each row has. Nulls and padding are no ids."""
    if not layout.offsets and len(layout.values.shape) == 1:
        layout = layouts.fixed(ops, layout, layout.rows(ops), 1, {})
    offsets, child = layouts.outer_offsets(ops, layout), layouts.items(ops, layout)
    values = child.values
    if (present := layouts.real_values(ops, child, levels=0)) is not None:
        values = ops.take(values, ops.nonzero(present))
        offsets = ops.take(ops.offsets(ops.cast(present, DType("int64"))), offsets)
    return values, offsets[1:] - offsets[:-1]
