"""Weighted means whose sums are exact, so that the order of their terms cannot matter."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.errors import ConversionError

_ONE = 1 << 1074  # every float64 is a whole multiple of 2**-1074
_DIGITS, _MOST_TERMS, _NOT_FINITE = 66, 1 << 30, 2047


class Terms(NamedTuple):
    """A metric's value for each row or query. None is negative."""

    values: HostArray
    weights: HostArray | None


class Mean(NamedTuple):
    total: int = 0
    weight: int = 0

    @classmethod
    def of(cls, name: str, terms: Terms) -> Mean:
        values, weights = terms
        if weights is None:
            return cls(_sum(name, values), len(values) * _ONE)
        with np.errstate(all="ignore"):
            return cls(_sum(name, values * weights), _sum(name, weights))

    def plus(self, other: Mean) -> Mean:
        return Mean(self.total + other.total, self.weight + other.weight)

    @property
    def value(self) -> float:
        return float(Fraction(self.total, self.weight)) if self.weight else math.nan


def _sum(name: str, values: HostArray) -> int:
    from merlin_arrow.metrics.kernels import add_exactly

    total = 0
    for start in range(0, len(values), _MOST_TERMS):
        digits = np.zeros(_DIGITS, np.int64)
        if add_exactly(values[start : start + _MOST_TERMS].view(np.int64), digits) == _NOT_FINITE:
            raise ConversionError(f"{name!r} overflows float64", "Scale the inputs down.")
        total += sum(int(digits[at]) << 32 * at for at in digits.nonzero()[0].tolist())
    return total
