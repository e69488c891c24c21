"""Ragged lists as lists of one length."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import Array, HostArray, Primitives
from merlin_arrow.backends.primitives import Placement
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import ColumnSchema, Dimension, DType, Schema
from merlin_arrow.table import layout as layouts
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import OWN, REAL, Layout
from merlin_arrow.table.nulls import blank_value, fill_value

Length = int | None
Lengths = Length | Mapping[str, Length | tuple[Length, ...]]
Side = Literal["right", "left"]
Truncate = Literal["keep_first", "keep_last"] | None

_REMEDY = 'Pass truncate="keep_first" or "keep_last", or pad to a greater length.'


class _Rule(NamedTuple):
    name: str
    fill: Any
    at_end: bool
    truncate: Truncate


def pad_columns(
    columns: Mapping[str, Column],
    schema: Schema,
    lengths: Lengths,
    value: Any,
    side: Side,
    truncate: Truncate,
    mask: bool,
) -> Iterator[Column]:
    if side not in ("right", "left"):
        raise ValueError(f"side must be 'right' or 'left', not {side!r}")
    if truncate not in (None, "keep_first", "keep_last"):
        raise ValueError(f"truncate must be 'keep_first', 'keep_last' or None, not {truncate!r}")
    if isinstance(lengths, Mapping):
        wanted = schema.by_column(lengths)
    else:
        wanted = {column.name: lengths for column in schema if column.is_ragged}
    values = schema.by_column(value) if isinstance(value, Mapping) else dict.fromkeys(wanted, value)
    for name, column in columns.items():
        if name not in wanted:
            yield column
            continue
        sizes, given = _sizes(column.schema, wanted[name]), values.get(name, 0)
        if column.schema.dtype.kind == "null":  # lists that are all empty take the padding's type
            column = column.conformed(ColumnSchema.plain(name, np.asarray(given).dtype))
        is_default = type(given) is int and given == 0
        fill = (
            blank_value(column.schema, column.framework)
            if is_default
            else fill_value(column.schema, column.framework, given)
        )
        padded = _padded(column, sizes, _Rule(name, fill, side == "left", truncate))
        yield padded
        if mask:
            yield _mask_column(padded, sizes)


def _sizes(schema: ColumnSchema, given: Length | Sequence[Length]) -> list[int]:
    asked = list(given) if isinstance(given, Sequence) else [given]
    dims = schema.shape.dims[1:]
    if not 0 < len(asked) <= len(dims):
        raise SchemaError(
            f"{schema.name!r} has the shape {schema.shape.as_tuple}, "
            f"so it cannot be padded to {given}"
        )
    sizes = []
    for size, dim in zip(asked, dims, strict=False):
        size = dim.max if size is None else size
        if size is None:
            raise SchemaError(
                f"The shape of {schema.name!r} sets no greatest length",
                "Give the length to pad to.",
            )
        if isinstance(size, bool) or operator.index(size) < 0:
            raise ValueError(f"{schema.name!r} cannot be padded to {size!r}")
        sizes.append(operator.index(size))
    return sizes


def _padded(column: Column, sizes: list[int], rule: _Rule) -> Column:
    dims = column.schema.shape.dims[1:]
    schema = column.schema.with_shape((None, *sizes, *dims[len(sizes) :]))

    def pad(ops: Primitives, layout: Layout) -> Layout:
        return _pad(ops, layout, dims, schema.shape.dims[1:], len(sizes), rule, ())

    return column.apply(pad).described(schema)


def _pad(
    ops: Primitives,
    layout: Layout,
    old: Sequence[Dimension],
    new: Sequence[Dimension],
    levels: int,
    rule: _Rule,
    above: tuple[Array, ...],
) -> Layout:
    rows, size, masks = layout.rows(ops), new[0].min, layout.row_masks()
    offsets = layouts.outer_offsets(ops, layout)
    child = layouts.items(ops, layout)
    if levels > 1:
        child = _pad(ops, child, old[1:], new[1:], levels - 1, rule, (*above, offsets))

    starts, counts = offsets[:-1], offsets[1:] - offsets[:-1]
    if old[0].is_fixed and (0, OWN) in masks:
        counts = ops.choose(masks[0, OWN], counts, 0)
    if (0, REAL) in child.validity:
        starts, counts = _real_runs(ops, child.validity[0, REAL], offsets)
    if old[0].max is None or old[0].max > size:
        if rule.truncate:
            lengths, counts = counts, ops.minimum(counts, size)
            starts = starts + lengths - counts if rule.truncate == "keep_last" else starts
        elif not ops.holds(
            counts <= size, f"{rule.name!r} has a list longer than {size}. {_REMEDY}"
        ):
            raise _overflow(ops.to_host(counts), size, rule.name, list(map(ops.to_host, above)))
    runs = Placement(starts, counts, rule.at_end)

    real = ops.covered(runs, size)
    if child.offsets or child.is_opaque:
        blank = _blank(ops, child, new[1:], 1, rule.fill, offsets)
        sources = ops.sources(runs, size, child.rows(ops))
        child = layouts.take_rows(ops, layouts.concat_rows(ops, child, blank), sources)
        padded, real = layouts.fixed(ops, child, rows, size, {}), ops.reshape(real, (-1,))
    else:
        inner = {
            (depth + 1, kind): ops.padded(flags, runs, size, True)
            for (depth, kind), flags in child.validity.items()
        }
        padded = Layout(ops.padded(child.values, runs, size, rule.fill), (), inner)
    kept = {(0, REAL): masks[0, REAL]} if (0, REAL) in masks else {}
    return padded._replace(validity=padded.validity | kept | {(1, REAL): real})


def _real_runs(ops: Primitives, real: Array, offsets: Array) -> tuple[Array, Array]:
    """The start and length of the items in lists that were padded before, on one side."""
    before = ops.offsets(ops.cast(real, DType("int64")))
    starts, ends = offsets[:-1], offsets[1:]
    counts = ops.take(before, ends) - ops.take(before, starts)
    leads = ops.take(before, ops.minimum(starts + 1, ops.length(real))) > ops.take(before, starts)
    return ops.choose(leads, starts, ends - counts), counts


def _overflow(lengths: HostArray, size: int, name: str, above: list[HostArray]) -> SchemaError:
    at = int((lengths > size).argmax())
    return SchemaError(
        f"{name!r} has a list of {lengths[at]}, which is longer than {size}",
        _REMEDY,
        row=layouts.row_above(above, at),
    )


def _blank(
    ops: Primitives, like: Layout, dims: Sequence[Dimension], rows: int, fill: Any, beside: Array
) -> Layout:
    """`rows` rows of padding: `fill` in fixed lists, and nothing in ragged ones."""
    if like.offsets:
        size = dims[0].min if dims[0].is_fixed else 0
        child = _blank(ops, layouts.items(ops, like), dims[1:], rows * size, fill, beside)
        return layouts.ragged(child, ops.arange(rows + 1, beside) * size, {})
    if like.is_opaque:
        return Layout(pa.repeat(fill, rows))
    return Layout(ops.full((rows, *like.values.shape[1:]), fill, like.values))


def _mask_column(padded: Column, sizes: list[int]) -> Column:
    """True at the places of the padded axes that hold an item which is not null."""

    def flags(ops: Primitives, layout: Layout) -> Layout:
        real = layouts.real_values(ops, layout, len(sizes))
        return Layout(ops.reshape(real, (layout.rows(ops), *sizes)))

    schema = ColumnSchema.plain(f"{padded.schema.name}__mask", "bool", tuple(sizes))
    parents = padded.schema.parents
    if parents and parents[-1].depth <= len(sizes):
        last = parents[-1]._replace(field=f"{parents[-1].field}__mask")
        schema = schema.evolve(parents=(*parents[:-1], last), root_kind=padded.schema.root_kind)
    return padded.apply(flags).described(schema)
