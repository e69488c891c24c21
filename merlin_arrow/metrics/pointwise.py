"""Metrics that are a mean over single labels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.metrics.means import Terms
from merlin_arrow.metrics.reading import Values
from merlin_arrow.metrics.scored import Scored

_EPSILON = np.finfo(np.float64).eps


def positives(labels: Values, metric: str) -> HostArray:
    """Where the labels are 1. All others must be 0."""
    is_one: HostArray = labels.flat == 1
    remedy = f"{metric} takes labels of 0 and 1: compare graded ones with a threshold first."
    labels.refuse(is_one != (labels.flat != 0), remedy)
    return is_one


def pointwise_terms(names: tuple[str, ...], scored: Scored) -> Iterator[tuple[str, Terms]]:
    weights = scored.item_weights() if names else None
    for name in names:
        yield name, Terms(_TERMS[name](scored.labels, scored.scores), weights)


def finished(name: str, mean: Any) -> Any:
    """A metric from the mean of its terms."""
    return mean**0.5 if name == "rmse" else mean


def _log_loss(labels: Values, scores: Values) -> HostArray:
    wrong = (scores.flat < 0) | (scores.flat > 1)
    scores.refuse(wrong, "log_loss takes probabilities from 0 to 1: apply a sigmoid to logits.")
    is_zero = ~positives(labels, "log_loss")
    terms: HostArray = np.subtract(is_zero, scores.flat, dtype=np.float64)
    np.abs(terms, out=terms).clip(_EPSILON, 1 - _EPSILON, out=terms)
    return np.negative(np.log(terms, out=terms), out=terms)


def _accuracy(labels: Values, scores: Values) -> HostArray:
    right: HostArray = (scores.flat > 0.5) == positives(labels, "accuracy")
    return right.astype(np.float64)


def _absolute_error(labels: Values, scores: Values) -> HostArray:
    for given in (labels, scores):
        given.refuse(np.isinf(given.flat), "rmse and mae take finite numbers.")
    with np.errstate(over="ignore"):
        errors: HostArray = labels.flat - scores.flat
    return np.abs(errors, out=errors)


def _squared_error(labels: Values, scores: Values) -> HostArray:
    errors = _absolute_error(labels, scores)
    with np.errstate(over="ignore"):
        return np.square(errors, out=errors)


_TERMS = {
    "log_loss": _log_loss,
    "accuracy": _accuracy,
    "rmse": _squared_error,
    "mae": _absolute_error,
}
