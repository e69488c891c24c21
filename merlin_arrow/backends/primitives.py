"""The few array operations from which take, concat, pad and fill are built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from merlin_arrow.backends.base import Array, HostArray
from merlin_arrow.schema import DType

T = TypeVar("T")
Scope = Callable[[], AbstractContextManager[Any]]


class Placement(NamedTuple):
    """For each row, `counts` entries from `starts`, which go to the row's start or to its end."""

    starts: Array
    counts: Array
    at_end: bool


class Primitives:
    """Operations on one framework's arrays, spelled as numpy spells them in the module `xp`.

    Slicing, arithmetic and comparison go through the arrays' own operators. Frameworks override
    what they spell differently.
    """

    def __init__(self, xp: Any, scope: Scope | None = None) -> None:
        self.xp, self.scope = xp, scope

    def run(self, operation: Callable[..., T], *arguments: Any) -> T:
        """`operation(self, *arguments)`, with new arrays made on the device that this is for."""
        if self.scope is None:
            return operation(self, *arguments)
        with self.scope():
            return operation(self, *arguments)

    def to_host(self, array: Array) -> HostArray:
        """Offsets, indices or a mask in numpy, copied if they are on a GPU."""
        return np.asarray(array)

    def length(self, array: Array) -> Any:
        return array.shape[0]

    def bound(self, scalar: Array) -> Any:
        """An offset as the end of a slice."""
        return int(scalar)

    def constant(self, host: HostArray | list[int], like: Array) -> Array:
        """`host` beside `like`, on the same device."""
        return self.xp.asarray(host)

    def full(self, shape: Sequence[Any], value: Any, like: Array) -> Array:
        """A number that the dtype of `like` holds, repeated."""
        return self.xp.asarray(np.full(shape, value, like.dtype))

    def arange(self, stop: Any, like: Array) -> Array:
        """0 to `stop`, in the dtype of `like`."""
        return self.xp.arange(stop, dtype=like.dtype)

    def offsets(self, lengths: Array) -> Array:
        """0, then the running sum."""
        return self.concat([self.arange(1, lengths), self.xp.cumsum(lengths, 0)])

    def repeat(self, array: Array, counts: Array) -> Array:
        return self.xp.repeat(array, counts)

    def take(self, array: Array, indices: Array) -> Array:
        """Entries of the first axis, by indices that are known to be in range."""
        return self.xp.take(array, indices, axis=0)

    def concat(self, arrays: Sequence[Array]) -> Array:
        return self.xp.concatenate(arrays, 0)

    def stack(self, columns: Sequence[Array]) -> Array:
        """Vectors of one dtype as the columns of a matrix."""
        return self.xp.stack(columns, 1)

    def reshape(self, array: Array, shape: Sequence[Any]) -> Array:
        return self.xp.reshape(array, tuple(shape))

    def where(self, keep: Array, array: Array, other: Any) -> Array:
        """`array`, with the number `other` where `keep` is false."""
        return self.xp.where(keep, array, self.full((), other, array))

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype.storage, copy=False)

    def copy(self, array: Array) -> Array:
        return self.xp.copy(array)

    def compact(self, array: Array) -> Array:
        """A copy that is contiguous, whatever the strides of `array`."""
        return self.copy(array)

    def trues(self, shape: Sequence[Any], like: Array) -> Array:
        return self.xp.ones(tuple(shape), dtype=bool)

    def minimum(self, array: Array, most: int) -> Array:
        return self.xp.minimum(array, most)

    def choose(self, keep: Array, array: Array, other: Any) -> Array:
        """`where` for indices, in which `other` may be traced."""
        return self.xp.where(keep, array, other)

    def nonzero(self, keep: Array) -> Array:
        """The positions where a vector is true."""
        return self.xp.nonzero(keep)[0]

    def is_finite(self, array: Array) -> Array:
        return self.xp.isfinite(array)

    def holds(self, condition: Array, message: str) -> bool:
        """Whether all of `condition` is true.

        While tracing, that is not known: the compiled function is made to fail with `message`
        if it is not, and the answer is yes.
        """
        return bool(condition.all())

    def padded(self, array: Array, runs: Placement, size: int, fill: Any) -> Array:
        """[rows, size, ...] of `fill`, with a run of `array`'s entries laid into each row."""
        blank = self.full((1, *array.shape[1:]), fill, array)
        taken = self.take(self.concat([array, blank]), self.sources(runs, size, self.length(array)))
        return self.reshape(taken, (self.length(runs.starts), size, *array.shape[1:]))

    def covered(self, runs: Placement, size: int) -> Array:
        """[rows, size], true where a run lies."""
        places = self.arange(size, runs.counts)[None, :]
        if runs.at_end:
            return places >= (size - runs.counts)[:, None]
        return places < runs.counts[:, None]

    def sources(self, runs: Placement, size: int, blank: Any) -> Array:
        """For each of `size` places in each row, the entry that lies there, or else `blank`."""
        firsts = runs.starts + runs.counts - size if runs.at_end else runs.starts
        positions = firsts[:, None] + self.arange(size, firsts)[None, :]
        return self.reshape(self.choose(self.covered(runs, size), positions, blank), (-1,))

    def take_runs(self, array: Array, starts: Array, offsets: Array) -> Array:
        """The entries at `runs(starts, offsets)`."""
        return self.take(array, self.runs(starts, offsets))

    def runs(self, starts: Array, offsets: Array) -> Array:
        """The indices of runs that begin at `starts` and have the lengths in `offsets`."""
        shifts = self.repeat(starts - offsets[:-1], offsets[1:] - offsets[:-1])
        return shifts + self.arange(self.length(shifts), shifts)
