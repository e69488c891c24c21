"""Strings, binary and decimals as layouts of plain bytes, which the kernels can move."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from merlin_arrow.backends.memory import bitmap
from merlin_arrow.table.layout import OWN, Layout

_VARIABLE = (pa.large_string(), pa.large_binary())


def as_bytes(layout: Layout) -> Layout:
    """Views of an opaque layout, in which each value is a list or a row of uint8."""
    array, levels, masks = layout
    first, count = array.offset, len(array)
    if pa.types.is_null(array.type):
        return Layout(np.empty((count, 0), np.uint8), levels, masks)
    if array.null_count:
        masks = masks | {(len(levels), OWN): array.is_valid().to_numpy(zero_copy_only=False)}
    data = np.frombuffer(array.buffers()[-1] or b"", np.uint8)
    if array.type not in _VARIABLE:
        width = array.type.byte_width
        return Layout(data[first * width :][: count * width].reshape(count, width), levels, masks)
    if not count:  # its offsets may be absent
        return Layout(data, (*levels, np.zeros(1, np.int64)), masks)
    ends = np.frombuffer(array.buffers()[1], np.int64, count + 1, first * 8)
    return Layout(data, (*levels, ends), masks)


def from_bytes(layout: Layout, kind: pa.DataType) -> Layout:
    """The reverse of `as_bytes`, for contiguous arrays."""
    data, levels, masks = layout
    if pa.types.is_null(kind):
        return Layout(pa.nulls(len(data)), levels, masks)
    buffers, count = [data], len(data)
    if kind in _VARIABLE:
        buffers, count, levels = [levels[-1], data], len(levels[-1]) - 1, levels[:-1]
    masks = dict(masks)
    present = masks.pop((len(levels), OWN), None)
    array = pa.Array.from_buffers(kind, count, [bitmap(present), *map(pa.py_buffer, buffers)])
    return Layout(array, levels, masks)
