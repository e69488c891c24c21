"""Counting distinct values a table at a time, and ranking them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.deferred import may_import
from merlin_arrow.errors import SchemaError
from merlin_arrow.schema import DType
from merlin_arrow.schema.dtype import TEXT_KINDS
from merlin_arrow.table.innermost import Values

# What Arrow loses to the kernels on a string, in the elements that `may_import` counts.
_STRING_COST = 8
_MOST_IN_16_BITS = 2**16 - 1


class Tally(NamedTuple):
    """Distinct values, and how often each was seen."""

    values: pa.Array
    counts: HostArray
    is_sorted: bool = False


def tally_of(given: Values) -> Tally:
    """Nulls, NaN and padding do not count."""
    if given.dtype.is_integer:
        numbers = given.array if given.absent is None else given.array[~given.absent]
        if len(numbers):
            distinct, counts = _counted(numbers)
            return Tally(_shared(distinct, given.dtype.arrow), counts, is_sorted=True)
    values = given.array if given.flat.is_opaque else without_nan(given.to_arrow())
    if given.padding is not None:
        values = values.filter(~given.padding)
    values = values.drop_null() if values.null_count else values
    if found := _numbered(values):
        return Tally(found[0], np.bincount(found[1]))
    distinct, counts = pc.value_counts(values).flatten()
    return Tally(distinct, np.asarray(counts))


def _counted(numbers: HostArray) -> tuple[HostArray, HostArray]:
    low, high = int(numbers.min()), int(numbers.max())
    if high - low < len(numbers) and high < 2**63:
        counts = np.bincount(np.subtract(numbers, low, dtype=np.int64, casting="unsafe"))
        seen = (counts > 0).nonzero()[0]
        return (seen + low).astype(numbers.dtype), counts[seen]
    ordered = np.sort(numbers)
    is_edge = np.empty(len(ordered) + 1, np.bool_)
    is_edge[0] = is_edge[-1] = True
    np.not_equal(ordered[1:], ordered[:-1], out=is_edge[1:-1])
    edges = is_edge.nonzero()[0]
    return ordered[edges[:-1]], edges[1:] - edges[:-1]


def merged(tallies: list[Tally]) -> Tally:
    """One tally of all. Integers of any width go together, and no other two types do."""
    tallies = [tally for tally in tallies if len(tally.values)] or tallies[:1]
    if len(tallies) == 1:
        return tallies[0]
    kinds = {tally.values.type for tally in tallies}
    error = SchemaError(f"One vocabulary cannot hold {sorted(map(str, kinds))}", "Cast them first.")
    is_whole = any(map(pa.types.is_integer, kinds))
    # pandas makes floats of the integers in any chunk that has a null.
    widened = {pa.float64(): pa.int64()} if is_whole else {}
    if len({"int" if pa.types.is_integer(widened.get(x, x)) else x for x in kinds}) > 1:
        raise error
    try:
        alike = [
            pa.table({"values": x.cast(widened.get(x.type, x.type)), "counts": counts})
            for x, counts, _ in tallies
        ]
        joined = pa.concat_tables(alike, promote_options="permissive")
    except pa.ArrowInvalid as cause:
        raise error from cause
    values, counts = (part.combine_chunks() for part in joined.columns)
    if not (found := _numbered(values)):
        encoded = values.dictionary_encode()
        found = encoded.dictionary, np.asarray(encoded.indices)
    np.add.at(sums := np.zeros(len(found[0]), np.int64), found[1], np.asarray(counts))
    return Tally(found[0], sums)


def _numbered(values: pa.Array) -> tuple[pa.Array, HostArray] | None:
    if not _suits_the_kernels(values):
        return None
    from merlin_arrow.backends.counting import numbered

    return numbered(values)


def ranked(tally: Tally, least: int, most: int | None) -> tuple[pa.Array, pa.Array]:
    """Up to `most` values seen `least` times or more, and their counts. Ties go by value."""
    values, counts, is_sorted = tally
    if least > 1:
        kept = (counts >= least).nonzero()[0]
        values, counts = _taken(values, kept), counts[kept]
    if is_sorted:
        order = _commonest_first(counts)[:most]
    else:
        by_value = _sorting(values)
        order = by_value[_commonest_first(counts[by_value])[:most]]
    return _taken(values, order), _shared(counts[order], pa.int64())


def _sorting(values: pa.Array) -> HostArray:
    if _suits_the_kernels(values):
        from merlin_arrow.backends.counting import text_order

        return text_order(values)
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return np.asarray(values).argsort()
    return np.asarray(pc.array_sort_indices(values), np.int64)


def _commonest_first(counts: HostArray) -> HostArray:
    # numpy has a radix sort for 16 bits, after which only the few greater counts are out of order.
    clipped = np.minimum(counts, _MOST_IN_16_BITS).astype(np.uint16)
    order = (~clipped).argsort(kind="stable")
    if greater := np.count_nonzero(clipped == _MOST_IN_16_BITS):
        order[:greater] = order[(-counts[order[:greater]]).argsort(kind="stable")]
    return order


def without_nan(values: pa.Array) -> pa.Array:
    """Floats as float64, with null for NaN."""
    if not pa.types.is_floating(values.type):
        return values
    wide = pc.add(values.cast(pa.float64()), 0.0)  # which makes -0.0 the same as 0.0
    return pc.if_else(pc.is_nan(wide), None, wide)


def _suits_the_kernels(values: pa.Array) -> bool:
    is_text = DType(values.type).name in TEXT_KINDS
    return is_text and len(values) > 0 and may_import("counting", _STRING_COST * len(values))


def _taken(values: pa.Array, rows: HostArray) -> pa.Array:
    return values.take(_shared(np.ascontiguousarray(rows), pa.int64()))


def _shared(numbers: HostArray, kind: pa.DataType) -> pa.Array:
    return pa.Array.from_buffers(kind, len(numbers), [None, pa.py_buffer(numbers)])
