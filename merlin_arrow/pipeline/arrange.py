"""A window's decoded chunks as columns in delivery order, to be read a block of rows at a time.

Narrow columns and short lists are permuted whole, while they are in cache. Wide rows and strings
stay where they were decoded until a block asks for them, so they are never held twice.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.memory import aligned_copy
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table.layout import Layout, Slot, concat_rows, slice_rows, take_rows

if TYPE_CHECKING:
    from merlin_arrow.backends.scatter import Permutation

Rows = Callable[[int, int], Layout]
"""Gives the rows from `start` to `stop`, in memory that the receiver may write to."""

_NARROW_ROW_BYTES = 32
_SHORT_LIST_BYTES = 256


def moves_whole(column: ColumnSchema, row_bytes: float) -> bool:
    """Whether a shuffle moves the column all at once rather than block by block."""
    if column.dtype.is_opaque or column.shape.ragged_rank > 1:
        return False
    return row_bytes <= (_SHORT_LIST_BYTES if column.is_ragged else _NARROW_ROW_BYTES)


def in_order(chunks: Sequence[Layout], owned: bool) -> Rows:
    """Unless `owned`, read-only memory is handed on as it is."""
    starts = list(accumulate((chunk.rows(HOST) for chunk in chunks), initial=0))

    def rows(start: int, stop: int) -> Layout:
        parts = (
            slice_rows(
                HOST, chunks[i], max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i]
            )
            for i in range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        )
        joined = concat_rows(HOST, *parts)
        return joined.map(
            lambda array: aligned_copy(array) if owned and not array.flags.writeable else array
        )

    return rows


def permuted(
    columns: Mapping[ColumnSchema, Sequence[Layout]],
    whole: Container[str],
    permutation: Permutation,
    aligned_row: int,
) -> dict[str, Rows]:
    """Those in `whole` move now; if dense, with their row `aligned_row` on a 64-byte boundary."""
    narrow = [column for column in columns if column.name in whole and not column.is_ragged]
    moved = permutation.apply([[x.values for x in columns[c]] for c in narrow], aligned_row)
    values, sources = dict(zip(narrow, moved, strict=True)), cache(permutation.sources)
    result: dict[str, Rows] = {}
    for column, chunks in columns.items():
        rows: Rows
        if column in values:
            layout = Layout(values[column], (), _moved(_masks(chunks), permutation))
            rows = partial(slice_rows, HOST, layout)
        elif column.dtype.is_opaque or column.shape.ragged_rank > 1:
            rows = partial(_taken, concat_rows(HOST, *chunks), sources())
        else:
            rows = _gathered(chunks, permutation)
            if column.name in whole:
                rows = partial(slice_rows, HOST, rows(0, permutation.size))
        result[column.name] = rows
    return result


def _moved(masks: dict[Slot, list[HostArray]], permutation: Permutation) -> dict[Slot, HostArray]:
    return dict(zip(masks, permutation.apply(list(masks.values())), strict=True))


def _taken(layout: Layout, sources: HostArray, start: int, stop: int) -> Layout:
    return take_rows(HOST, layout, sources[start:stop])


def _gathered(chunks: Sequence[Layout], permutation: Permutation) -> Rows:
    from merlin_arrow.backends.scatter import Runs

    is_ragged = bool(chunks[0].offsets)
    offsets = [c.offsets[0] if is_ragged else np.arange(len(c.values) + 1) for c in chunks]
    values = Runs([chunk.values for chunk in chunks], offsets, permutation)
    masks = _masks(chunks)
    inner = {slot: Runs(masks.pop(slot), offsets, permutation) for slot in list(masks) if slot[0]}
    outer = _moved(masks, permutation)

    def rows(start: int, stop: int) -> Layout:
        gathered, bounds = values.gather(start, stop)
        validity = {slot: mask[start:stop] for slot, mask in outer.items()}
        validity |= {slot: runs.gather(start, stop)[0] for slot, runs in inner.items()}
        return Layout(gathered, (bounds,) if is_ragged else (), validity)

    return rows


def _masks(chunks: Sequence[Layout]) -> dict[Slot, list[HostArray]]:
    """Each mask that any chunk has, for all of them."""

    def mask(chunk: Layout, slot: Slot) -> HostArray:
        below = slot[0] - len(chunk.offsets)
        shape = (chunk.rows(HOST),) if below < 0 else chunk.values.shape[: below + 1]
        return chunk.validity[slot] if slot in chunk.validity else np.ones(shape, np.bool_)

    slots = {slot for chunk in chunks for slot in chunk.validity}
    return {slot: [mask(chunk, slot) for chunk in chunks] for slot in slots}
