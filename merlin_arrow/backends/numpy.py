"""numpy: the host view that all other backends pass through."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from threading import current_thread, main_thread
from typing import Any

import numpy as np

from merlin_arrow.backends.base import Array, Backend, HostArray
from merlin_arrow.backends.memory import empty
from merlin_arrow.backends.primitives import Placement, Primitives

# What numpy loses to the compiled kernels on this many elements, importing numba costs.
_KERNEL_SIZE = 1 << 25
_done_without_kernels = 0


def worth_a_kernel(size: int) -> bool:
    global _done_without_kernels
    _done_without_kernels += int(size)
    # A worker never starts the import: a fork in the middle of it would leave the child stuck.
    return "merlin_arrow.backends.scatter" in sys.modules or (
        _done_without_kernels >= _KERNEL_SIZE and current_thread() is main_thread()
    )


class HostPrimitives(Primitives):
    """Results are in aligned memory, so that any framework can take them without a copy."""

    def take(self, array: Array, indices: Array) -> Array:
        out = empty((len(indices), *array.shape[1:]), array.dtype)
        # The default mode gathers into a temporary buffer first.
        return array.take(indices, axis=0, out=out, mode="clip")

    def take_runs(self, array: Array, starts: Array, offsets: Array) -> Array:
        if not array.flags.c_contiguous or not worth_a_kernel(offsets[-1]):
            return super().take_runs(array, starts, offsets)
        from merlin_arrow.backends.scatter import gather_runs

        return gather_runs(array, starts, offsets)

    def where(self, keep: Array, array: Array, other: Any) -> Array:
        if array.dtype.kind not in "iuf" or keep.shape != array.shape:
            return super().where(keep, array, other)
        # On the bits: numpy's `where` branches, and scattered nulls make that slow.
        bits = np.dtype(f"u{array.itemsize}")
        out, fill = empty(array.shape, bits), self.full((), other, array).view(bits)
        np.multiply(
            np.bitwise_xor(array.view(bits), fill, out) if fill else array.view(bits), keep, out
        )
        return (np.bitwise_xor(out, fill, out) if fill else out).view(array.dtype)

    def offsets(self, lengths: Array) -> Array:
        out = empty((len(lengths) + 1,), np.dtype(np.int64))
        out[0] = 0
        lengths.cumsum(out=out[1:])
        return out

    def covered(self, runs: Placement, size: int) -> Array:
        if size >= len(runs.counts):
            return super().covered(runs, size)
        # Row n of the patterns is a window on this, with n true places.
        edge = np.ndarray((size + 1, size), np.bool_, bytes(size) + b"\1" * size, 0, (1, 1))
        return self.take((edge if runs.at_end else edge[:, ::-1]).copy(), runs.counts)

    def concat(self, arrays: Sequence[Array]) -> Array:
        shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
        return np.concatenate(arrays, out=empty(shape, arrays[0].dtype))

    def stack(self, columns: Sequence[Array]) -> Array:
        shape = (len(columns[0]), len(columns))
        if not worth_a_kernel(shape[0] * shape[1]):
            return np.stack(columns, axis=1, out=empty(shape, columns[0].dtype))
        from merlin_arrow.backends.scatter import interleave

        return interleave(columns)

    def padded(self, array: Array, runs: Placement, size: int, fill: Any) -> Array:
        out = empty((len(runs.starts), size, *array.shape[1:]), array.dtype)
        if worth_a_kernel(out.size):
            from merlin_arrow.backends.scatter import pad_into

            return pad_into(out, array, runs, fill)
        offsets = self.offsets(runs.counts)
        out[...] = fill
        is_whole = offsets[-1] == len(array)
        out[self.covered(runs, size)] = (
            array if is_whole else array[self.runs(runs.starts, offsets)]
        )
        return out


HOST = HostPrimitives(np)


class NumpyBackend(Backend):
    name = module = "numpy"

    def owns(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def to_numpy(self, array: Array) -> HostArray:
        return np.asarray(array)

    def from_numpy(self, host: HostArray) -> Array:
        return host

    def why_not_shared(self, host: HostArray) -> str | None:
        return None

    def primitives(self, arrays: Iterable[Array]) -> Primitives:
        return HOST

    def adopt_dense(self, blocks: Sequence[HostArray]) -> list[Iterator[Array]]:
        return [iter(block) for block in blocks]


NUMPY = Backend.registered["numpy"]
