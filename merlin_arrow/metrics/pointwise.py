"""Metrics that are a mean over single labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.metrics.means import Mean, Terms
from merlin_arrow.metrics.reading import Values
from merlin_arrow.metrics.scored import Scored

_EPSILON = np.finfo(np.float64).eps
_IN_CACHE = 1 << 15


def positives(labels: Values, metric: str) -> HostArray:
    """Where the labels are 1. All others must be 0."""
    is_one: HostArray = labels.flat == 1
    remedy = f"{metric} takes labels of 0 and 1: for grades, or -1 and 1, pass `labels > 0`."
    labels.refuse(is_one != (labels.flat != 0), remedy)
    return is_one


def pointwise_terms(name: str, scored: Scored) -> Terms:
    return Terms(_terms(name, *_checked(name, scored)), scored.item_weights())


def pointwise_mean(name: str, scored: Scored) -> Mean:
    """The mean of `pointwise_terms`, which is several times as fast a slice at a time."""
    (labels, scores), weights, mean = _checked(name, scored), scored.item_weights(), Mean()
    for start in range(0, len(labels), _IN_CACHE):
        part = slice(start, start + _IN_CACHE)
        values = _terms(name, labels[part], scores[part])
        mean = mean.plus(Mean.of(name, Terms(values, None if weights is None else weights[part])))
    return mean


def finished(name: str, mean: Any) -> Any:
    """A metric from the mean of its terms."""
    return mean**0.5 if name == "rmse" else mean


def _checked(name: str, scored: Scored) -> tuple[HostArray, HostArray]:
    labels, scores = scored.labels, scored.scores
    if name in ("rmse", "mae"):
        for given in (labels, scores):
            if given.dtype.is_float:
                given.refuse(np.isinf(given.flat), f"{name} takes finite numbers.")
        return labels.within_float64().flat, scores.flat
    if name == "log_loss":
        wrong = (scores.flat < 0) | (scores.flat > 1)
        scores.refuse(wrong, "log_loss takes probabilities from 0 to 1: apply a sigmoid to logits.")
    return positives(labels, name), scores.flat


def _terms(name: str, labels: HostArray, scores: HostArray) -> HostArray:
    terms: HostArray
    if name == "accuracy":
        return np.asarray((scores > 0.5) == labels, np.float64)
    with np.errstate(over="ignore"):
        # For log_loss, the distance from the other label is the chance given to the true one.
        terms = (~labels if name == "log_loss" else labels).astype(np.float64)
        terms -= scores
        (np.square if name == "rmse" else np.abs)(terms, out=terms)
    if name == "log_loss":
        terms.clip(_EPSILON, 1 - _EPSILON, out=terms)
        np.negative(np.log(terms, out=terms), out=terms)
    return terms
