"""The checked way into the compiled kernels. Importing this module imports numba."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from merlin_arrow.backends import kernels
from merlin_arrow.backends.base import HostArray
from merlin_arrow.backends.memory import address, empty

_INT64 = np.dtype(np.int64)


class Permutation:
    """A uniformly random order, a function of its size and seed alone.

    Row i moves to position `destinations[i]`.
    """

    def __init__(self, size: int, seed: int) -> None:
        if size >= 2**32:
            raise ValueError(f"Cannot mix {size:,} rows at once. Use a window below 2**32 rows.")
        self.destinations = empty((size,), np.dtype(np.uint32))
        kernels.permute(self.destinations, seed)

    def sources(self) -> HostArray:
        """The inverse: for each position, the row that moves there."""
        moves = Scatter(self)
        inverse = moves.rows([np.arange(len(self.destinations))])
        moves.run()
        return inverse


class Scatter:
    """Joins chunks and permutes their rows in one pass, for many columns in one call.

    `rows` and `runs` return arrays that hold their values once `run` has been called.
    """

    def __init__(self, permutation: Permutation) -> None:
        self._destinations = permutation.destinations
        self._jobs: list[tuple[int, ...]] = []
        self._alive: list[HostArray] = []

    def rows(self, chunks: Sequence[HostArray], aligned_row: int = 0) -> HostArray:
        """Permute along the first axis."""
        out, width = _target(chunks, aligned_row)
        target = self._hold(out)
        for span, chunk in zip(self._spans([len(c) for c in chunks]), chunks, strict=True):
            self._jobs.append((kernels.ROWS, *span, width, self._hold(chunk), target, 0, 0))
        return out

    def runs(
        self, chunks: Sequence[HostArray], offsets: Sequence[HostArray]
    ) -> tuple[HostArray, HostArray]:
        """Permute ragged rows, whose offsets are known not to decrease: (values, offsets)."""
        for chunk, bounds in zip(chunks, offsets, strict=True):
            if bounds.dtype != _INT64 or bounds[0] != 0 or bounds[-1] != len(chunk):
                raise ValueError("Offsets must be int64, and run from 0 to the number of values")
        out, width = _target(chunks)
        new_offsets = empty((len(self._destinations) + 1,), _INT64)
        target, new = self._hold(out), self._hold(new_offsets)
        spans = self._spans([len(bounds) - 1 for bounds in offsets])
        parts = [
            (*span, width, self._hold(chunk), target, self._hold(bounds), new)
            for span, chunk, bounds in zip(spans, chunks, offsets, strict=True)
        ]
        self._jobs += [(kernels.LENGTHS, *part) for part in parts]
        self._jobs.append((kernels.ACCUMULATE, *parts[0]))
        self._jobs += [(kernels.RUNS, *part) for part in parts]
        return out, new_offsets

    def run(self) -> None:
        kernels.run_jobs(np.array(self._jobs, np.int64).reshape(-1, 8), self._destinations)
        self._jobs.clear()
        self._alive.clear()

    def _hold(self, array: HostArray) -> int:
        self._alive.append(np.ascontiguousarray(array))
        return address(self._alive[-1])

    def _spans(self, counts: list[int]) -> list[tuple[int, int]]:
        spans, first = [], 0
        for count in counts:
            spans.append((first, count))
            first += count
        if first != len(self._destinations):
            raise ValueError(f"Expected {len(self._destinations)} rows, found {first}")
        return spans


def _target(chunks: Sequence[HostArray], aligned_row: int = 0) -> tuple[HostArray, int]:
    dtype, trailing = chunks[0].dtype, chunks[0].shape[1:]
    if any(chunk.dtype != dtype or chunk.shape[1:] != trailing for chunk in chunks):
        raise ValueError("Chunks differ in dtype or shape")
    out = empty((sum(map(len, chunks)), *trailing), dtype, aligned_row)
    return out, math.prod(trailing) * dtype.itemsize


def interleave(columns: Sequence[HostArray], out: HostArray) -> HostArray:
    """Write vectors as the columns of the contiguous matrix `out`."""
    if any(column.dtype != out.dtype or column.shape != out.shape[:1] for column in columns):
        raise ValueError("Columns differ in dtype or length")
    alive = [np.ascontiguousarray(column) for column in columns]
    kernels.interleave(np.array(list(map(address, alive))), address(out), len(out), out.itemsize)
    return out
