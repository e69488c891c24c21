"""SplitMix64, for kernels to inline. Orders and hash buckets are built on it: it never changes."""

from __future__ import annotations

import numba
import numpy as np

GAMMA = np.uint64(0x9E3779B97F4A7C15)
"""What the generator adds to its state for each output."""


@numba.njit(inline="always")
def splitmix64(seed: np.uint64) -> np.uint64:
    """The first output for `seed`. The next is that for `seed + GAMMA`."""
    z = seed + GAMMA
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
