"""Batches in chunks of bounded size, and where a chunk's arrays are cut into batches again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from merlin_arrow.backends import Array, Primitives
from merlin_arrow.pipeline.batching import Batches
from merlin_arrow.table import Table
from merlin_arrow.table.layout import Layout
from merlin_arrow.table.tensors import Output

CHUNK_BYTES = 32 << 20


class Joined(NamedTuple):
    """A key's arrays for several batches, one after another, and the length of each."""

    array: Array
    lengths: list[int]


def array_bytes(table: Table) -> int:
    return sum(column.layout.array_bytes() for column in table.columns)


def chunks(batches: Batches, most: int, weigh: Callable[[Table], float]) -> Iterator[Batches]:
    """Up to `most` batches and `CHUNK_BYTES` at a time, or else one batch.

    The counts are powers of two, so that a framework that compiles for each shape meets few.
    """
    table, size = batches
    left, count = len(table) // size, most
    while left:
        count = 1 << min(left, 2 * count, most).bit_length() - 1
        start = len(table) - left * size
        while weigh(part := table.slice(start, count * size)) > CHUNK_BYTES and count > 1:
            count //= 2
        yield Batches(part, size)
        left -= count


def joined_arrays(ops: Primitives, layout: Layout, output: Output, size: int) -> dict[str, Joined]:
    """The arrays of a column of numbers, with each batch's offsets starting from 0."""
    count = layout.rows(ops) // size
    if not layout.offsets:
        return {output.values_key: Joined(layout.values, [size] * count)}
    arrays = {}
    bounds = ops.arange(count + 1, layout.offsets[0]) * size
    for depth, level in enumerate(layout.offsets):
        below = ops.take(level, bounds)
        if output.offsets_keys:  # a mask goes without
            lengths = bounds[1:] - bounds[:-1] + 1
            ends = ops.take_runs(level, bounds[:-1], ops.offsets(lengths))
            rebased = ends - ops.repeat(below[:-1], lengths)
            arrays[output.offsets_keys[depth]] = Joined(rebased, ops.to_host(lengths).tolist())
        bounds = below
    lengths = ops.to_host(bounds[1:] - bounds[:-1]).tolist()
    return arrays | {output.values_key: Joined(layout.values, lengths)}
