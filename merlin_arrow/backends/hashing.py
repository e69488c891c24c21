"""A hash table over Arrow values that is built once and probed many times. Imports numba."""

from __future__ import annotations

import numba
import numpy as np
import pyarrow as pa
from numba import types
from numpy.typing import NDArray

_Int64s = NDArray[np.int64]
_BYTES, WORDS = (types.Array(kind, 1, "C", readonly=True) for kind in (types.uint8, types.int64))
_SLOTS = types.int64[:, ::1]
_BLOCK = 64


@numba.njit(inline="always")
def _slot(key: int, mask: int) -> int:
    mixed = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64(mixed >> np.uint64(32)) & mask  # type: ignore[return-value]


@numba.njit(types.void(WORDS, _BYTES, types.int64[::1]), nogil=True, cache=True)
def _digest(offsets: _Int64s, data: NDArray[np.uint8], out: _Int64s) -> None:
    """FNV-1a of each string. Hash buckets are built on it, so it never changes."""
    for i in range(len(out)):
        state = np.uint64(0xCBF29CE484222325)
        for j in range(offsets[i], offsets[i + 1]):
            state = (state ^ np.uint64(data[j])) * np.uint64(0x100000001B3)
        out[i] = np.int64(state)


@numba.njit(types.void(_SLOTS, WORDS), nogil=True, cache=True)
def _insert(slots: _Int64s, keys: _Int64s) -> None:
    """Each slot is a key and its position, or -1. There are always slots to spare."""
    mask = len(slots) - 1
    for position in range(len(keys)):
        at = _slot(keys[position], mask)
        while slots[at, 1] >= 0:
            at = (at + 1) & mask
        slots[at, 0], slots[at, 1] = keys[position], position


@numba.njit(inline="always")
def _same(
    a: _Int64s, text: NDArray[np.uint8], i: int, b: _Int64s, other: NDArray[np.uint8], j: int
) -> bool:
    if a[i + 1] - a[i] != b[j + 1] - b[j]:
        return False
    differences = 0
    for k in range(a[i + 1] - a[i]):
        differences |= text[a[i] + k] ^ other[b[j] + k]
    return differences == 0


@numba.njit(
    types.void(_SLOTS, WORDS, WORDS, _BYTES, WORDS, _BYTES, types.int64[::1]),
    nogil=True,
    cache=True,
)
def _probe(
    slots: _Int64s,
    keys: _Int64s,
    offsets: _Int64s,
    data: NDArray[np.uint8],
    known_offsets: _Int64s,
    known_data: NDArray[np.uint8],
    out: _Int64s,
) -> None:
    """With offsets, the keys are digests, and the strings themselves must match too."""
    mask, is_text = len(slots) - 1, len(offsets) > 0
    for first in range(0, len(keys), _BLOCK):
        block = range(first, min(first + _BLOCK, len(keys)))
        for i in block:  # no branch depends on these loads, so their cache misses overlap
            out[i] = slots[_slot(keys[i], mask), 1]
        for i in block:
            at, position = _slot(keys[i], mask), out[i]
            while position >= 0 and not (
                slots[at, 0] == keys[i]
                and (not is_text or _same(offsets, data, i, known_offsets, known_data, position))
            ):
                at = (at + 1) & mask
                position = slots[at, 1]
            out[i] = position


def keys_of(values: pa.Array) -> tuple[_Int64s, _Int64s, NDArray[np.uint8]]:
    """The keys, offsets and bytes of 64-bit values or of large binary."""
    buffers, first, count = values.buffers(), values.offset, len(values)
    if len(buffers) == 2:
        keys = np.frombuffer(buffers[1], np.int64, count, first * 8)
        return keys, np.zeros(0, np.int64), np.zeros(0, np.uint8)
    values.validate(full=True)
    offsets = np.frombuffer(buffers[1], np.int64, count + 1, first * 8)
    data, keys = np.frombuffer(buffers[2] or b"", np.uint8), np.empty(count, np.int64)
    _digest(offsets, data, keys)
    return keys, offsets, data


class HashTable:
    """Finds values among distinct `known` ones, which are not empty and have no nulls."""

    def __init__(self, known: pa.Array) -> None:
        if known.type != pa.large_binary() and known.type.bit_width != 64:
            raise TypeError(f"Cannot hash {known.type}")
        keys, *self._text = keys_of(known)
        self._type = known.type
        self._slots = np.full((2 << len(known).bit_length(), 2), -1, np.int64)
        _insert(self._slots, keys)

    def positions(self, values: pa.Array) -> _Int64s:
        """Where each value is among the known ones, or -1. Arbitrary for a null."""
        if values.type != self._type:
            raise TypeError(f"Expected {self._type}, not {values.type}")
        out = np.empty(len(values), np.int64)
        if len(values):
            _probe(self._slots, *keys_of(values), *self._text, out)
        return out
