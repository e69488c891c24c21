"""Host memory that every framework can use in place."""

from __future__ import annotations

import ctypes
import math
import sys
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

ALIGNMENT = 64
# Arrow's pool reuses freed pages, which spares page faults. But for small blocks it costs more
# than that to give up the GIL, and with large ones it holds several times the memory in use.
_POOLED_SIZES = range(128 << 10, 64 << 20)
_TRIMMING_BYTES = 256 << 20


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
    if size in _POOLED_SIZES:
        return np.ndarray(shape, dtype, pa.allocate_buffer(size), lead)
    block = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, lead + -address(block) % ALIGNMENT)


def bitmap(flags: NDArray[Any] | None) -> pa.Buffer | None:
    """Booleans as Arrow packs them."""
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


class Trimmer:
    """Gives back the free pages of Arrow's pool, which add up over a long run.

    They must then be cleared again, so it waits for the process to reach a new peak.
    """

    def __init__(self) -> None:
        self._untrimmed, self._peak = 0.0, _peak()

    def is_due(self, more_bytes: float) -> bool:
        self._untrimmed += more_bytes
        if self._untrimmed < _TRIMMING_BYTES or _peak() <= self._peak:
            return False
        self._untrimmed = 0
        return True

    def trim(self) -> None:
        pa.default_memory_pool().release_unused()
        self._peak = _peak()


def _peak() -> float:
    if sys.platform == "win32":
        return math.nan  # unknown, so that any may be a new one
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def aligned_copy(array: NDArray[Any], dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """A writable, contiguous, aligned copy, cast to `dtype` without any check."""
    copy = empty(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy
