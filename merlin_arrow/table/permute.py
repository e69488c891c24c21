"""Joining chunks of host columns in a random order. Importing this module imports numba."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from merlin_arrow.backends.numpy import HOST
from merlin_arrow.backends.scatter import Permutation, Scatter
from merlin_arrow.table.layout import Layout, concat_rows, take_rows

__all__ = ["Permutation", "permuted"]


def permuted(
    columns: Mapping[str, Sequence[Layout]], permutation: Permutation, aligned_row: int
) -> dict[str, Layout]:
    """Each column's chunks joined and permuted, with `aligned_row` on a 64-byte boundary."""
    scatter, sources, result = Scatter(permutation), None, {}
    for name, chunks in columns.items():
        if chunks[0].is_opaque or len(chunks[0].offsets) > 1:
            sources = permutation.sources() if sources is None else sources
            result[name] = take_rows(HOST, concat_rows(HOST, *chunks), sources)
        else:
            result[name] = _scattered(scatter, chunks, aligned_row)
    scatter.run()
    return result


def _scattered(scatter: Scatter, chunks: Sequence[Layout], aligned_row: int) -> Layout:
    values, bounds = [c.values for c in chunks], [c.offsets[0] for c in chunks if c.offsets]
    masks = {}
    for slot in {slot for chunk in chunks for slot in chunk.validity}:
        parts = [
            chunk.validity[slot]
            if slot in chunk.validity
            else HOST.trues(_shape(chunk, slot[0]), None)
            for chunk in chunks
        ]
        masks[slot] = scatter.runs(parts, bounds)[0] if bounds and slot[0] else scatter.rows(parts)
    if not bounds:
        return Layout(scatter.rows(values, aligned_row), (), masks)
    moved, offsets = scatter.runs(values, bounds)
    return Layout(moved, (offsets,), masks)


def _shape(layout: Layout, depth: int) -> tuple[int, ...]:
    """The shape of a mask at `depth`."""
    if depth < len(layout.offsets):
        return (len(layout.offsets[depth]) - 1,)
    return tuple(layout.values.shape[: depth - len(layout.offsets) + 1])
