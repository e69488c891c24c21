"""Host memory that every framework can use in place."""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

ALIGNMENT = 64
# Arrow's pool reuses freed pages, which spares page faults. But for small blocks it costs more
# than that to give up the GIL, and with large ones it holds several times the memory in use.
_POOLED_SIZES = range(128 << 10, 64 << 20)
_SIZE_CLASS_BITS = 4


class _Thread(threading.local):
    recycler: Recycler | None = None


_thread = _Thread()


class Recycler:
    """Blocks that are used again once all their arrays are gone, on whichever thread that is.

    An allocator hands large blocks back to the system, which must then clear each page anew.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[pa.Buffer]] | None = {}
        self._idle: dict[int, list[pa.Buffer]] = {}

    def serve_this_thread(self) -> None:
        _thread.recycler = self

    def lend(self, size: int) -> NDArray[np.uint8]:
        size += -size % (1 << size.bit_length() - _SIZE_CLASS_BITS)
        block = _popped(self._free, size) or _popped(self._idle, size) or pa.allocate_buffer(size)
        lease = np.frombuffer(block, np.uint8)  # the base of every view of it
        weakref.finalize(lease, self._take_back, block).atexit = False
        return lease

    def _take_back(self, block: pa.Buffer) -> None:
        if (free := self._free) is not None:
            free.setdefault(block.size, []).append(block)

    def age(self) -> None:
        """Free the blocks that were not wanted since the last call."""
        if (free := self._free) is not None:
            self._idle, self._free = free, {}

    def close(self) -> None:
        self._idle, self._free = {}, None


def _popped(blocks: dict[int, list[pa.Buffer]] | None, size: int) -> pa.Buffer | None:
    try:  # no lock, which a finaliser or a fork could find held
        return (blocks or {})[size].pop()
    except LookupError:
        return None


def address(array: NDArray[Any]) -> int:
    try:  # three times as fast as the general way
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # read-only, strided, empty, or of a dtype that has no buffer
        return int(array.ctypes.data)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], aligned_row: int = 0) -> NDArray[Any]:
    """An uninitialised array whose row `aligned_row` starts on a 64-byte boundary."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    lead = -aligned_row * row_bytes % ALIGNMENT
    size = lead + shape[0] * row_bytes
    if size >= _POOLED_SIZES.start and (recycler := _thread.recycler):
        return np.ndarray(shape, dtype, recycler.lend(size), lead)
    if size in _POOLED_SIZES:
        return np.ndarray(shape, dtype, pa.allocate_buffer(size), lead)
    block = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, lead + -address(block) % ALIGNMENT)


def release_unused() -> None:
    """Give back the pages that Arrow's pool keeps for each thread, which add up over a long run."""
    pa.default_memory_pool().release_unused()


def aligned_copy(array: NDArray[Any], dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """A writable, contiguous, aligned copy, cast to `dtype` without any check."""
    copy = empty(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy
