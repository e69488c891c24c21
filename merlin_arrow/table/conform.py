"""Making data match a declared dtype and shape, or saying exactly where it does not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import Array, Backend, Primitives
from merlin_arrow.backends.casting import holds_all
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.backends.torch import constant
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.schema import ColumnSchema, Dimension, DType
from merlin_arrow.table import layout as layouts
from merlin_arrow.table.arrow_export import export_columns
from merlin_arrow.table.arrow_import import import_array
from merlin_arrow.table.layout import OWN, Layout
from merlin_arrow.table.transfer import cast_values, compute, from_host, to_host

_NUMBERS = ("bool", "int", "uint", "float")
_CAST_REMEDY = "Choose a dtype that holds every value."


def declare(found: ColumnSchema, declared: ColumnSchema, first: Layout | None) -> ColumnSchema:
    """`declared`, completed from what the data has: `found`, and the layout `first`."""
    dims = list(declared.shape.dims or found.shape.dims)
    if len(dims) != len(found.shape):
        raise SchemaError(
            f"{found.name!r} is declared with the shape {declared.shape.as_tuple}, "
            f"but the data has {found.shape.as_tuple}"
        )
    for depth, dim in enumerate(dims[1:], 1):
        if dim.is_uniform and not dim.is_fixed:
            dims[depth] = _size_in_data(found, first, depth)
    dtype = found.dtype if declared.dtype.kind == "unknown" else declared.dtype
    merged = found.with_shape((None, *dims[1:])).with_tags(declared.tags)
    return merged.with_dtype(dtype).with_properties(declared.properties)


def _size_in_data(found: ColumnSchema, first: Layout | None, depth: int) -> Dimension:
    if found.shape.dims[depth].is_fixed:
        return found.shape.dims[depth]
    lengths = np.diff(np.asarray(first.offsets[depth - 1])) if first else np.zeros(0)
    if not lengths.any():
        raise SchemaError(
            f"{found.name!r} is declared fixed, but its first rows do not show the size",
            "State the size in dims.",
        )
    return Dimension.of(int(lengths[lengths > 0][0]))


def conform(layout: Layout, backend: Backend, found: ColumnSchema, wanted: ColumnSchema) -> Layout:
    """`layout`, which `found` describes, with the dtype and shape of `wanted`."""
    if found is wanted:
        return layout
    if found.dtype != wanted.dtype:
        layout = _cast(layout, backend, found, wanted.dtype)
    if found.shape.dims[1:] != wanted.shape.dims[1:]:

        def reshape(ops: Primitives, given: Layout) -> Layout:
            return _reshape(ops, given, found.shape.dims[1:], wanted.shape.dims[1:], found.name, ())

        layout = compute(backend, found.name, reshape, layout)
    return layout


def _cast(layout: Layout, backend: Backend, found: ColumnSchema, dtype: DType) -> Layout:
    name = found.name
    if not layout.is_opaque and backend.is_traced(layout.values):
        return _cast_traced(layout, backend, found, dtype)
    host = to_host(layout, backend)
    if found.dtype.kind not in _NUMBERS or dtype.kind not in _NUMBERS:
        host = _cast_in_arrow(host, found, dtype)
    if not dtype.is_opaque:
        host = cast_values(host, dtype.storage, name, _CAST_REMEDY)
        host = cast_values(host, backend.narrowed(dtype.storage), name, backend.narrowing_remedy)
    ops = backend.primitives(layout.arrays())
    if ops not in (None, HOST) and found.dtype.is_float and dtype.is_float:
        return layout._replace(values=ops.cast(layout.values, dtype))  # keeps the gradient
    return from_host(host, backend, name)


def _cast_traced(layout: Layout, backend: Backend, found: ColumnSchema, dtype: DType) -> Layout:
    """Only the casts that need no look at the values, and those between floats."""
    ops, old = backend.primitives([layout.values]), found.dtype
    is_safe = _is_widening(backend.name, old.name, dtype.name)
    if ops is None or not (is_safe or (old.is_float and dtype.is_float)):
        raise ConversionError(
            f"A cast of {found.name!r} from {old} to {dtype} cannot be checked while tracing",
            "Cast it outside the compiled function.",
        )
    values = ops.cast(layout.values, dtype)
    if not is_safe:
        fits = ops.is_finite(values) | ~ops.is_finite(layout.values)
        present = layout.validity.get((len(found.shape) - 1, OWN))
        message = f"{found.name!r} holds a value that {dtype} cannot"
        ops.holds(fits if present is None else fits | ~present, message)
    return layout._replace(values=values)


@constant
def _is_widening(backend: str, source: str, target: str) -> bool:
    old, new = DType(source), DType(target)
    is_number = old.kind in _NUMBERS and new.kind in _NUMBERS
    return is_number and holds_all(Backend.registered[backend].narrowed(new.storage), old.storage)


def _cast_in_arrow(host: Layout, found: ColumnSchema, dtype: DType) -> Layout:
    """Casts to and from times and text, whose rules are Arrow's safe ones."""
    [(_, array)] = export_columns([(found.evolve(parents=(), origin=None), host)])
    kind = dtype.arrow
    for dim in reversed(found.shape.dims[1:]):
        kind = pa.list_(kind, dim.min) if dim.is_fixed else pa.large_list(kind)
    try:
        cast = import_array(array.cast(kind), found.name)[0].layout
    except pa.ArrowException as error:
        raise ConversionError(
            f"{found.name!r} cannot be cast from {found.dtype} to {dtype}: {error}", _CAST_REMEDY
        ) from error
    records = {slot: mask for slot, mask in host.validity.items() if slot[1] != OWN}
    if len(cast.offsets) != len(host.offsets):
        records = {slot: mask for slot, mask in records.items() if slot[0] == 0}
    return cast._replace(validity=cast.validity | records)


