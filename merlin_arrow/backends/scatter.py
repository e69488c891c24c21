"""The checked way into the compiled kernels. Importing this module imports numba."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from merlin_arrow.backends import kernels
from merlin_arrow.backends.base import HostArray
from merlin_arrow.backends.hashing import HashTable as HashTable
from merlin_arrow.backends.memory import address, empty
from merlin_arrow.backends.primitives import Placement

_UINT32 = np.dtype(np.uint32)
_BAND_ROWS = 256


class Permutation:
    """A uniformly random order of `size` rows, a function of the size and the seed alone.

    Rows move in two steps, which together beat one step that misses the cache for every row:
    they are dealt in order into cache-sized buckets, and then settled within each.
    """

    def __init__(self, size: int, seed: int) -> None:
        if size >= 2**32:
            raise ValueError(f"Cannot mix {size:,} rows at once. Use a window below 2**32 rows.")
        self.size = size
        self._slots, self._places = empty((size,), _UINT32), empty((size,), _UINT32)
        kernels.permute(self._slots, seed)
        kernels.route(self._slots, self._places, np.arange(0, size, kernels.BUCKET_ROWS))

    def apply(
        self, columns: Sequence[Sequence[HostArray]], aligned_row: int = 0
    ) -> list[HostArray]:
        """Each column's chunks, joined and permuted along the first axis."""
        jobs, results, alive = [], [], []
        for chunks in columns:
            out, first = empty((self.size, *chunks[0].shape[1:]), chunks[0].dtype, aligned_row), 0
            width, target = _common_width([out, *chunks]), address(out)
            for chunk in chunks:
                alive.append(np.ascontiguousarray(chunk))
                jobs.append((kernels.DEAL, first, len(chunk), width, address(alive[-1]), target))
                first += len(chunk)
            if first != self.size:
                raise ValueError(f"Expected {self.size} rows, found {first}")
            jobs.append((kernels.SETTLE, 0, 0, width, 0, target))
            results.append(out)
        if jobs:
            table = np.array(jobs, np.int64)
            spare = min(self.size, kernels.BUCKET_ROWS) * int(table[:, 3].max())
            kernels.run_jobs(table, self._slots, self._places, empty((spare,), np.dtype(np.uint8)))
        return results

    def sources(self) -> HostArray:
        """For each position, the row that moves there."""
        return self.apply([[np.arange(self.size)]])[0]


class Runs:
    """Rows of several values each, in permuted order, that stay where they are until gathered.

    Row i of a chunk is `chunk[offsets[i]:offsets[i + 1]]`.
    """

    def __init__(
        self, chunks: Sequence[HostArray], offsets: Sequence[HostArray], permutation: Permutation
    ) -> None:
        self._chunks = [np.ascontiguousarray(chunk) for chunk in chunks]
        self._width = _common_width(chunks)
        starts, lengths = [], []
        for chunk, bounds in zip(self._chunks, offsets, strict=True):
            lengths.append(np.diff(bounds))
            if bounds[0] < 0 or bounds[-1] > len(chunk) or lengths[-1].min(initial=0) < 0:
                raise ValueError("Offsets must not decrease or point outside the values")
            starts.append(bounds[:-1] * self._width + address(chunk))
        self._starts, self._lengths = permutation.apply([starts, lengths])

    def gather(self, start: int, stop: int) -> tuple[HostArray, HostArray]:
        """The values and offsets of the rows at positions `start` to `stop`."""
        sources, like = self._starts[start:stop], self._chunks[0]
        offsets = np.zeros(len(sources) + 1, np.int64)
        np.cumsum(self._lengths[start:stop], out=offsets[1:])
        values = empty((int(offsets[-1]), *like.shape[1:]), like.dtype)
        kernels.gather(address(values), sources, offsets, self._width)
        return values, offsets


def _common_width(chunks: Sequence[HostArray]) -> int:
    """The bytes of one entry of the first axis."""
    dtype, trailing = chunks[0].dtype, chunks[0].shape[1:]
    if any(chunk.dtype != dtype or chunk.shape[1:] != trailing for chunk in chunks):
        raise ValueError("Chunks differ in dtype or shape")
    return math.prod(trailing) * dtype.itemsize


def gather_runs(values: HostArray, starts: HostArray, offsets: HostArray) -> HostArray:
    """Runs of contiguous `values` that begin at `starts` and have the lengths in `offsets`."""
    starts, offsets = (np.require(x, np.int64, ["C", "W"]) for x in (starts, offsets))
    if (
        offsets[0]
        or len(offsets) != len(starts) + 1
        or not kernels.in_range(starts, offsets, len(values))
    ):
        raise ValueError("Offsets must not decrease or point outside the values")
    out, width = empty((int(offsets[-1]), *values.shape[1:]), values.dtype), _common_width([values])
    kernels.gather(address(out), starts * width + address(values), offsets, width)
    return out


def pad_into(out: HostArray, values: HostArray, runs: Placement, fill: float) -> HostArray:
    """`out`, of shape [rows, size, ...], with each row's run of `values` and `fill` around it."""
    values, blank = np.ascontiguousarray(values), np.full(out.shape[1:], fill, out.dtype)
    width = _common_width([blank, values])
    starts, counts = (np.require(x, np.int64, ["C", "W"]) for x in runs[:2])
    if not len(out) == len(starts) == len(counts) or not kernels.pad(
        *map(address, (out, values, blank)),
        starts,
        counts,
        len(values),
        len(blank),
        width,
        runs.at_end,
    ):
        raise ValueError("Offsets must not decrease or point outside the values")
    return out


def interleave(columns: Sequence[HostArray]) -> HostArray:
    """Vectors of one dtype as the columns of a matrix."""
    out = empty((len(columns[0]), len(columns)), columns[0].dtype)
    if any(column.dtype != out.dtype or column.shape != out.shape[:1] for column in columns):
        raise ValueError("Columns differ in dtype or length")
    alive = [np.ascontiguousarray(column) for column in columns]
    sources = np.array(list(map(address, alive)))
    band = np.arange(_BAND_ROWS, dtype=_UINT32) * len(columns)
    kernels.interleave(sources, address(out), len(out), out.itemsize, band)
    return out
