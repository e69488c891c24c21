"""The checked way into the compiled kernels. Importing this module imports numba."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from merlin_arrow.backends import hashing, kernels  # noqa: F401 (workers use hashing once loaded)
from merlin_arrow.backends.base import HostArray
from merlin_arrow.backends.memory import address, empty
from merlin_arrow.backends.primitives import Placement

_UINT8, _UINT32, _INT64 = np.dtype(np.uint8), np.dtype(np.uint32), np.dtype(np.int64)
_OUT_OF_RANGE = "Offsets must not decrease or point outside the values"
_BAND_ROWS = 256
# Dealing slows with more buckets than this, and settling once one outgrows the first cache.
_BUCKETS, _LEAST_BUCKET_BITS = 128, 12


class Permutation:
    """Consecutive parts of the rows, each given as (size, seed), each in a uniformly random order.

    Rows move in two steps, which together beat one step that misses the cache for every row:
    they are dealt in order into cache-sized buckets, and then settled within each.
    """

    def __init__(self, *parts: tuple[int, int]) -> None:
        self.size = size = sum(rows for rows, _ in parts)
        if size >= 2**32:
            raise ValueError(f"Cannot mix {size:,} rows at once. Use a window below 2**32 rows.")
        self._slots, self._places = empty((size,), _UINT32), empty((size,), np.dtype(np.uint16))
        self._sources: dict[tuple[int, ...], HostArray] = {}
        first = 0
        for rows, seed in parts:
            kernels.permute(self._slots[first : first + rows], seed, first)
            first += rows
        bits = min(max((size // _BUCKETS).bit_length(), _LEAST_BUCKET_BITS), 16)
        # Not a power of two, or the buckets would all compete for the same cache lines.
        self._bucket_rows = rows = (1 << bits) - 80
        kernels.route(self._slots, self._places, np.arange(0, size, rows), rows)

    def apply(
        self, columns: Sequence[Sequence[HostArray]], aligned_row: int = 0
    ) -> list[HostArray]:
        """Each column's chunks, joined and permuted along the first axis."""
        jobs: list[int] = []
        results, alive = [], []
        for chunks in columns:
            out, first = empty((self.size, *chunks[0].shape[1:]), chunks[0].dtype, aligned_row), 0
            width, target = _common_width(chunks), address(out)
            for chunk in chunks:
                alive.append(np.ascontiguousarray(chunk))
                jobs += kernels.DEAL, first, len(chunk), width, address(alive[-1]), target
                first += len(chunk)
            if first != self.size:
                raise ValueError(f"Expected {self.size} rows, found {first}")
            jobs += kernels.SETTLE, 0, 0, width, 0, target
            results.append(out)
        if jobs:
            spare = empty((min(self.size, self._bucket_rows) * max(jobs[3::6]),), _UINT8)
            table = np.array(jobs, np.int64).reshape(-1, 6)
            kernels.run_jobs(table, self._slots, self._places, self._bucket_rows, address(spare))
        return results

    @cached_property
    def counting(self) -> HostArray:
        """0 to `size`: the bounds of runs of one."""
        return np.arange(self.size + 1)

    def sources(self, *sizes: int) -> HostArray:
        """For each position, the row that moves there, as a place in chunks of `sizes` if given."""
        if sizes not in self._sources:
            counts = sizes or (self.size,)
            firsts = [number << kernels.CHUNK_SHIFT for number in range(len(counts))]
            places = [np.arange(x, x + n) for x, n in zip(firsts, counts, strict=True)]
            self._sources[sizes] = self.apply([places])[0]
        return self._sources[sizes]

    def lists(self, offsets: Sequence[HostArray]) -> list[HostArray]:
        """For chunks of offsets: the place of each position's first item, and how many it has.

        Moving these two like any column is three times as fast as looking up each row's offsets.
        """
        firsts, lengths = (empty((self.size,), _INT64) for _ in range(2))
        at = 0
        for number, chunk in enumerate(offsets):
            rows = slice(at, at := at + len(chunk) - 1)
            np.add(chunk[:-1], number << kernels.CHUNK_SHIFT, firsts[rows])
            np.subtract(chunk[1:], chunk[:-1], lengths[rows])
        return self.apply([[firsts[:at]], [lengths[:at]]])


class Chunks:
    """Arrays that differ only in their first axis, from which runs of entries are picked.

    Runs are given by the places where they start, and by bounds that differ by their lengths.
    """

    def __init__(self, arrays: Sequence[HostArray]) -> None:
        self._arrays = list(map(np.ascontiguousarray, arrays))
        self._width = _common_width(arrays)
        self._table = np.array([(address(x), len(x)) for x in self._arrays], np.int64)

    def gather(self, starts: HostArray, bounds: HostArray) -> HostArray:
        """The runs, back to back."""
        like = self._arrays[0]
        out = empty((_total(starts, bounds), *like.shape[1:]), like.dtype)
        if not kernels.gather(address(out), self._table, starts, bounds, self._width):
            raise ValueError(_OUT_OF_RANGE)
        return out

    def descend(self, starts: HostArray, bounds: HostArray) -> tuple[HostArray, HostArray]:
        """For chunks of offsets: those of the runs back to back, and where their items start."""
        offsets, inner = empty((_total(starts, bounds) + 1,), _INT64), empty(starts.shape, _INT64)
        if self._arrays[0].dtype != _INT64 or self._width != _INT64.itemsize:
            raise ValueError("Offsets must be vectors of int64")
        if not kernels.descend(offsets, inner, self._table, starts, bounds):
            raise ValueError(_OUT_OF_RANGE)
        return offsets, inner


def _total(starts: HostArray, bounds: HostArray) -> int:
    if len(bounds) != len(starts) + 1 or bounds[-1] < bounds[0]:
        raise ValueError(_OUT_OF_RANGE)
    return int(bounds[-1] - bounds[0])


def _common_width(chunks: Sequence[HostArray]) -> int:
    """The bytes of one entry of the first axis."""
    dtype, trailing = chunks[0].dtype, chunks[0].shape[1:]
    for chunk in chunks[1:]:
        if chunk.dtype != dtype or chunk.shape[1:] != trailing:
            raise ValueError("Chunks differ in dtype or shape")
    return math.prod(trailing) * dtype.itemsize


def gather_runs(values: HostArray, starts: HostArray, offsets: HostArray) -> HostArray:
    """Runs of `values` that begin at `starts` and have the lengths in `offsets`."""
    return Chunks([values]).gather(*(np.require(x, _INT64, ["C", "W"]) for x in (starts, offsets)))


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
        raise ValueError(_OUT_OF_RANGE)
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
