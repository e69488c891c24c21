"""Compiled loops that release the GIL. They trust their addresses: call them through `scatter`.

They work on addresses, so one compiled function serves every dtype, and one call moves many
columns. That matters because a worker may wait milliseconds to get the GIL back after each call.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

DEAL, SETTLE = range(2)
BUCKET_ROWS = 1 << 15

_Indices = NDArray[np.int64]


@intrinsic
def _prefetch(_context: Any, _address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, int32 = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        read, keep, data = int32(0), int32(3), int32(1)
        builder.call(hint, [builder.inttoptr(args[0], pointer), read, keep, data])

    return types.void(types.int64), generate


@intrinsic
def _copy(_context: Any, _target: Any, _source: Any, _size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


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


@numba.njit("void(int64[:, ::1], uint32[::1], uint32[::1], uint8[::1])", nogil=True, cache=True)
def run_jobs(jobs: _Indices, slots: _Indices, places: _Indices, scratch: _Indices) -> None:
    """Each job is: kind, first row, rows, bytes a row, source address, target address."""
    spare = np.int64(scratch.ctypes.data)
    for job in jobs:
        kind, first, rows, width, source, target = job[0], job[1], job[2], job[3], job[4], job[5]
        if kind == DEAL:
            _scatter_rows(target, source, slots[first : first + rows], width)
            continue
        for start in range(0, len(places), BUCKET_ROWS):
            local, bucket = places[start : start + BUCKET_ROWS], target + start * width
            _copy(spare, bucket, len(local) * width)
            _scatter_rows(bucket, spare, local, width)


@numba.njit("void(uint32[::1], uint32[::1], int64[::1])", nogil=True, cache=True)
def route(slots: _Indices, places: _Indices, next_slot: _Indices) -> None:
    """Turn the destinations in `slots` into the two steps that `run_jobs` takes."""
    for i in range(len(slots)):
        bucket = slots[i] // BUCKET_ROWS
        slot = next_slot[bucket]
        next_slot[bucket] += 1
        places[slot] = slots[i] % BUCKET_ROWS
        slots[i] = slot


@numba.njit("boolean(int64[::1], int64[::1], int64)", nogil=True, cache=True)
def in_range(starts: _Indices, offsets: _Indices, total: int) -> bool:
    """Whether the runs that `gather` would copy lie within `total` entries."""
    for i in range(len(starts)):
        if not (
            offsets[i] <= offsets[i + 1] and 0 <= starts[i] <= total + offsets[i] - offsets[i + 1]
        ):
            return False
    return True


@numba.njit("void(int64, int64[::1], int64[::1], int64)", nogil=True, cache=True)
def gather(target: int, sources: _Indices, offsets: _Indices, width: int) -> None:
    """Copy a run from each address in `sources`, back to back; `offsets` give their lengths."""
    for i in range(len(sources)):
        _prefetch(sources[min(i + 16, len(sources) - 1)])
        size = (offsets[i + 1] - offsets[i]) * width
        _copy(target, sources[i], size)
        target += size


@numba.njit("void(int64[::1], int64, int64, int64, uint32[::1])", nogil=True, cache=True)
def interleave(sources: _Indices, target: int, rows: int, width: int, places: _Indices) -> None:
    """Write vectors as the columns of a matrix, in bands whose rows start at `places`."""
    count = len(sources)
    for first in range(0, rows, len(places)):
        band = places[: rows - first]
        for i in range(count):
            start = target + (first * count + i) * width
            _scatter_rows(start, sources[i] + first * width, band, width)


@numba.njit(
    "boolean(int64, int64, int64, int64[::1], int64[::1], int64, int64, int64, boolean)",
    nogil=True,
    cache=True,
)
def pad(
    target: int,
    source: int,
    blank: int,
    starts: _Indices,
    counts: _Indices,
    total: int,
    size: int,
    width: int,
    at_end: bool,
) -> bool:
    """Lay a run into each row, and the row `blank` around it. False if a run is out of range."""
    for i in range(len(starts)):
        if not (0 <= counts[i] <= size and 0 <= starts[i] <= total - counts[i]):
            return False
        used, spare = counts[i] * width, (size - counts[i]) * width
        _copy(target + spare if at_end else target, source + starts[i] * width, used)
        _copy(target if at_end else target + used, blank, spare)
        target += used + spare
    return True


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
