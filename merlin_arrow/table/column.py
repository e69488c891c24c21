"""One column of rows, held by any framework."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import NUMPY, Array, Backend, HostArray, Primitives, get_backend
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import ColumnSchema, Shape
from merlin_arrow.table import transfer
from merlin_arrow.table.arrow_export import export_columns
from merlin_arrow.table.conform import conform, declare
from merlin_arrow.table.layout import Layout, slice_rows, take_rows


class Column:
    """Values in one framework, the list levels above them, and a `ColumnSchema`.

    Make one with `merlin_arrow.column`.

    >>> import merlin_arrow as ma
    >>> history = ma.column([[1, 2], [], [3]])
    >>> history.values, history.offsets
    (array([1, 2, 3]), array([0, 2, 2, 3]))
    """

    __slots__ = ("copied", "framework", "layout", "schema")

    def __init__(
        self,
        schema: ColumnSchema,
        layout: Layout,
        framework: Backend = NUMPY,
        copied: str | None = None,
    ) -> None:
        self.schema = schema
        self.layout = layout
        self.framework = framework
        self.copied = copied  # why importing had to copy, which `copy=False` then reports

    @property
    def values(self) -> Array:
        """The innermost values, with trailing fixed dimensions. Those under a null are arbitrary.

        Strings, binary and decimals are a flat pyarrow array, whatever the backend.
        """
        return self.layout.values

    @property
    def offsets(self) -> Array | None:
        """Where each row starts, and the last ends, in the level below. None unless ragged."""
        return self.layout.offsets[0] if self.schema.is_ragged else None

    @property
    def shape(self) -> Shape:
        return Shape((len(self), *self.schema.shape.dims[1:]))

    @property
    def backend(self) -> str:
        return self.framework.name

    @property
    def device(self) -> str:
        array = next(self.layout.arrays(), None)
        return "cpu" if array is None else self.framework.device_of(array)

    def __len__(self) -> int:
        return int(self.layout.rows(HOST))

    def __repr__(self) -> str:
        name, dtype = self.schema.name, self.schema.dtype
        return f"<Column {name!r} {dtype} {self.shape.as_tuple} in {self.backend}>"

    def leaves(self) -> list[Column]:
        """This column, or the columns inside it if it is a struct or map."""
        return [self]

    def apply(self, operation: Callable[..., Layout], *others: Column) -> Column:
        """This column with the layout `operation(primitives, layout, *other layouts)`."""
        layouts = (self.layout, *(other.layout for other in others))
        result = transfer.compute(self.framework, self.schema.name, operation, *layouts)
        return Column(self.schema, result, self.framework)

    def slice(self, offset: int = 0, length: int | None = None) -> Column:
        """Up to `length` rows from `offset`, as views where the framework has them."""
        start, stop = slice_bounds(len(self), offset, length)
        part = self.apply(lambda ops, layout: slice_rows(ops, layout, start, stop))
        part.copied = self.copied
        return part

    def take(self, indices: Any) -> Column:
        """The rows at `indices`, copied. An index outside 0 to len - 1 raises `IndexError`."""
        return self.take_checked(checked_indices(indices, len(self)))

    def take_checked(self, indices: HostArray) -> Column:
        def take(ops: Primitives, layout: Layout) -> Layout:
            return take_rows(ops, layout, ops.constant(indices, next(layout.arrays(), None)))

        return self.apply(take)

    def conformed(self, declared: ColumnSchema) -> Column:
        """This column with the tags, dtype and shape declared. Every value and row is checked."""
        offsets = tuple(map(self.framework.to_numpy, self.layout.offsets))
        wanted = declare(self.schema, declared, Layout(None, offsets))
        layout = conform(self.layout, self.framework, self.schema, wanted)
        copied = (
            self.copied if wanted.dtype == self.schema.dtype else f"it is cast to {wanted.dtype}"
        )
        return Column(
            transfer.narrowed_schema(wanted, self.framework), layout, self.framework, copied
        )

    def to(
        self, backend: str, device: Any = None, copy: bool | None = None, detach: bool = False
    ) -> Column:
        """This column in another framework.

        `copy=None` shares memory when that is safe, and otherwise copies once. `copy=False`
        raises `CopyError` rather than copy values, and `copy=True` always copies. Leaving a
        framework with gradients attached raises `ConversionError` unless `detach=True`.
        """
        target, source, name = get_backend(backend), self.framework, self.schema.name
        target.check_device(device)
        layout = self.layout
        if copy is False and self.copied and len(self):
            raise transfer.refused_copy(name, self.copied)
        if target is source:
            layout = layout.map(source.detach) if detach else layout
            layout = transfer.copied(layout, source, name) if copy else layout
            return Column(self.schema, layout, source)
        host = self.on_host(detach)
        if not host.is_opaque:
            stored = target.narrowed(self.schema.dtype.storage)
            reason = source.why_not_exported(layout.values)
            if stored != host.values.dtype:
                reason = f"{target.name} holds it as {stored}"
                host = transfer.cast_values(host, stored, name, target.narrowing_remedy)
            if reason and copy is False:
                raise transfer.refused_copy(name, reason)
        schema = transfer.narrowed_schema(self.schema, target)
        return Column(schema, transfer.from_host(host, target, name, copy), target)

    def on_host(self, detach: bool = False) -> Layout:
        """Numpy views of the layout."""
        if not (detach or self.layout.is_opaque) and self.framework.has_gradient(self.values):
            raise ConversionError(
                f"{self.schema.name!r} has gradients attached, which cannot leave {self.backend}",
                "Pass detach=True to convert the values alone.",
            )
        return transfer.to_host(self.layout, self.framework)

    def to_arrow(self, *, detach: bool = False) -> pa.Array:
        """A pyarrow array, sharing contiguous numeric values."""
        [(_, array)] = export_columns([(self.schema.evolve(parents=()), self.on_host(detach))])
        return array

    def to_pylist(self) -> list[Any]:
        """The rows as Python objects, with None for nulls."""
        rows: list[Any] = self.to_arrow(detach=True).to_pylist()
        return rows


def slice_bounds(rows: int, offset: int, length: int | None) -> tuple[int, int]:
    if operator.index(offset) < 0 or (length is not None and operator.index(length) < 0):
        raise IndexError(f"A slice's offset and length cannot be negative: {offset}, {length}")
    return min(offset, rows), rows if length is None else min(offset + length, rows)


def checked_indices(indices: Any, rows: int) -> HostArray:
    host = np.asarray(indices)
    if host.ndim != 1 or (host.size and host.dtype.kind not in "iu"):
        raise TypeError(f"Indices must be a vector of integers, not {host.dtype} {host.shape}")
    if host.size and (host.min() < 0 or host.max() >= rows):
        bad = host.min() if host.min() < 0 else host.max()
        raise IndexError(f"Index {bad} is out of range for {rows} rows")
    return host.astype(np.int64, copy=False)
