"""The ranges of a numpy-backed column's values and lengths, apart from nulls and padding."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import real_values

Span = tuple[Any, Any]
"""The least and the greatest of some values."""


def joined(*spans: Span | None) -> Span | None:
    known = [span for span in spans if span]
    return (min(low for low, _ in known), max(high for _, high in known)) if known else None


def real(column: Column, depth: int | None = None) -> HostArray | None:
    """Which of the things `depth` lists deep, or of the values, are there. None if all are."""
    depth = len(column.schema.shape) - 1 if depth is None else depth
    return real_values(HOST, column.layout, depth) if column.layout.validity else None


def numbers(column: Column) -> HostArray:
    """The values, with 16-bit floats widened: numpy is slow or inexact on those."""
    values: HostArray = column.values
    is_half = column.schema.dtype.is_float and values.itemsize == 2
    return values.astype(np.float32) if is_half else values


def lengths(column: Column, level: int) -> HostArray:
    """Of each list that lies `level` lists deep, in the form of `real(column, level)`."""
    values, offsets, _ = column.layout
    if level < len(offsets):
        bounds: HostArray = offsets[level]
        return bounds[1:] - bounds[:-1]
    axis = level - len(offsets) + 1
    return np.broadcast_to(values.shape[axis], values.shape[:axis])


def value_span(column: Column) -> Span | None:
    return span(numbers(column), real(column))


def length_span(column: Column, level: int) -> Span | None:
    return span(lengths(column, level), real(column, level))


def span(values: HostArray, chosen: HostArray | None = None) -> Span | None:
    """As Python numbers, leaving out NaN."""
    values = values if chosen is None else values[chosen]
    if not values.size:
        return None
    low, high = np.fmin.reduce(values, None).item(), np.fmax.reduce(values, None).item()
    return (low, high) if low <= high else None
