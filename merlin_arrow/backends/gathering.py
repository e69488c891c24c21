"""Looking up rows and strings by id. Any id is safe, but callers check the range. Imports numba."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from numba import types

from merlin_arrow.backends.base import HostArray
from merlin_arrow.backends.compiling import kernel
from merlin_arrow.backends.kernels import _copy, _prefetch
from merlin_arrow.backends.memory import empty
from merlin_arrow.backends.text import BYTES, OUT, WORDS, parts, words

_INT64, _UINT8 = np.dtype(np.int64), np.dtype(np.uint8)
_AHEAD, PIECE = 16, 32


@kernel(types.void(BYTES, types.int64, WORDS, types.uint8[::1]), nogil=True)
def _rows(table: HostArray, width: int, ids: HostArray, out: HostArray) -> None:
    source, target = np.int64(table.ctypes.data), np.int64(out.ctypes.data)
    last = np.uint64(len(table) // width - 1)
    for i in range(len(ids)):
        ahead = source + ids[min(i + _AHEAD, len(ids) - 1)] * width
        _prefetch(ahead)
        _prefetch(ahead + width // 2)
        _prefetch(ahead + width - 1)
        row = source + np.int64(min(np.uint64(ids[i]), last)) * width
        at = 0
        while at < width - PIECE:
            _copy(target + at, row + at, PIECE)
            at += PIECE
        _copy(target + width - PIECE, row + width - PIECE, PIECE)
        target += width


class Rows:
    """A contiguous table whose rows have `PIECE` bytes or more."""

    def __init__(self, table: HostArray) -> None:
        self._shape, self._dtype, self._width = table.shape[1:], table.dtype, table[0].nbytes
        if self._width < PIECE or not table.flags.c_contiguous:
            raise ValueError("The rows are too narrow or not contiguous")
        self._bytes = np.asarray(table).reshape(-1).view(_UINT8)

    def take(self, ids: HostArray) -> HostArray:
        out = empty((len(ids) * self._width,), _UINT8)
        _rows(self._bytes, self._width, words(ids), out)
        return np.ndarray((len(ids), *self._shape), self._dtype, out)


@kernel(
    [types.boolean(x[::1], WORDS, types.uint64, x[::1]) for x in (types.int32, types.int64)],
    nogil=True,
)
def _numbers(table: HostArray, ids: HostArray, first: np.uint64, out: HostArray) -> bool:
    last, is_inside = np.uint64(len(table) - 1), True
    for i in range(len(ids)):
        at = np.uint64(ids[i])
        if at > last:
            return False
        is_inside &= bool(first <= at)
        out[i] = table[at]
    return is_inside


def take_numbers(table: HostArray, ids: HostArray, first: int) -> tuple[HostArray, bool]:
    """Of int32 or int64, up to any id out of range; and whether all are in it, from `first` on."""
    out = empty(ids.shape, table.dtype)
    return out, _numbers(table, words(ids), first, out)


@kernel(types.void(WORDS, WORDS, OUT, OUT), nogil=True)
def _measure(offsets: HostArray, ids: HostArray, starts: HostArray, ends: HostArray) -> None:
    total, last = 0, np.uint64(len(offsets) - 2)
    ends[0] = 0
    for i in range(len(ids)):
        at = min(np.uint64(ids[i]), last)
        starts[i] = start = offsets[at]
        total += offsets[at + np.uint64(1)] - start
        ends[i + 1] = total


@kernel(types.void(BYTES, WORDS, WORDS, types.uint8[::1]), nogil=True)
def _strings(data: HostArray, starts: HostArray, ends: HostArray, out: HostArray) -> None:
    source, target = np.int64(data.ctypes.data), np.int64(out.ctypes.data)
    most, room = len(data) - PIECE, len(out) - PIECE
    for i in range(len(starts)):
        _prefetch(source + starts[np.uint64(min(i + _AHEAD, len(starts) - 1))])
        start, at, size = starts[i], ends[i], ends[i + 1] - ends[i]
        # With a constant size the copy is one move, and the next string covers the excess.
        if size <= PIECE and start <= most and at <= room:
            _copy(target + at, source + start, PIECE)
        elif size:  # or else the compiler joins the two calls
            _copy(target + at, source + start, size)


class Strings:
    """Large strings or binary, at least one."""

    def __init__(self, values: pa.Array) -> None:
        self._type, (self._offsets, self._data) = values.type, parts(values)

    def take(self, ids: HostArray, present: HostArray | None) -> pa.Array:
        """With nulls where `present` is false."""
        starts, ends = empty((len(ids),), _INT64), empty((len(ids) + 1,), _INT64)
        _measure(self._offsets, words(ids), starts, ends)
        _strings(self._data, starts, ends, out := empty((int(ends[-1]),), _UINT8))
        bits = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
        buffers = [bits, pa.py_buffer(ends), pa.py_buffer(out)]
        return pa.Array.from_buffers(self._type, len(ids), buffers)
