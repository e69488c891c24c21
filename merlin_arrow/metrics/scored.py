"""Labels and scores, side by side with their groups and weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.metrics.reading import Values, aligned, check_pairing, read


class Scored(NamedTuple):
    """`groups` and `weights` have either the lists of the labels, or one value for each row."""

    labels: Values
    scores: Values
    groups: Values | None
    weights: Values | None

    @classmethod
    def of(cls, y_true: Any, y_score: Any, groups: Any, weights: Any) -> Scored:
        check_pairing({"y_true": y_true, "y_score": y_score, "groups": groups, "weights": weights})
        given = read("y_true", y_true), read("y_score", y_score)
        labels, scores = aligned(*given)
        padded = next((x for x in given if x.real is not None), labels)
        return cls(
            labels.numbers(),
            scores.numbers(),
            None if groups is None else _beside(labels, padded, read("groups", groups)),
            None
            if weights is None
            else checked_weights(_beside(labels, padded, read("weights", weights))),
        )

    def with_float_scores(self) -> Scored:
        return self._replace(scores=self.scores.floats(keep_float32=True))

    def for_each_item(self, given: Values, values: HostArray) -> HostArray:
        """`values`, which are laid out as `given` is, with one for each label."""
        if given.offsets is None and self.labels.offsets is not None:
            return values.repeat(np.diff(self.labels.offsets))
        return values

    def item_weights(self) -> HostArray | None:
        return None if self.weights is None else self.for_each_item(self.weights, self.weights.flat)


def _beside(labels: Values, padded: Values, given: Values) -> Values:
    if given.rows == labels.rows and given.real is None and given.has_one_a_row:
        return given._replace(offsets=None, width=None)
    return aligned(labels, aligned(padded, given)[1])[1]


def checked_weights(given: Values) -> Values:
    weights = given.numbers().floats()
    weights.refuse((weights.flat < 0) | np.isinf(weights.flat), "Give finite weights of 0 or more.")
    return weights
