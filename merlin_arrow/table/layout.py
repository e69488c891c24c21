"""A column's buffers, and the row operations on them, written once for all frameworks.

    [[1, 2], None, [None]]

is `values=[1, 2, ?]`, `offsets=([0, 2, 2, 3],)`, and two validity masks: `[T, F, T]` for the
rows and `[T, T, F]` for the values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import Array, HostArray, Primitives
from merlin_arrow.schema import DType

Slot = tuple[int, int]
"""What a validity mask describes: the number of lists above it, and which thing at that depth.

That is `OWN` for the list or value itself, and 0, 1, ... for the records around the values,
counted from the inside. `REAL` is no validity: it is false where `pad` put padding.
"""
OWN, REAL = -1, -2
Masks = dict[Slot, Array]


class Layout(NamedTuple):
    """Values, the offsets of each list level above them, and masks that are true where present.

    - Offsets start at 0, never decrease, and end at the length of the level below.
    - Fixed dimensions below the last ragged one are trailing axes of `values` and of the masks.
    - Strings, binary and decimals are a flat Arrow array that holds its own nulls. All their
      levels have offsets, as do fixed levels above a ragged one.
    - A null ragged list spans nothing. Everything inside any other null is null too.
    """

    values: Array
    offsets: tuple[Array, ...] = ()
    validity: Masks = {}  # noqa: RUF012 (never edited)

    @property
    def is_opaque(self) -> bool:
        return isinstance(self.values, pa.Array)

    def rows(self, ops: Primitives) -> Any:
        if self.offsets:
            return ops.length(self.offsets[0]) - 1
        return len(self.values) if self.is_opaque else ops.length(self.values)

    def arrays(self) -> Iterator[Array]:
        """Every buffer that is a framework's array."""
        if not self.is_opaque:
            yield self.values
        yield from self.offsets
        yield from self.validity.values()

    def map(
        self, change: Callable[[Array], Array], offsets: Callable[[Array], Array] | None = None
    ) -> Layout:
        """Apply `change` to each of `arrays()`, or `offsets` to the offsets if it is given."""
        return Layout(
            self.values if self.is_opaque else change(self.values),
            tuple(map(offsets or change, self.offsets)),
            {slot: change(mask) for slot, mask in self.validity.items()},
        )

    def row_masks(self) -> Masks:
        return {slot: mask for slot, mask in self.validity.items() if slot[0] == 0}

    def row_of(self, position: int) -> int:
        """The row that holds a flat position in the values of a host layout."""
        if not self.is_opaque:
            position = int(np.unravel_index(position, self.values.shape)[0])
        return row_above(self.offsets, position)


def row_above(offsets: Sequence[HostArray], position: int) -> int:
    """Follow a position up through list levels, outermost first in `offsets`."""
    for level in reversed(offsets):
        position = int(np.searchsorted(level, position, side="right")) - 1
    return position


def items(ops: Primitives, layout: Layout) -> Layout:
    """The layout whose rows are the items of this one's lists."""
    masks = {(depth - 1, k): mask for (depth, k), mask in layout.validity.items() if depth}
    child = Layout(layout.values, layout.offsets[1:], masks)
    if layout.offsets:
        return child
    count = layout.rows(ops) * layout.values.shape[1]
    return child.map(lambda array: ops.reshape(array, (count, *array.shape[2:])))


def ragged(child: Layout, offsets: Array, row_masks: Masks) -> Layout:
    """Lists of `child`'s rows, cut at `offsets`."""
    return Layout(child.values, (offsets, *child.offsets), row_masks | _deepened(child.validity))


def fixed(ops: Primitives, child: Layout, rows: Any, size: int, row_masks: Masks) -> Layout:
    """`rows` lists of `size` of `child`'s rows each."""
    if child.offsets or child.is_opaque:
        return ragged(child, even_offsets(ops, child, rows, size), row_masks)
    folded = child.map(lambda array: ops.reshape(array, (rows, size, *array.shape[1:])))
    return Layout(folded.values, (), row_masks | _deepened(folded.validity))


def even_offsets(ops: Primitives, beside: Layout, rows: Any, size: int) -> Array:
    like = ops.constant(np.zeros(1, np.int64), next(beside.arrays(), None))
    return ops.arange(rows + 1, like) * size


def outer_offsets(ops: Primitives, layout: Layout) -> Array:
    """The offsets of the outermost lists, made up if those are an axis of the values."""
    if layout.offsets:
        return layout.offsets[0]
    return even_offsets(ops, layout, layout.rows(ops), layout.values.shape[1])


