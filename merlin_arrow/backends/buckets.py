"""Hash buckets. Models are trained on these ids, so they never change. Imports numba."""

from __future__ import annotations

import numba
import numpy as np
import pyarrow as pa
from numba import types

from merlin_arrow.backends.base import HostArray
from merlin_arrow.backends.compiling import kernel
from merlin_arrow.backends.memory import empty
from merlin_arrow.backends.mixing import splitmix64
from merlin_arrow.backends.text import BYTES, LARGE, OUT, WORDS, parts, words

_INT64 = np.dtype(np.int64)


@kernel(types.void(WORDS, BYTES, OUT), nogil=True)
def _fnv1a(offsets: HostArray, data: HostArray, out: HostArray) -> None:
    for i in range(len(out)):
        state = np.uint64(0xCBF29CE484222325)
        for j in range(offsets[i], offsets[i + 1]):
            state = (state ^ np.uint64(data[np.uint64(j)])) * np.uint64(0x100000001B3)
        out[i] = np.int64(state)


@numba.njit(inline="always")
def _high_word(a: np.uint64, b: np.uint64) -> np.uint64:
    """Of `a * b`, from halves, which vector instructions can multiply."""
    half, low = np.uint64(32), np.uint64(0xFFFFFFFF)
    middle = (a >> half) * (b & low) + ((a & low) * (b & low) >> half)
    carry = ((a & low) * (b >> half) + (middle & low)) >> half
    return (a >> half) * (b >> half) + (middle >> half) + carry


@kernel(types.void(WORDS, types.uint64, types.uint64, OUT), nogil=True)
def _spread(keys: HostArray, count: np.uint64, first: np.uint64, out: HostArray) -> None:
    """`splitmix64(key) % count + first`, by Barrett's reduction, which spares the division."""
    inverse = ~np.uint64(0) // count
    for i in range(len(out)):
        bits = splitmix64(np.uint64(keys[i]))
        rest = bits - _high_word(bits, inverse) * count  # the quotient is at most 1 too small
        out[i] = (rest - count if rest >= count else rest) + first


def buckets_of(values: HostArray | pa.Array, count: int, first: int) -> HostArray:
    """The bucket of each integer, by its low 64 bits, or of each string, by its FNV-1a."""
    out = empty((len(values),), _INT64)
    if not len(out):
        return out
    if isinstance(values, pa.Array):
        text = parts(values if values.type in LARGE else values.cast(pa.large_binary()))
        _fnv1a(*text, keys := empty(out.shape, _INT64))
    else:
        keys = words(values)
    _spread(keys, count, first, out)
    return out
