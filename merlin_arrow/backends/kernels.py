"""Compiled loops that release the GIL. They check nothing: call them through `scatter`.

They work on addresses, so one compiled function serves every dtype, and one call moves many
columns. That matters because a worker may wait milliseconds to get the GIL back after each call.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

ROWS, LENGTHS, ACCUMULATE, RUNS = range(4)

_Indices = NDArray[np.int64]


@intrinsic
def _pointer(_context: Any, _address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic
def _copy(_context: Any, _target: Any, _source: Any, _size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@numba.njit(inline="always")
def _int64s(address: int, count: int) -> Any:
    return numba.carray(_pointer(address), count, np.int64)


@numba.njit(inline="always")
def _scatter(target: int, source: int, places: _Indices, width: int) -> None:
    for i in range(len(places)):
        _copy(target + places[i] * width, source + i * width, width)


@numba.njit
def _scatter_rows(target: int, source: int, places: _Indices, width: int) -> None:
    # With a constant width, the copy compiles to a single move.
    if width == 8:
        _scatter(target, source, places, 8)
    elif width == 4:
        _scatter(target, source, places, 4)
    elif width == 2:
        _scatter(target, source, places, 2)
    elif width == 1:
        _scatter(target, source, places, 1)
    else:
        _scatter(target, source, places, width)


@numba.njit("void(int64[:, ::1], uint32[::1])", nogil=True, cache=True)
def run_jobs(jobs: _Indices, destinations: _Indices) -> None:
    """Each job: kind, first row, rows, bytes a value, source, target, and the offsets of both."""
    for job in jobs:
        kind, first, rows, width = job[0], job[1], job[2], job[3]
        source, target = job[4], job[5]
        places = destinations[first : first + rows]
        if kind == ROWS:
            _scatter_rows(target, source, places, width)
            continue
        old, new = _int64s(job[6], rows + 1), _int64s(job[7], len(destinations) + 1)
        if kind == LENGTHS:
            for i in range(rows):
                new[places[i] + 1] = old[i + 1] - old[i]
        elif kind == ACCUMULATE:
            total = new[0] = 0
            for i in range(1, len(new)):
                total += new[i]
                new[i] = total
        else:
            for i in range(rows):
                size = (old[i + 1] - old[i]) * width
                _copy(target + new[places[i]] * width, source + old[i] * width, size)


@numba.njit("void(int64[::1], int64, int64, int64)", nogil=True, cache=True)
def interleave(sources: _Indices, target: int, rows: int, width: int) -> None:
    """Write vectors as the columns of a matrix, a cache-sized band of rows at a time."""
    count = len(sources)
    places = np.arange(256) * count
    for first in range(0, rows, len(places)):
        band = places[: rows - first]
        for i in range(count):
            start = target + (first * count + i) * width
            _scatter_rows(start, sources[i] + first * width, band, width)


@numba.njit("void(uint32[::1], uint64)", nogil=True, cache=True)
def permute(out: _Indices, seed: np.uint64) -> None:
    """Fill `out` with a permutation: inside-out Fisher-Yates, driven by SplitMix64."""
    state, half = seed, np.uint64(32)
    for i in range(len(out)):
        state += np.uint64(0x9E3779B97F4A7C15)
        bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
        # The high word of bits * (i + 1), from two halves so that nothing overflows.
        bound = np.uint64(i + 1)
        low = ((bits & np.uint64(0xFFFFFFFF)) * bound) >> half
        j = ((bits >> half) * bound + low) >> half
        out[i] = out[j]
        out[j] = i