def real_values(ops: Primitives, layout: Layout, levels: int) -> Array | None:
    """True for each thing `levels` lists deep that is neither null nor padding; None if all are.

    It is flat where offsets lead down to that depth, and otherwise has the axes of the values.
    """
    real, flat_depth = None, len(layout.offsets)
    for depth in range(levels + 1):
        if real is not None and depth <= flat_depth:
            offsets = layout.offsets[depth - 1]
            real = ops.repeat(real, offsets[1:] - offsets[:-1])
        elif real is not None:
            shape = (ops.length(layout.values), *layout.values.shape[1 : depth - flat_depth + 1])
            real = real[..., None] & ops.trues(shape, real)
        for slot in ((depth, REAL), (levels, OWN))[: 1 + (depth == levels)]:
            if slot in layout.validity:
                real = layout.validity[slot] if real is None else real & layout.validity[slot]
    if layout.is_opaque and levels == flat_depth and layout.values.null_count:
        present = layout.values.is_valid().to_numpy(zero_copy_only=False)
        present = ops.constant(present, next(layout.arrays(), None))
        return present if real is None else real & present
    return real


def _deepened(masks: Masks) -> Masks:
    return {(depth + 1, k): mask for (depth, k), mask in masks.items()}


def slice_rows(ops: Primitives, layout: Layout, start: int, stop: int) -> Layout:
    """Rows `start` to `stop`, which are in range, as views. Offsets are rebased."""
    if not layout.offsets:
        masks = layout.validity and {slot: x[start:stop] for slot, x in layout.validity.items()}
        return Layout(layout.values[start:stop], (), masks)
    offsets = layout.offsets[0][start : stop + 1]
    child = slice_rows(ops, items(ops, layout), ops.bound(offsets[0]), ops.bound(offsets[-1]))
    masks = {slot: mask[start:stop] for slot, mask in layout.row_masks().items()}
    return ragged(child, offsets - offsets[0], masks)


def take_rows(ops: Primitives, layout: Layout, indices: Array) -> Layout:
    """The rows at `indices`, which are in range."""
    if not (layout.offsets or layout.validity or layout.is_opaque):
        return Layout(ops.take(layout.values, indices))
    if layout.offsets:
        starts = ops.take(layout.offsets[0], indices)
        offsets = ops.offsets(ops.take(layout.offsets[0][1:], indices) - starts)
        child = items(ops, layout)
        if child.offsets or child.is_opaque:
            child = take_rows(ops, child, ops.runs(starts, offsets))
        else:
            child = child.map(lambda array: ops.take_runs(array, starts, offsets))
        masks = {slot: ops.take(mask, indices) for slot, mask in layout.row_masks().items()}
        return ragged(child, offsets, masks)
    taken = layout.map(lambda array: ops.take(array, indices))
    if layout.is_opaque:
        positions = np.ascontiguousarray(ops.to_host(indices), np.int64)
        chosen = pa.Array.from_buffers(pa.int64(), len(positions), [None, pa.py_buffer(positions)])
        return taken._replace(values=layout.values.take(chosen))
    return taken


def concat_rows(ops: Primitives, *parts: Layout) -> Layout:
    """The rows of all `parts`, which have one dtype and shape."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if not (first.offsets or first.is_opaque or any(part.validity for part in parts)):
        return Layout(ops.concat([part.values for part in parts]))
    levels = [part.row_masks() if first.offsets else part.validity for part in parts]
    masks = {
        slot: ops.concat(
            [
                level[slot] if slot in level else ops.trues((part.rows(ops), *like.shape[1:]), like)
                for part, level in zip(parts, levels, strict=True)
            ]
        )
        for slot, like in {s: mask for level in levels for s, mask in level.items()}.items()
    }
    if not first.offsets:
        join = pa.concat_arrays if first.is_opaque else ops.concat
        return Layout(join([part.values for part in parts]), (), masks)
    children = [items(ops, part) for part in parts]
    ends = accumulate(child.rows(ops) for child in children)
    shifted = [part.offsets[0][1:] + end for part, end in zip(parts[1:], ends, strict=False)]
    return ragged(concat_rows(ops, *children), ops.concat([first.offsets[0], *shifted]), masks)


def null_row(ops: Primitives, like: Layout, beside: Array) -> Layout:
    """One null row of the form of `like`, on the device of `beside`."""

    def zeros(*shape: int, dtype: type = np.bool_) -> Array:
        return ops.constant(np.zeros(shape, dtype), beside)

    if like.offsets:
        nothing = slice_rows(ops, items(ops, like), 0, 0)
        return ragged(nothing, zeros(2, dtype=np.int64), {(0, OWN): zeros(1)})
    if like.is_opaque:
        return Layout(pa.nulls(1, like.values.type))
    shape = (1, *like.values.shape[1:])
    masks = {(depth, OWN): zeros(*shape[: depth + 1]) for depth in range(len(shape))}
    return Layout(ops.cast(zeros(*shape), DType(like.values.dtype)), (), masks)