def _reshape(
    ops: Primitives,
    layout: Layout,
    was: Sequence[Dimension],
    dims: Sequence[Dimension],
    name: str,
    above: tuple[Array, ...],
) -> Layout:
    if not dims:
        return layout
    dim, rows, masks = dims[0], layout.rows(ops), layout.row_masks()
    child = layouts.items(ops, layout)
    offsets = bounds = layouts.outer_offsets(ops, layout)
    lengths = offsets[1:] - offsets[:-1]
    fits = lengths >= dim.min if dim.max is None else (lengths >= dim.min) & (lengths <= dim.max)
    fits = fits | ~masks[0, OWN] if (0, OWN) in masks else fits
    if not ops.holds(fits, f"{name!r} has a list whose length is not {dim.size}"):
        at = int(np.asarray(fits).argmin())
        raise SchemaError(
            f"{name!r} has a list of {int(lengths[at])} where its shape says {dim.size}",
            "Correct the shape, or pad the column.",
            row=layouts.row_above(list(map(np.asarray, above)), at),
        )
    if (0, OWN) in masks and (dim.is_fixed or was[0].is_fixed):
        # A null spans nothing in a ragged level, and `size` nulls in a fixed one.
        bounds, present = np.asarray(offsets), np.asarray(masks[0, OWN])
        counts = np.full(rows, dim.min) if dim.is_fixed else np.diff(bounds) * present
        new_bounds = HOST.offsets(counts)
        positions = HOST.runs(bounds[:-1], new_bounds)
        positions[np.repeat(~present, counts)] = child.rows(ops)
        padded = layouts.concat_rows(ops, child, _null_row(ops, child, offsets))
        child = layouts.take_rows(ops, padded, ops.constant(positions, offsets))
        bounds, offsets = new_bounds, ops.constant(new_bounds, offsets)
    child = _reshape(ops, child, was[1:], dims[1:], name, (*above, bounds))
    if dim.is_fixed:
        return layouts.fixed(ops, child, rows, dim.min, masks)
    return layouts.ragged(child, offsets, masks)


def _null_row(ops: Primitives, like: Layout, beside: Array) -> Layout:
    def zeros(*shape: int, dtype: type = np.bool_) -> Array:
        return ops.constant(np.zeros(shape, dtype), beside)

    if like.offsets:
        nothing = layouts.slice_rows(ops, layouts.items(ops, like), 0, 0)
        return layouts.ragged(nothing, zeros(2, dtype=np.int64), {(0, OWN): zeros(1)})
    if like.is_opaque:
        return Layout(pa.nulls(1, like.values.type))
    shape = (1, *like.values.shape[1:])
    masks = {(depth, OWN): zeros(*shape[: depth + 1]) for depth in range(len(shape))}
    return Layout(ops.cast(zeros(*shape), DType(like.values.dtype)), (), masks)
