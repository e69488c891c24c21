"""Compiled loops for sums and curves. Imports numba."""

from __future__ import annotations

import numpy as np
from numba import types

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.compiling import kernel

FLOATS, SINGLES, INTEGERS, FLAGS = (
    types.Array(kind, 1, "C", readonly=True)
    for kind in (types.float64, types.float32, types.int64, types.boolean)
)
OUT, OUT_INTEGERS = types.float64[::1], types.int64[::1]
_SCORES = ((SINGLES, types.float32[::1]), (FLOATS, OUT))
_STEPS = types.int64[:, ::1]
_BLOCK = 1024


@kernel(types.int64(INTEGERS, OUT_INTEGERS), nogil=True)
def add_exactly(bits: HostArray, digits: HostArray) -> int:
    """Add up to 2**30 floats, none negative, as base 2**32 digits of their sum times 2**1074.

    Returns the largest exponent, which is 2047 if one was not finite.
    """
    largest = 0
    for start in range(0, len(bits), _BLOCK):
        block, low, high = bits[start : start + _BLOCK], 2047, 1
        for i in range(len(block)):
            exponent = max((block[i] >> 52) & 2047, 1)
            low, high = min(low, exponent if block[i] else 2047), max(high, exponent)
        largest = max(largest, high)
        # A pass for each digit that the block touches, because such a pass is vectorised.
        for digit in range((low - 1) >> 5, ((high + 51) >> 5) + 1):
            total = 0
            for i in range(len(block)):
                exponent = (block[i] >> 52) & 2047
                whole = (block[i] & ((1 << 52) - 1)) | (min(exponent, 1) << 52)
                shift = max(exponent, 1) - 1 - 32 * digit
                moved = whole << min(shift, 63) if shift > 0 else whole >> min(-shift, 63)
                total += moved & 0xFFFFFFFF
            digits[digit] += total
    return largest


@kernel(
    [
        types.boolean(a, b, types.boolean, OUT)
        for a in (INTEGERS, SINGLES, FLOATS)
        for b, _ in _SCORES
    ],
    nogil=True,
)
def distances(labels: HostArray, scores: HostArray, squared: bool, out: HostArray) -> bool:
    """How far each score is from its label. Returns whether any pair's size reaches 2**53."""
    is_large = False
    for i in range(len(out)):
        label, score = np.float64(labels[i]), np.float64(scores[i])
        is_large |= bool(abs(label) + abs(score) >= 2.0**53)
        out[i] = (label - score) ** 2 if squared else abs(label - score)
    return is_large


@kernel([types.void(a, FLAGS, b, b) for a, b in _SCORES], nogil=True)
def split(values: HostArray, flags: HostArray, chosen: HostArray, others: HostArray) -> None:
    """Deal the values by their flags. Both outputs have one place to spare."""
    taken = 0
    for i in range(len(values)):
        chosen[taken] = others[i - taken] = values[i]
        taken += flags[i]


@kernel([types.int64(a, a, _STEPS) for a, _ in _SCORES], nogil=True)
def find_steps(positives: HostArray, negatives: HostArray, steps: HostArray) -> int:
    """For each distinct positive score, best first: how many positives are at least as high, how
    many negatives are higher, and how many are at least as high. Both inputs ascend."""
    count, j = 0, len(negatives)
    for i in range(len(positives) - 1, -1, -1):
        score = positives[i]
        if i and positives[i - 1] == score:
            continue
        while j and negatives[j - 1] > score:
            j -= 1
        steps[count, 0], steps[count, 1] = len(positives) - i, len(negatives) - j
        while j and negatives[j - 1] == score:
            j -= 1
        steps[count, 2] = len(negatives) - j
        count += 1
    return count


@kernel(types.void(FLOATS, INTEGERS, FLOATS, OUT), nogil=True)
def accumulate(weights: HostArray, units: HostArray, counts: HostArray, out: HostArray) -> None:
    """Running totals of the weights, each taken as often as its unit was drawn."""
    total = out[0] = 0.0
    for i in range(len(weights)):
        total += weights[i] * counts[np.uint64(units[i])]
        out[i + 1] = total


@kernel(types.UniTuple(types.float64, 2)(_STEPS, FLOATS, FLOATS, types.float64), nogil=True)
def areas(
    steps: HostArray, positives: HostArray, negatives: HostArray, scale: float
) -> tuple[float, float]:
    """Sums over the positives: of the negatives that beat each, and of the precision at each.

    `positives` and `negatives` are running totals of weights, or empty if every weight is 1.
    The first sum is multiplied by `scale`.
    """
    beaten = precision = before = 0.0
    for i in range(len(steps)):
        found, above, through = steps[i, 0], steps[i, 1], steps[i, 2]
        if len(positives):
            true, higher, false = positives[found], negatives[above], negatives[through]
        else:
            true, higher, false = float(found), float(above), float(through)
        beaten += (true - before) * ((higher + false) * scale) / 2
        precision += (true - before) * (true / (true + false) if true else 0.0)
        before = true
    return beaten, precision
