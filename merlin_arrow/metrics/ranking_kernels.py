"""Compiled loops over queries. They trust their offsets and sizes. Imports numba.

Both ways in, from scores and from ranked ids, describe the top of a query as blocks of tied
items. `_measure` alone turns blocks into metrics.
"""

from __future__ import annotations

import numba
import numpy as np
from numba import types

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.compiling import kernel
from merlin_arrow.metrics.kernels import FLOATS, INTEGERS, OUT, OUT_INTEGERS

PRECISION, RECALL, HIT_RATE, MRR, MAP, NDCG = range(6)
# The rows of the work space. A block is described at the rank where it starts.
_SIZE, _HITS, _GAIN, _TOP, _IDEAL = range(6, 11)
WORK_ROWS = 11

_MATRIX = types.float64[:, ::1]
_MEASURES = (INTEGERS, INTEGERS, FLOATS, _MATRIX, _MATRIX)


@numba.njit(_nrt=False)
def _sink(heap: HostArray, size: int, at: int, value: float) -> None:
    """Put `value` at or below `at`, in the heap that has its least value first."""
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += heap[min(child + 1, size - 1)] < heap[child]
        if heap[child] >= value:
            break
        heap[at], at = heap[child], child
    heap[at] = value


@kernel(types.void(FLOATS, OUT), _nrt=False)
def _largest(values: HostArray, top: HostArray) -> None:
    """Fill `top` with the largest of `values`, in descending order."""
    k = len(top)
    for i in range(k - 1, -1, -1):
        _sink(top, k, i, values[i])
    for i in range(k, len(values)):
        if values[i] > top[0]:
            _sink(top, k, np.int64(0), values[i])
    for size in range(k - 1, 0, -1):
        last, top[size] = top[size], top[0]
        _sink(top, size, np.int64(0), last)


@kernel(types.int64(FLOATS, types.float64, types.boolean), _nrt=False)
def _counted(values: HostArray, score: float, with_ties: bool) -> int:
    """How many of `values` are above `score`."""
    count = 0
    for i in range(len(values)):
        count += (values[i] > score) | (with_ties & (values[i] == score))
    return count


@kernel(types.int64(FLOATS, types.float64, types.boolean), _nrt=False)
def _searched(values: HostArray, score: float, with_ties: bool) -> int:
    """`_counted`, for values that descend to one that does not count."""
    count, span = 0, len(values)
    while span > 1:
        half = span >> 1
        value = values[count + half - 1]
        count += half * ((value > score) | (with_ties & (value == score)))
        span -= half
    return count


@numba.njit(error_model="numpy", _nrt=False)
def _measure(
    query: int,
    depth: int,
    gains: HostArray,
    relevant: int,
    kinds: HostArray,
    cuts: HostArray,
    discounts: HostArray,
    work: HostArray,
    out: HostArray,
) -> None:
    """Each metric's mean over the orders of the blocks that cover the first `depth` ranks."""
    ideal_depth, ideal = min(relevant, len(discounts)), 0.0
    _largest(gains[:relevant], work[_IDEAL, :ideal_depth])
    for rank in range(ideal_depth):
        ideal += work[_IDEAL, rank] * discounts[rank]
        work[_IDEAL, rank] = ideal

    first, before, missed = 0, 0.0, 1.0
    found = reciprocal = precisions = gained = 0.0
    while first < depth:
        size, hits = work[_SIZE, first], work[_HITS, first]
        for rank in range(first, min(first + int(size), depth)):
            if hits:
                ahead, chance = rank - first, hits / size
                found = before + hits * (ahead + 1) / size
                gained += work[_GAIN, first] / size * discounts[rank]
                # Given a hit here, each place ahead in the block holds one of its other hits.
                others = ahead * (hits - 1) / (size - 1) if ahead else 0.0
                precisions += chance * (before + 1 + others) / (rank + 1)
                is_first = missed * min(hits / (size - ahead), 1.0)
                reciprocal += is_first / (rank + 1)
                missed -= is_first
            work[PRECISION, rank] = work[RECALL, rank] = found
            work[HIT_RATE, rank], work[MRR, rank] = 1 - missed, reciprocal
            work[MAP, rank], work[NDCG, rank] = precisions, gained
        first, before = first + int(size), before + hits

    for metric in range(len(kinds)):
        kind, k, whole = kinds[metric], cuts[metric], 1.0
        if kind == PRECISION:
            whole = k
        elif kind == RECALL:
            whole = relevant
        elif kind == MAP:
            whole = min(k, relevant)
        elif kind == NDCG:
            whole = work[_IDEAL, min(k, relevant) - 1]
        out[metric, query] = work[kind, min(k, depth) - 1] / whole if depth else 0.0
    out[len(kinds), query] = 1.0


