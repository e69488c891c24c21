"""Arrow's strings as kernels read them: offsets and bytes, eight at a time. Imports numba."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import pyarrow as pa
from numba import types
from numba.extending import intrinsic

from merlin_arrow.backends.base import HostArray

BYTES, WORDS = (types.Array(kind, 1, "C", readonly=True) for kind in (types.uint8, types.int64))
OUT = types.int64[::1]
LARGE = (pa.large_string(), pa.large_binary())
WORD = 8


def words(integers: HostArray) -> HostArray:
    """The low 64 bits of each, as `WORDS`."""
    return integers.astype(
        np.int64, copy=not (integers.flags.contiguous and integers.flags.aligned)
    )


def parts(values: pa.Array) -> tuple[HostArray, HostArray]:
    """The checked offsets of at least one large string or binary, and a word or more of bytes."""
    if values.type not in LARGE:
        raise TypeError(f"Expected large strings or binary, not {values.type}")
    _, bounds, text = values.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(values) + 1, values.offset * 8)
    data = np.frombuffer(text or b"", np.uint8)
    if offsets[0] < 0 or offsets[-1] > len(data) or np.count_nonzero(offsets[1:] < offsets[:-1]):
        raise ValueError("Offsets must not decrease or point outside the strings")
    return offsets, data if len(data) >= WORD else np.pad(data, (0, WORD))


@intrinsic
def load(_context: Any, _address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(types.uint64)
        return builder.load(builder.inttoptr(args[0], kind.as_pointer()), typ=kind, align=1)

    return types.uint64(types.int64), generate


@numba.njit(forceinline=True)
def span(data: HostArray) -> tuple[int, int]:
    """The address of the bytes, and where their last word starts. It needs no reference count."""
    return np.int64(data.ctypes.data), len(data) - WORD  # type: ignore[return-value]


@numba.njit(forceinline=True)
def word(text: tuple[int, int], at: int, end: int) -> np.uint64:
    """The bytes from `at`, the first lowest, and zeros from `end`, which is after `at`."""
    address, last = text
    inside = min(at, last)
    bits: np.uint64 = load(address + inside) >> np.uint64(8 * (at - inside))
    return bits & (~np.uint64(0) >> np.uint64(8 * max(WORD + at - end, 0)))


@numba.njit(forceinline=True)
def same(
    text: tuple[int, int], at: int, end: int, other: tuple[int, int], start: int, stop: int
) -> bool:
    if end - at != stop - start:
        return False
    if end - at < WORD:
        return at == end or word(text, at, end) == word(other, start, stop)
    one, two, last = text[0] + at, other[0] + start, end - at - WORD
    at = 0
    while load(one + at) == load(two + at):
        at += WORD
        if at >= last:
            return bool(load(one + last) == load(two + last))
    return False
