"""A window's decoded chunks as columns in delivery order, to be read a block of rows at a time.

Narrow columns, short lists and short strings are permuted whole, while they are in cache. Wide rows
stay where they were decoded until a block asks for them, so they are never held twice.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table import opaque
from merlin_arrow.table.layout import Layout, Slot, concat_rows, slice_rows

if TYPE_CHECKING:
    from merlin_arrow.backends.scatter import Permutation

Rows = Callable[[int, int], Layout]
"""Gives the rows from `start` to `stop`."""
Arranged = Layout | Rows
"""A whole column stays bare: on wide tables, each further object slows Python's collector."""

_NARROW_ROW_BYTES = 32
_SHORT_LIST_BYTES = 256
_CACHED_BYTES = 32 << 20


def moves_whole(column: ColumnSchema, row_bytes: float, rows: int) -> bool:
    """Whether a shuffle of `rows` moves the column all at once rather than block by block."""
    if column.is_ragged or column.dtype.is_opaque:
        return row_bytes <= _SHORT_LIST_BYTES and rows * row_bytes <= _CACHED_BYTES
    return row_bytes <= _NARROW_ROW_BYTES


def between(column: Arranged, start: int, stop: int) -> Layout:
    return (
        slice_rows(HOST, column, start, stop) if isinstance(column, Layout) else column(start, stop)
    )


def in_order(chunks: Sequence[Layout]) -> Arranged:
    """Rows that lie in one chunk are a view of it, which may be read-only."""
    if len(chunks) == 1:
        return chunks[0]
    starts = list(accumulate((chunk.rows(HOST) for chunk in chunks), initial=0))

    def rows(start: int, stop: int) -> Layout:
        parts = (
            slice_rows(
                HOST, chunks[i], max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i]
            )
            for i in range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        )
        return concat_rows(HOST, *parts)

    return rows


def permuted(
    columns: Mapping[str, Sequence[Layout]],
    whole: Container[str],
    permutation: Permutation,
    aligned_row: int,
) -> dict[str, Arranged]:
    """Those in `whole` move now; if dense, with their row `aligned_row` on a 64-byte boundary."""
    narrow = [name for name, chunks in columns.items() if name in whole and _is_dense(chunks[0])]
    moved = permutation.apply([[x.values for x in columns[name]] for name in narrow], aligned_row)
    values = dict(zip(narrow, moved, strict=True))
    result: dict[str, Arranged] = {}
    for name, chunks in columns.items():
        rows: Rows
        if name in values:
            if masks := _masks(chunks):
                masks = dict(zip(masks, permutation.apply(list(masks.values())), strict=True))  # type: ignore[arg-type]
            result[name] = Layout(values[name], (), masks) if masks else Layout(values[name])
            continue
        if chunks[0].is_opaque:
            plain = _gathered(list(map(opaque.as_bytes, chunks)), permutation)
            rows = partial(_as_opaque, plain, chunks[0].values.type)
        else:
            rows = _gathered(chunks, permutation)
        result[name] = rows(0, permutation.size) if name in whole else rows
    return result


def _is_dense(layout: Layout) -> bool:
    return not (layout.offsets or layout.is_opaque)


def _as_opaque(plain: Rows, kind: pa.DataType, start: int, stop: int) -> Layout:
    return opaque.from_bytes(plain(start, stop), kind)


def _gathered(chunks: Sequence[Layout], permutation: Permutation) -> Rows:
    """A row is a run of entries at each depth, which a level of offsets turns into the next."""
    from merlin_arrow.backends.scatter import Chunks

    levels = list(zip(*(chunk.offsets for chunk in chunks), strict=True))
    deeper, values = list(map(Chunks, levels[1:])), Chunks([chunk.values for chunk in chunks])
    masks = {slot: Chunks(parts) for slot, parts in _masks(chunks).items()}
    needs_rows = not levels or any(depth == 0 for depth, _ in masks)
    sources = permutation.sources(*(x.rows(HOST) for x in chunks)) if needs_rows else None
    firsts, lengths = permutation.lists(levels[0]) if levels else (None, None)

    def rows(start: int, stop: int) -> Layout:
        runs: dict[int, tuple[HostArray, HostArray]] = {}
        offsets: list[HostArray] = []
        if sources is not None:
            runs[0] = sources[start:stop], permutation.counting[: stop - start + 1]
        if firsts is not None and lengths is not None:
            offsets.append(HOST.offsets(lengths[start:stop]))
            runs[1] = firsts[start:stop], offsets[0]
        for depth, level in enumerate(deeper, 1):
            made, starts = level.descend(*runs[depth])
            runs[depth + 1] = starts, made.take(runs[depth][1])
            offsets.append(made)
        validity = {slot: x.gather(*runs[min(slot[0], len(levels))]) for slot, x in masks.items()}
        return Layout(values.gather(*runs[len(levels)]), tuple(offsets), validity)

    return rows


def _masks(chunks: Sequence[Layout]) -> dict[Slot, list[HostArray]]:
    """Each mask that any chunk has, for all of them."""

    def mask(chunk: Layout, slot: Slot) -> HostArray:
        if slot in chunk.validity:
            return chunk.validity[slot]  # type: ignore[no-any-return]
        if (below := slot[0] - len(chunk.offsets)) < 0:
            return np.ones(len(chunk.offsets[slot[0]]) - 1, np.bool_)
        return np.ones(chunk.values.shape[: below + 1], np.bool_)

    slots = {slot for chunk in chunks for slot in chunk.validity}
    return {slot: [mask(chunk, slot) for chunk in chunks] for slot in slots}