@kernel(types.void(FLOATS, FLOATS, INTEGERS, types.int64, *_MEASURES), nogil=True)
def from_scores(
    labels: HostArray,
    scores: HostArray,
    offsets: HostArray,
    longest: int,
    kinds: HostArray,
    cuts: HostArray,
    discounts: HostArray,
    work: HostArray,
    out: HostArray,
) -> None:
    """Fill zeroed `out` with a row for each metric, and a last that is 1 if any label is not 0."""
    gains, theirs = np.empty(longest), np.empty(longest)
    for query in range(len(offsets) - 1):
        start, stop, relevant = offsets[query], offsets[query + 1], 0
        for i in range(np.uint64(start), np.uint64(stop)):
            gains[relevant], theirs[relevant] = labels[i], scores[i]
            relevant += labels[i] > 0
        if not relevant:
            continue
        depth = min(stop - start, len(discounts))
        among, top = scores[start:stop], work[_TOP, :depth]
        work[_SIZE, :depth], work[_HITS, :depth], work[_GAIN, :depth] = 1.0, 0.0, 0.0
        # Counting is vectorised, so it beats a heap unless many items are relevant.
        by_heap = (relevant - 8) * len(among) > 1000 * depth
        if by_heap:
            _largest(among, top)
        for i in range(relevant):
            if by_heap and theirs[i] < top[-1]:
                continue
            first = (
                _searched(top, theirs[i], False) if by_heap else _counted(among, theirs[i], False)
            )
            if first >= depth:
                continue
            if not work[_HITS, first]:
                is_in_top = by_heap and theirs[i] > top[-1]  # the last block may go on past k
                end = (
                    _searched(top, theirs[i], True)
                    if is_in_top
                    else _counted(among, theirs[i], True)
                )
                work[_SIZE, first] = end - first
            work[_HITS, first] += 1.0
            work[_GAIN, first] += gains[i]
        _measure(query, depth, gains, relevant, kinds, cuts, discounts, work, out)


@numba.njit(inline="always")
def _slot(slots: HostArray, shift: int, query: int, item: int) -> int:
    """Where `item` is or belongs, in a hash table whose slots are: query, item, position."""
    at = np.int64((np.uint64(item) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(shift))
    while slots[at, 0] == query and slots[at, 1] != item:
        at = (at + 1) & (len(slots) - 1)
    return at  # type: ignore[return-value]


@kernel(
    types.void(INTEGERS, FLOATS, INTEGERS, INTEGERS, INTEGERS, types.int64, *_MEASURES),
    nogil=True,
)
def from_ids(
    wanted: HostArray,
    grades: HostArray,
    wanted_offsets: HostArray,
    ranked: HostArray,
    ranked_offsets: HostArray,
    longest: int,
    kinds: HostArray,
    cuts: HostArray,
    discounts: HostArray,
    work: HostArray,
    out: HostArray,
) -> None:
    """`from_scores` for lists of ids. Without `grades`, every wanted id has the gain 1."""
    bits = 8
    while 1 << bits < 4 * longest:
        bits += 1
    gains, slots = np.empty(longest), np.full((1 << bits, 3), -1)
    for query in range(len(wanted_offsets) - 1):
        relevant = 0
        for i in range(wanted_offsets[query], wanted_offsets[query + 1]):
            at, gain = _slot(slots, 64 - bits, query, wanted[i]), grades[i] if len(grades) else 1.0
            if slots[at, 0] == query:
                gains[slots[at, 2]] = max(gains[slots[at, 2]], gain)
            elif gain:
                slots[at, 0], slots[at, 1], slots[at, 2] = query, wanted[i], relevant
                gains[relevant] = gain
                relevant += 1
        if not relevant:
            continue
        start = ranked_offsets[query]
        depth = min(ranked_offsets[query + 1] - start, len(discounts))
        for rank in range(depth):
            at = _slot(slots, 64 - bits, query, ranked[start + rank])
            work[_SIZE, rank], work[_HITS, rank] = 1.0, 0.0
            if slots[at, 0] == query and slots[at, 2] >= 0:
                work[_HITS, rank], work[_GAIN, rank] = 1.0, gains[slots[at, 2]]
                slots[at, 2] = -1  # a repeat is no second hit
        _measure(query, depth, gains, relevant, kinds, cuts, discounts, work, out)


@kernel(types.void(INTEGERS, INTEGERS, OUT_INTEGERS, OUT_INTEGERS), nogil=True)
def gather_runs(groups: HostArray, offsets: HostArray, free: HostArray, order: HostArray) -> None:
    """List the items of each run with those of its group, whose next free place is in `free`."""
    for run in range(len(groups)):
        for i in range(offsets[run], offsets[run + 1]):
            order[free[groups[run]]] = i
            free[groups[run]] += 1
