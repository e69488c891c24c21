"""Exact areas under the ROC and precision-recall curves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.errors import ConversionError

Pair = tuple[HostArray, HostArray]
"""Something of the positives, and the same of the negatives."""
_UNWEIGHTED = np.zeros(0), np.zeros(0)


class Classes(NamedTuple):
    """Copies of some scores and their weights, by class."""

    scores: Pair
    weights: Pair | None

    @classmethod
    def of(cls, is_positive: HostArray, scores: HostArray, weights: HostArray | None) -> Classes:
        return cls(
            _split(scores, is_positive), None if weights is None else _split(weights, is_positive)
        )


def _split(values: HostArray, is_positive: HostArray) -> Pair:
    from merlin_arrow.metrics.kernels import split

    count = np.count_nonzero(is_positive)
    chosen, others = (np.empty(size + 1, values.dtype) for size in (count, len(values) - count))
    split(values, is_positive, chosen, others)
    return chosen[:-1], others[:-1]


class Curve(NamedTuple):
    """How the positives and negatives interleave, which no weight changes."""

    steps: HostArray
    counts: tuple[int, int]

    @classmethod
    def of(cls, positives: HostArray, negatives: HostArray) -> Curve:
        """From scores that ascend."""
        from merlin_arrow.metrics.kernels import find_steps

        steps = np.empty((len(positives), 3), np.int64)
        count = find_steps(positives, negatives, steps)
        return cls(steps[:count], (len(positives), len(negatives)))

    def areas(self, totals: Sequence[HostArray] | None = None) -> dict[str, float]:
        """`totals` are each class's running weights, from 0, with the best score first."""
        from merlin_arrow.metrics.kernels import areas

        true, false = [float(x[-1]) for x in totals] if totals else self.counts
        if math.isinf(2.0 * true * false):
            raise ConversionError("The weights overflow float64", "Scale them down.")
        # A power of two rounds nothing, and keeps the products of tiny weights above 0.
        scale = 2.0 ** min(-math.frexp(false)[1], 1000)
        positives, negatives = totals or _UNWEIGHTED
        beaten, precision = areas(self.steps, positives, negatives, scale)
        return {
            "auc": max(1 - beaten / true / (false * scale), 0.0) if true and false else math.nan,
            "average_precision": precision / true if true else 0.0 if false else math.nan,
        }


def areas_of(parts: Sequence[Classes]) -> dict[str, float]:
    scores = [np.concatenate([part.scores[side] for part in parts]) for side in (0, 1)]
    if all(part.weights is None for part in parts):
        for side in scores:
            side.sort()
        return Curve.of(*scores).areas()
    totals = []
    for at in (0, 1):
        weights = [x.weights[at] if x.weights else np.ones(len(x.scores[at])) for x in parts]
        scores[at], order = sorted_with_order(scores[at])
        totals.append(np.zeros(len(order) + 1))
        np.concatenate(weights).take(order[::-1]).cumsum(out=totals[at][1:])
    return Curve.of(*scores).areas(totals)


def sorted_with_order(scores: HostArray) -> Pair:
    order = scores.argsort()
    return scores.take(order), order
