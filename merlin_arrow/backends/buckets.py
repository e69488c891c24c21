"""Hash buckets. Models are trained on these ids, so they never change. Imports numba."""

from __future__ import annotations

import numba
import numpy as np
import pyarrow as pa
from numba import types

from merlin_arrow.backends.base import HostArray
from merlin_arrow.backends.hashing import WORDS, keys_of
from merlin_arrow.backends.memory import empty


@numba.njit(types.void(WORDS, types.uint64, types.uint64, types.int64[::1]), nogil=True, cache=True)
def _spread(keys: HostArray, count: int, first: int, out: HostArray) -> None:
    """SplitMix64's first output with each key as the seed, modulo `count`."""
    for i in range(len(out)):
        z = np.uint64(keys[i]) + np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        out[i] = (z ^ (z >> np.uint64(31))) % count + first


def buckets_of(values: HostArray | pa.Array, count: int, first: int) -> HostArray:
    """The bucket of each integer, by its low 64 bits, or of each string, by its FNV-1a."""
    out = empty((len(values),), np.dtype(np.int64))
    if not len(out):
        return out
    if isinstance(values, pa.Array):
        keys = keys_of(values.cast(pa.large_binary()))[0]
    else:
        keys = np.require(values, np.int64, ["C", "A"])
    _spread(keys, count, first, out)
    return out
