"""Cutting blocks into exact batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from merlin_arrow.backends import Array, Backend, HostArray
from merlin_arrow.backends.memory import empty
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.table import Column, Table
from merlin_arrow.table.layout import concat_rows
from merlin_arrow.table.tensors import Output
from merlin_arrow.table.transfer import narrow_offsets


class Batches(NamedTuple):
    """One or more batches of `size` rows."""

    table: Table
    size: int

    def tables(self) -> Iterator[Table]:
        return (
            self.table.slice(start, self.size) for start in range(0, len(self.table), self.size)
        )


def whole_batches(
    blocks: Iterator[Table], size: int, full: float, tail: Sequence[int], drop_last: bool
) -> Iterator[Batches]:
    """`full` batches of `size`, then those of the sizes `tail`, joined where they span blocks."""
    parts: list[Table] = []
    sizes, held = deque(tail), 0
    for block in blocks:
        at, rows = 0, len(block)
        while at < rows:
            wanted = size if full else sizes[0]
            count = 0 if held else int(min((rows - at) // wanted, full or 1))
            taken = count * wanted or min(wanted - held, rows - at)
            parts.append(block if taken == rows else block.slice(at, taken))
            at, held = at + taken, held + taken
            if held >= wanted:
                if full:
                    full -= held // wanted
                else:
                    sizes.popleft()
                held = 0
                made, parts = [Batches(joined(parts), wanted)], []
                yield made.pop()
        del block  # it may be the last reference to a window
    if parts and not drop_last:
        yield Batches(joined(parts), held)


def joined(parts: Sequence[Table]) -> Table:
    """Numpy-backed tables of one schema."""
    if len(parts) == 1:
        return parts[0]
    columns = (
        Column(same[0].schema, concat_rows(HOST, *(column.layout for column in same)))
        for same in zip(*(part.columns for part in parts), strict=True)
    )
    return Table(columns, parts[0].schema)


def tensor_batches(
    table: Table, outputs: Sequence[Output], backend: Backend, size: int
) -> dict[str, Iterator[Array]]:
    """For each key, its array in each batch of a table from `whole_batches`.

    The iterators are built from `map`, so a dense array costs one slice and one handover a
    batch, with no Python code in between.
    """
    count = len(table) // size
    streams: dict[str, Iterator[Array]] = {}
    dense: dict[str, HostArray] = {}
    ragged: dict[str, Iterator[HostArray]] = {}
    for output, column in zip(outputs, table.columns, strict=True):
        values, levels = column.layout[:2]
        if not levels and not column.layout.is_opaque:
            dense[output.values_key] = values.reshape(count, size, *values.shape[1:])
            continue
        bounds = [list(range(0, len(table) + 1, size))]
        for offsets in levels:
            bounds.append(offsets[bounds[-1]].tolist())
        for depth, key in enumerate(output.offsets_keys):
            if depth:
                rebase = partial(_rebased, levels[depth], backend, output.source)
                ragged[key] = map(rebase, bounds[depth], bounds[depth][1:])
            else:
                cut = sliding_window_view(levels[0], size + 1)[::size]
                rebased = np.subtract(cut, cut[:, :1], out=empty(cut.shape, cut.dtype))
                dense[key] = narrow_offsets(rebased, backend, output.source)
        parts = map(values.__getitem__, map(slice, bounds[-1], bounds[-1][1:]))
        if column.layout.is_opaque:
            edges = bounds[output.schema.shape.ragged_rank]
            shapes = [(stop - start, *output.trailing) for start, stop in pairwise(edges)]
            streams[output.values_key] = map(
                backend.from_opaque, parts, shapes, repeat(output.source)
            )
        else:
            ragged[output.values_key] = parts
    streams |= zip(ragged, backend.adopt_ragged(list(ragged.values())), strict=True)
    return streams | dict(zip(dense, backend.adopt_dense(list(dense.values())), strict=True))


def _rebased(offsets: HostArray, backend: Backend, name: str, start: int, stop: int) -> HostArray:
    return narrow_offsets(offsets[start : stop + 1] - offsets[start], backend, name)


def dicts(streams: dict[str, Iterator[Array]], keys: Sequence[str]) -> Iterator[dict[str, Array]]:
    if not keys:
        return iter(dict, None)
    return map(dict, map(zip, repeat(keys), zip(*(streams[key] for key in keys), strict=True)))
