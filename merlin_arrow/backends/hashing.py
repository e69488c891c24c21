"""A hash table of numbers or strings that is built once and probed many times. Imports numba."""

from __future__ import annotations

import numba
import numpy as np
import pyarrow as pa
from numba import types

from merlin_arrow.backends.base import HostArray
from merlin_arrow.backends.compiling import kernel
from merlin_arrow.backends.kernels import _prefetch
from merlin_arrow.backends.memory import empty
from merlin_arrow.backends.mixing import GAMMA, splitmix64
from merlin_arrow.backends.text import BYTES, OUT, WORD, WORDS, load, parts, same, span, word, words

SLOTS = types.int64[:, ::1]
_INT64 = np.dtype(np.int64)
_BLOCK = 1024
AHEAD = 16
"""How many entries early a kernel asks for the memory that it will read."""


@numba.njit(inline="always")
def home(key: int, mask: int) -> np.uint64:
    """The first slot to try. Unsigned, so that numba does not test it for a negative index."""
    return np.uint64(splitmix64(np.uint64(key))) & np.uint64(mask)


@kernel(types.void(WORDS, BYTES, OUT), nogil=True)
def _digest(offsets: HostArray, data: HostArray, out: HostArray) -> None:
    """A key for each string. Strings that differ may have the same."""
    text = span(data)
    for i in range(len(out)):
        at, end = offsets[i], offsets[i + 1]
        state = np.uint64(end - at) * GAMMA
        if end - at >= WORD:
            while at < end - WORD:
                state = splitmix64(state ^ load(text[0] + at))
                at += WORD
            state ^= load(text[0] + end - WORD)
        elif at < end:
            state ^= word(text, at, end)
        out[i] = state  # which `home` mixes once more


@kernel(types.boolean(SLOTS, WORDS), nogil=True)
def insert(slots: HostArray, keys: HostArray) -> bool:
    """Whether all keys differ. A slot is a key and its position, or -1, and some stay free."""
    mask, is_distinct = len(slots) - 1, True
    for position in range(len(keys)):
        at = np.int64(home(keys[position], mask))
        while slots[at, 1] >= 0:
            is_distinct &= slots[at, 0] != keys[position]
            at = (at + 1) & mask
        slots[at, 0], slots[at, 1] = keys[position], position
    return is_distinct


@kernel(types.void(SLOTS, WORDS, types.int64, OUT), nogil=True)
def _probe(slots: HostArray, keys: HostArray, first: int, out: HostArray) -> None:
    """In rounds over the keys not yet settled. No branch waits for a load, so misses overlap.

    `out` may be `keys`.
    """
    mask, scratch = np.uint64(len(slots) - 1), np.empty((3, _BLOCK), np.uint64)
    rows, wanted, places = scratch[0], scratch[1], scratch[2]
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK]
        for j in range(len(block)):
            rows[j], wanted[j], places[j] = start + j, block[j], home(block[j], mask)
        left = len(block)
        while left:
            kept = np.uint64(0)
            for j in range(left):
                i, key, at = rows[j], wanted[j], places[j]
                position, is_other = slots[at, 1], np.uint64(slots[at, 0]) != key
                out[i] = first + position
                rows[kept], wanted[kept], places[kept] = i, key, (at + np.uint64(1)) & mask
                kept += np.uint64(is_other & (position >= 0))
            left = np.int64(kept)  # type: ignore[assignment]


@kernel(types.boolean(WORDS, BYTES, WORDS, BYTES, types.int64, OUT), nogil=True)
def confirm(
    offsets: HostArray,
    data: HostArray,
    known_offsets: HostArray,
    known_data: HostArray,
    first: int,
    out: HostArray,
) -> bool:
    """Unmatch each string that has only its digest in common with a known one. True if none."""
    text, known, bounds = span(data), span(known_data), np.int64(known_offsets.ctypes.data)
    last, is_right, one = len(out) - 1, True, np.uint64(1)
    for i in range(len(out)):
        far, near = np.uint64(min(i + 2 * AHEAD, last)), np.uint64(min(i + AHEAD, last))
        _prefetch(bounds + 8 * (out[far] - first))
        _prefetch(known[0] + known_offsets[np.uint64(max(out[near] - first, 0))])
        j = np.uint64(out[i] - first)
        if out[i] >= first and not same(
            text, offsets[i], offsets[i + 1], known, known_offsets[j], known_offsets[j + one]
        ):
            out[i], is_right = first - 1, False
    return is_right


def free_slots(keys: int) -> HostArray:
    """Enough that this many keys fill less than half."""
    return np.full((2 << keys.bit_length(), 2), -1, _INT64)


def keys_of(values: HostArray | pa.Array) -> tuple[HostArray, tuple[HostArray, ...]]:
    """The keys of integers, 64-bit Arrow values or large strings; and the `parts` of strings."""
    if isinstance(values, np.ndarray):
        return words(values), ()
    if values.type.num_buffers == 2 and values.type.bit_width == 64:
        return np.frombuffer(values.buffers()[1], _INT64, len(values), values.offset * 8), ()
    text, keys = parts(values), empty((len(values),), _INT64)
    _digest(*text, keys)
    return keys, text


class HashTable:
    """Finds values among distinct `known` ones, which are not empty and have no nulls."""

    def __init__(self, known: pa.Array) -> None:
        keys, self._text = keys_of(known)
        self._slots = free_slots(len(keys))
        self.is_usable: bool = insert(self._slots, keys)
        """False if two known strings have one digest, so that the second would not be found."""

    def positions(self, values: HostArray | pa.Array, first: int) -> HostArray:
        """Where each value is, counted from `first`, or else `first - 1`. Arbitrary for a null."""
        if not len(values):
            return np.zeros(0, _INT64)
        keys, text = keys_of(values)
        out = keys if text else empty(keys.shape, _INT64)
        _probe(self._slots, keys, first, out)
        if text or self._text:
            confirm(*text, *self._text, first, out)
        return out
