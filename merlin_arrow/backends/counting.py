"""Counting and ordering strings, for fitting a vocabulary. Imports numba."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import types

from merlin_arrow.backends.base import HostArray
from merlin_arrow.backends.compiling import kernel
from merlin_arrow.backends.hashing import AHEAD, SLOTS, confirm, free_slots, home, insert, keys_of
from merlin_arrow.backends.kernels import _prefetch
from merlin_arrow.backends.memory import empty
from merlin_arrow.backends.text import BYTES, OUT, WORDS, parts, same, span, word

_FIRST_KEYS, _GROWTH = 1 << 14, 3


@kernel(
    types.UniTuple(types.int64, 2)(SLOTS, WORDS, OUT, OUT, types.int64, types.int64),
    nogil=True,
)
def _number(
    slots: HostArray, keys: HostArray, codes: HostArray, firsts: HostArray, done: int, found: int
) -> tuple[int, int]:
    """Number the keys as they first come, and note where. Stops when the slots are half full."""
    mask, table = len(slots) - 1, np.int64(slots.ctypes.data)
    while done < len(keys) and 2 * found < mask:
        _prefetch(table + 16 * np.int64(home(keys[min(done + 2 * AHEAD, len(keys) - 1)], mask)))
        key = keys[done]
        at = home(key, mask)
        while (slots[at, 1] >= 0) & (slots[at, 0] != key):
            at = (at + np.uint64(1)) & np.uint64(mask)
        is_new = slots[at, 1] < 0  # too hard to predict for a branch
        code = slots[at, 1] + (found + 1) * is_new
        slots[at, 0], slots[at, 1], codes[done], firsts[found] = key, code, code, done
        done, found = done + 1, found + is_new
    return done, found


def numbered(values: pa.Array) -> tuple[pa.Array, HostArray] | None:
    """The distinct ones of some large strings, and which each is. None if two have one digest."""
    (keys, text), rows = keys_of(values), len(values)
    slots, codes, firsts = free_slots(min(rows, _FIRST_KEYS)), *empty((2, rows), keys.dtype)
    done, found = _number(slots, keys, codes, firsts, 0, 0)
    while done < rows:
        slots = free_slots(min(found * _GROWTH, rows))
        insert(slots, keys[firsts[:found]])
        done, found = _number(slots, keys, codes, firsts, done, found)
    distinct = values.take(pa.array(firsts[:found]))
    return (distinct, codes) if confirm(*text, *parts(distinct), 0, codes) else None


@kernel(types.void(WORDS, BYTES, OUT), nogil=True)
def _heads(offsets: HostArray, data: HostArray, out: HostArray) -> None:
    """Each string's first word after the bytes that all start with."""
    text, shared = span(data), offsets[1] - offsets[0]
    for i in range(1, len(out)):
        shared = min(shared, offsets[i + 1] - offsets[i])
        one, other = offsets[0], offsets[i]
        if not same(text, one, one + shared, text, other, other + shared):
            shared = 0
            while data[one + shared] == data[other + shared]:
                shared += 1
    for i in range(len(out)):
        at, end = offsets[i] + shared, offsets[i + 1]
        out[i] = word(text, at, end) if at < end else np.uint64(0)


def text_order(values: pa.Array) -> HostArray:
    """The indices that sort some large strings by their bytes. Arrow's slower sort breaks ties."""
    _heads(*parts(values), words := np.empty(len(values), np.int64))
    heads = words.view(np.uint64).byteswap()
    order = heads.argsort()
    heads = heads[order]
    if len(repeats := (heads[1:] == heads[:-1]).nonzero()[0]):
        is_tied = np.zeros(len(order), np.bool_)
        is_tied[repeats] = is_tied[repeats + 1] = True
        tied = order[is_tied]
        order[is_tied] = tied[pc.array_sort_indices(values.take(tied)).to_numpy()]
    return order
