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

from merlin_arrow.backends.compiling import kernel
from merlin_arrow.backends.mixing import GAMMA, splitmix64

DEAL, SETTLE = range(2)
CHUNK_SHIFT = 40
"""A place in a chunked array is the chunk's number, shifted by this, plus a position in it."""
_POSITION = (1 << CHUNK_SHIFT) - 1
_AHEAD, _BAND, _SHORT = 16, 2048, 32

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


@intrinsic
def _load(_context: Any, _address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
        return builder.load(pointer, align=1)

    return types.int64(types.int64), generate


@numba.njit(inline="always")
def _scatter(target: int, source: int, places: _Indices, width: int, ahead: bool) -> None:
    if ahead:  # there are more streams of writes than the processor follows by itself
        for i in range(len(places)):
            _prefetch(target + places[i] * width + 192)
            _copy(target + places[i] * width, source + i * width, width)
    else:
        for i in range(len(places)):
            _copy(target + places[i] * width, source + i * width, width)


@numba.njit
def _scatter_rows(target: int, source: int, places: _Indices, width: int, ahead: bool) -> None:
    # With a constant width, the copy compiles to a single move.
    if width == 8:
        _scatter(target, source, places, 8, ahead)
    elif width == 4:
        _scatter(target, source, places, 4, ahead)
    elif width == 2:
        _scatter(target, source, places, 2, ahead)
    elif width == 1:
        _scatter(target, source, places, 1, ahead)
    else:
        _scatter(target, source, places, width, ahead)


@kernel("void(int64[:, ::1], uint32[::1], uint16[::1], int64, int64)", nogil=True)
def run_jobs(jobs: _Indices, slots: _Indices, places: _Indices, size: int, spare: int) -> None:
    """Each job is: kind, first row, rows, bytes a row, source address, target address.

    A bucket has `size` rows, and there is room for one at `spare`.
    """
    for job in jobs:
        kind, first, rows, width, source, target = job[0], job[1], job[2], job[3], job[4], job[5]
        if kind == DEAL:
            _scatter_rows(target, source, slots[first : first + rows], width, kind == DEAL)
            continue
        for start in range(0, len(places), size):
            local, bucket = places[start : start + size], target + start * width
            _copy(spare, bucket, len(local) * width)
            _scatter_rows(bucket, spare, local, width, kind == DEAL)


@kernel("void(uint32[::1], uint16[::1], int64[::1], uint32)", nogil=True)
def route(slots: _Indices, places: _Indices, next_slot: _Indices, size: np.uint32) -> None:
    """Turn the destinations in `slots` into the two steps that `run_jobs` takes."""
    for i in range(len(slots)):
        bucket = np.uint32(slots[i] // size)
        slot = np.uint64(next_slot[bucket])
        next_slot[bucket] += 1
        places[slot] = slots[i] - bucket * size
        slots[i] = slot


@numba.njit(inline="always")
def _address(table: int, chunks: int, place: int, count: int, width: int) -> int:
    """Of `count` entries from `place`, or -1 if the `table` of (address, length) lacks them."""
    chunk, position = place >> CHUNK_SHIFT, place & _POSITION
    if not (0 <= chunk < chunks and 0 <= count <= _load(table + 16 * chunk + 8) - position):
        return -1
    return _load(table + 16 * chunk) + position * width  # type: ignore[no-any-return]


@kernel("boolean(int64, int64[:, ::1], int64[::1], int64[::1], int64)", nogil=True)
def gather(target: int, chunks: _Indices, starts: _Indices, bounds: _Indices, width: int) -> bool:
    """Copy a run from each of `starts`, back to back, with the lengths between `bounds`.

    False if a run is out of range.
    """
    table, end = np.int64(chunks.ctypes.data), target + (bounds[-1] - bounds[0]) * width
    sources, sizes = np.empty(_BAND + _AHEAD, np.int64), np.empty(_BAND, np.int64)
    for first in range(0, len(starts), _BAND):
        # Checks go apart from copies, which they would slow by half. Empty runs drop out here.
        places, edges, count, total = starts[first : first + _BAND], bounds[first:], 0, 0
        is_short = True
        for i in range(len(places)):
            length = edges[i + 1] - edges[i]
            source = _address(table, len(chunks), places[i], length, width)
            if source < 0:
                return False
            sources[np.uint64(count)], sizes[np.uint64(count)] = source, length * width
            count, total = count + (length > 0), total + length * width
            if is_short:
                is_short = length * width <= _SHORT and (
                    _address(table, len(chunks), places[i], _SHORT, width) >= 0
                )
        if target + total > end:
            return False
        if is_short and target + total + _SHORT <= end:
            # With a constant size the copy is one move, and the next run covers the excess.
            for i in range(count):
                _prefetch(sources[np.uint64(i + _AHEAD)])
                _copy(target, sources[i], _SHORT)
                target += sizes[i]
            continue
        for i in range(count):
            _prefetch(sources[np.uint64(i + _AHEAD)])
            _copy(target, sources[i], sizes[i])
            target += sizes[i]
    return True


@kernel("boolean(int64[::1], int64[::1], int64[:, ::1], int64[::1], int64[::1])", nogil=True)
def descend(
    offsets: _Indices, inner: _Indices, chunks: _Indices, starts: _Indices, bounds: _Indices
) -> bool:
    """For runs of lists, whose offsets are in `chunks`: fill in their `offsets` laid back to back,
    and where each run's items start as `inner`. False if a run is out of range or offsets fall.
    """
    table = np.int64(chunks.ctypes.data)
    offsets[0] = total = done = 0
    for i in range(len(starts)):
        _prefetch(_address(table, len(chunks), starts[min(i + 2 * _AHEAD, len(starts) - 1)], 0, 8))
        count = bounds[i + 1] - bounds[i]
        source = _address(table, len(chunks), starts[i], count + 1, 8)
        if source < 0 or not 0 <= count < len(offsets) - done:
            return False
        last = _load(source)
        inner[i] = starts[i] & ~_POSITION | last
        for j in range(count):
            end = _load(source + 8 * j + 8)
            if not 0 <= last <= end <= _POSITION:
                return False
            total, last, done = total + end - last, end, done + 1
            offsets[np.uint64(done)] = total
    return True


@kernel("void(int64[::1], int64, int64, int64, uint32[::1])", nogil=True)
def interleave(sources: _Indices, target: int, rows: int, width: int, places: _Indices) -> None:
    """Write vectors as the columns of a matrix, in bands whose rows start at `places`."""
    count = len(sources)
    for first in range(0, rows, len(places)):
        band = places[: rows - first]
        for i in range(count):
            start = target + (first * count + i) * width
            _scatter_rows(start, sources[i] + first * width, band, width, np.bool_(False))


@kernel(
    "boolean(int64, int64, int64, int64[::1], int64[::1], int64, int64, int64, boolean)",
    nogil=True,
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


@kernel("void(uint32[::1], uint64, int64)", nogil=True)
def permute(out: _Indices, seed: np.uint64, first: int) -> None:
    """Fill `out` with the numbers from `first`, by inside-out Fisher-Yates on SplitMix64."""
    state, half = seed, np.uint64(32)
    for i in range(len(out)):
        bits = splitmix64(state)
        state += GAMMA
        # The high word of bits * (i + 1), from two halves so that nothing overflows.
        bound = np.uint64(i + 1)
        low = ((bits & np.uint64(0xFFFFFFFF)) * bound) >> half
        j = ((bits >> half) * bound + low) >> half
        out[i] = out[j]
        out[j] = first + i
