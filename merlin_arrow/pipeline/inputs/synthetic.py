"""Random rows that keep to a schema."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import SchemaError
from merlin_arrow.io import Piece
from merlin_arrow.pipeline.inputs.base import ComputedInput, digest, form, typical_bytes
from merlin_arrow.schema import ColumnSchema, Dimension, Schema, Tags
from merlin_arrow.schema.markup import counted
from merlin_arrow.table import Column, Table
from merlin_arrow.table import layout as layouts
from merlin_arrow.table.layout import Layout

_GROUP_BYTES = 8 << 20
_MOST_GROUPS = 1 << 24
_SPREAD = 10  # of a list's length, where the shape sets no greatest
_VALUES = 1000  # that a column has, where its domain sets no bounds
_DAY_MS = 86_400_000


def empty_table(schema: Schema) -> Table:
    def empty(column: ColumnSchema) -> Column:
        dtype = column.dtype
        layout = Layout(pa.nulls(0, dtype.arrow) if dtype.is_opaque else np.empty(0, dtype.storage))
        for dim in reversed(column.shape.dims[1:]):
            layout = _lists(layout, dim, np.zeros(1, np.int64))
        return Column(column, layout)

    return Table(list(map(empty, schema)), schema)


def _lists(child: Layout, dim: Dimension, offsets: HostArray) -> Layout:
    if dim.is_fixed:
        return layouts.fixed(HOST, child, len(offsets) - 1, dim.min, {})
    return layouts.ragged(child, offsets, {})


class SyntheticInput(ComputedInput):
    def __init__(self, schema: Schema, rows: int, seed: int) -> None:
        self.schema, self._seed = schema.having(map(_completed, schema)), seed
        size = max(1, int(_GROUP_BYTES / max(sum(map(typical_bytes, self.schema)), 1)))
        if rows > size * _MOST_GROUPS:
            raise ValueError(f"rows must be at most {size * _MOST_GROUPS:,} for this schema")
        self.sizes = [min(size, rows - start) for start in range(0, rows, size)]
        for column in self.schema:
            self._column(column, 0, 1)  # so that a domain which cannot be kept raises now

    def rows(self, piece: Piece, schema: Schema) -> Table:
        made = [self._column(column, piece.group, self.sizes[piece.group]) for column in schema]
        return Table(made, schema)[piece.start : piece.stop]

    def _column(self, column: ColumnSchema, group: int, rows: int) -> Column:
        def generator(*key: object) -> np.random.Generator:
            return np.random.default_rng(int(digest(self._seed, group, *key), 16))

        levels = []
        for depth, dim in enumerate(column.shape.dims[1:], 1):
            # The fields of a record, and the features of one sequence, have lists of one length.
            shared = [
                x for x, p in zip(column.groups, column.parents, strict=True) if p.depth >= depth
            ]
            is_sequence = depth == 1 and Tags.SEQUENCE in column.tags
            owner = None if is_sequence else next(iter(shared), column.name)
            most = dim.min + _SPREAD if dim.max is None else dim.max
            lengths = generator(owner, depth).integers(dim.min, most, rows, endpoint=True)
            levels.append((dim, HOST.offsets(lengths)))
            rows = int(levels[-1][1][-1])
        layout = Layout(_values(column, rows, generator(column.name)))
        for dim, offsets in reversed(levels):
            layout = _lists(layout, dim, offsets)
        return Column(column, layout)

    def describe(self) -> list[str]:
        return [f"make up {counted(sum(self.sizes), 'row')} with seed {self._seed}"]

    def identity(self, is_strict: bool) -> object:
        return (
            self._seed,
            self.sizes,
            form(self.schema),
            [c.properties.get("domain") for c in self.schema],
        )


def _completed(column: ColumnSchema) -> ColumnSchema:
    if column.dtype.kind in ("unknown", "struct"):
        raise SchemaError(f"{column.name!r} has no dtype", "Give it one to make up values for it.")
    if any(dim.is_uniform and not dim.is_fixed for dim in column.shape.dims[1:]):
        raise SchemaError(f"{column.name!r} is fixed, but has no size", "State it in dims.")
    return column.with_dtype(column.dtype).with_shape((None, *column.shape.dims[1:]))


def _values(column: ColumnSchema, count: int, rng: np.random.Generator) -> HostArray | pa.Array:
    dtype, domain = column.dtype, column.properties.get("domain") or {}
    low, high = (
        x if x is not None and math.isfinite(x) else None for x in map(domain.get, ("min", "max"))
    )
    is_flag = (
        dtype.kind == "bool"
        or Tags.BINARY in column.tags
        or Tags.BINARY_CLASSIFICATION in column.tags
    )
    span = 1 if is_flag or dtype.is_float else _VALUES - 1
    low = low if low is not None else 0 if high is None or high >= 0 else high - span
    high = low + span if high is None else high
    if dtype.is_float and not is_flag:
        return _floats(column, rng.random(count), low, high)
    low, high = math.ceil(low), math.floor(high)
    stored = dtype.storage if dtype.is_integer else np.dtype(np.int64)
    low, high = max(low, np.iinfo(stored).min), min(high, np.iinfo(stored).max)
    if low > high:
        raise SchemaError(f"No {dtype} lies in the domain of {column.name!r}", "Widen one of them.")
    numbers = rng.integers(low, high, count, stored, endpoint=True)
    if not dtype.is_opaque:
        return (numbers * _DAY_MS if dtype.name == "date64" else numbers).astype(dtype.storage)
    if dtype.name.startswith("fixed"):
        data = pa.py_buffer(rng.bytes(count * dtype.arrow.byte_width))
        return pa.Array.from_buffers(dtype.arrow, count, [None, data])
    if dtype.kind == "decimal":
        numbers %= 10 ** min(max(dtype.arrow.precision - dtype.arrow.scale, 0), 18)
    if dtype.kind == "null":
        return pa.nulls(count)
    return pa.array(numbers).cast(pa.string()).cast(dtype.arrow)


def _floats(column: ColumnSchema, shares: HostArray, low: float, high: float) -> HostArray:
    """Clipped in their own dtype, where a bound may round to a value outside the domain."""
    stored = column.dtype.storage
    with np.errstate(over="ignore"):
        least, most = ends = np.array([low, high]).astype(stored)
        inwards = np.nextafter(ends, np.array([np.inf, -np.inf], stored))
    least = inwards[0] if float(least) < low else least
    most = inwards[1] if float(most) > high else most
    if least > most:
        raise SchemaError(f"No {column.dtype} lies in the domain of {column.name!r}", "Widen it.")
    values: HostArray = (float(least) * (1 - shares) + float(most) * shares).astype(stored)
    return np.clip(values, least, most).astype(stored, copy=False)
