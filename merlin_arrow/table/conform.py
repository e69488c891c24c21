"""Making data match a declared dtype and shape, or saying exactly where it does not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import NUMPY, Array, Backend, Primitives, backend_of
from merlin_arrow.backends.casting import holds_all
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.backends.torch import constant
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.schema import ColumnSchema, Dimension, DType
from merlin_arrow.schema.declared import completed
from merlin_arrow.table import layout as layouts
from merlin_arrow.table.arrow_import import import_array
from merlin_arrow.table.flat import first_changed, flattened, refilled
from merlin_arrow.table.layout import OWN, Layout
from merlin_arrow.table.transfer import beside, cast_on_device, cast_values, compute, to_host

_TEXT = ("string", "binary")
_NUMBERS = ("bool", "int", "uint", "float")
_STORED_REMEDY = "That is the dtype in its stored schema. Choose the dtype with schema=."
_CAST_REMEDY = "Choose a dtype that holds every value."


def declare(found: ColumnSchema, declared: ColumnSchema, first: Layout | None) -> ColumnSchema:
    """`declared`, completed from what the data has: `found`, and the layout `first`."""
    column = completed(found, declared)
    dims = [
        _size_in_data(found, first, depth) if dim.is_uniform and not dim.is_fixed else dim
        for depth, dim in enumerate(column.shape.dims)
    ]
    return column if tuple(dims) == column.shape.dims else column.with_shape(dims)


def _size_in_data(found: ColumnSchema, first: Layout | None, depth: int) -> Dimension:
    if found.shape.dims[depth].is_fixed:
        return found.shape.dims[depth]
    offsets = first.offsets[depth - 1] if first else np.zeros(1)
    lengths = np.diff((backend_of(offsets) or NUMPY).to_numpy(offsets))
    if not lengths.any():
        raise SchemaError(
            f"{found.name!r} is declared fixed, but its first rows do not show the size",
            "State the size in dims.",
        )
    return Dimension.of(int(lengths[lengths > 0][0]))


def conform(
    layout: Layout, backend: Backend, found: ColumnSchema, wanted: ColumnSchema, exact: bool = False
) -> Layout:
    """`layout`, which `found` describes, with the dtype and shape of `wanted`.

    `exact` is for a dtype that was stored and not asked for: not even a float may round.
    """
    if found is wanted:
        return layout
    if found.dtype != wanted.dtype:
        layout = _cast(layout, backend, found, wanted.dtype, exact)
    if found.shape.dims[1:] != wanted.shape.dims[1:]:

        def reshape(ops: Primitives, given: Layout) -> Layout:
            return _reshape(ops, given, found.shape.dims[1:], wanted.shape.dims[1:], found.name, ())

        layout = compute(backend, found.name, reshape, layout)
    return layout


def _cast(
    layout: Layout, backend: Backend, found: ColumnSchema, dtype: DType, exact: bool
) -> Layout:
    name = found.name
    if not layout.is_opaque and backend.is_traced(layout.values):
        return _cast_traced(layout, backend, found, dtype)
    is_numeric = found.dtype.kind in _NUMBERS and dtype.kind in _NUMBERS
    remedy = _STORED_REMEDY if exact else _CAST_REMEDY
    if is_numeric and backend.cuda_index(layout.values) is not None:
        narrow = backend.narrowed(dtype.storage)
        remedy = remedy if narrow == dtype.storage else f"{remedy} {backend.narrowing_remedy}"
        return cast_on_device(layout, backend, narrow, name, remedy, exact)
    host = to_host(layout, backend)
    if not is_numeric:
        host = _cast_in_arrow(host, found, dtype)
        exact = exact and found.dtype.kind not in _TEXT  # "0.1" names the nearest float
    if not dtype.is_opaque:
        host = cast_values(host, dtype.storage, name, remedy, exact)
        narrow, remedy = backend.narrowed(dtype.storage), backend.narrowing_remedy
        host = cast_values(host, narrow, name, remedy, exact=found.dtype.is_integer)
    ops = backend.primitives(layout.arrays())
    if ops not in (None, HOST) and found.dtype.is_float and dtype.is_float:
        values = ops.run(type(ops).cast, layout.values, dtype)  # keeps the gradient
        return layout._replace(values=values)
    return beside(layout, host, backend, name)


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
        message = f"{found.name!r} holds a value that {dtype.name} cannot"
        if not ops.holds(fits if present is None else fits | ~present, message):
            raise ConversionError(message, _CAST_REMEDY)
    return layout._replace(values=values)


@constant
def _is_widening(backend: str, source: str, target: str) -> bool:
    old, new = DType(source), DType(target)
    is_number = old.kind in _NUMBERS and new.kind in _NUMBERS
    return is_number and holds_all(Backend.registered[backend].narrowed(new.storage), old.storage)


def _cast_in_arrow(host: Layout, found: ColumnSchema, dtype: DType) -> Layout:
    """Casts to and from times, text and decimals."""
    given, is_text = flattened(host, found), found.dtype.kind in _TEXT
    try:
        # Text is parsed in full, and then narrowed as any float is.
        cast = given.cast(pa.float64() if is_text and dtype.is_float else dtype.arrow)
        is_exact = is_text or dtype.kind in _TEXT or found.dtype.kind == "null"
        lost = None if is_exact else first_changed(given, cast)
    except pa.ArrowException as error:
        raise ConversionError(
            f"{found.name!r} cannot be cast from {found.dtype} to {dtype}: {error}", _CAST_REMEDY
        ) from error
    if lost is not None:
        raise ConversionError(
            f"{found.name!r} holds {given[lost]}, which {dtype} cannot",
            _CAST_REMEDY,
            row=host.row_of(lost),
        )
    return refilled(host, found.shape.dims[1:], import_array(cast, found.name)[0].layout, True)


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
    offsets = layouts.outer_offsets(ops, layout)
    lengths = offsets[1:] - offsets[:-1]
    fits = lengths >= dim.min if dim.max is None else (lengths >= dim.min) & (lengths <= dim.max)
    fits = fits | ~masks[0, OWN] if (0, OWN) in masks else fits
    if not ops.holds(fits, f"{name!r} has a list whose length is not {dim.size}"):
        at = int(ops.to_host(fits).argmin())
        raise SchemaError(
            f"{name!r} has a list of {int(lengths[at])} where its shape says {dim.size}",
            "Give the right shape with schema=, and pad the column if it is ragged.",
            row=layouts.row_above(list(map(ops.to_host, above)), at),
        )
    if (0, OWN) in masks and (dim.is_fixed or was[0].is_fixed):
        # A null spans nothing in a ragged level, and `size` nulls in a fixed one.
        bounds, present = ops.to_host(offsets), ops.to_host(masks[0, OWN])
        counts = np.full(rows, dim.min) if dim.is_fixed else np.diff(bounds) * present
        new_bounds = HOST.offsets(counts)
        positions = HOST.runs(bounds[:-1], new_bounds)
        positions[np.repeat(~present, counts)] = child.rows(ops)
        padded = layouts.concat_rows(ops, child, layouts.null_row(ops, child, offsets))
        child = layouts.take_rows(ops, padded, ops.constant(positions, offsets))
        offsets = ops.constant(new_bounds, offsets)
    child = _reshape(ops, child, was[1:], dims[1:], name, (*above, offsets))
    if dim.is_fixed:
        return layouts.fixed(ops, child, rows, dim.min, masks)
    return layouts.ragged(child, offsets, masks)
