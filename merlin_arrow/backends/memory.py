"""Host memory that every framework can use in place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

ALIGNMENT = 64


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], aligned_row: int = 0) -> NDArray[Any]:
    """An uninitialised array whose row `aligned_row` starts on a 64-byte boundary.

    Arrow's pool aligns its buffers and reuses freed pages; `np.empty` does neither.
    """
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    lead = -aligned_row * row_bytes % ALIGNMENT
    buffer = pa.allocate_buffer(lead + shape[0] * row_bytes or ALIGNMENT)
    return np.ndarray(shape, dtype, buffer, lead)


def aligned_copy(array: NDArray[Any], dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """A writable, contiguous, aligned copy, cast to `dtype` without any check."""
    copy = empty(array.shape, array.dtype if dtype is None else dtype)
    copy[...] = array
    return copy
