"""Metrics that are a mean over single labels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.metrics.means import Mean, Terms
from merlin_arrow.metrics.reading import Values, packed
from merlin_arrow.metrics.scored import Scored

_EPSILON = np.finfo(np.float64).eps
_IN_CACHE = 1 << 16


def positives(labels: Values, metric: str) -> HostArray:
    """Where the labels are 1. All others must be 0."""
    is_one: HostArray = labels.flat == 1
    remedy = f"{metric} takes labels of 0 and 1: for grades, or -1 and 1, pass `labels > 0`."
    labels.refuse(is_one != (labels.flat != 0), remedy)
    return is_one


def pointwise_terms(name: str, scored: Scored) -> Terms:
    return Terms(np.concatenate([np.zeros(0), *_slices(name, scored)]), scored.item_weights())


def pointwise_mean(name: str, scored: Scored) -> Mean:
    """The mean of `pointwise_terms`, which is several times as fast a slice at a time."""
    weights, mean = scored.item_weights(), Mean()
    for at, values in enumerate(_slices(name, scored)):
        each = None if weights is None else weights[at * _IN_CACHE :][:_IN_CACHE]
        mean = mean.plus(Mean.of(name, Terms(values, each)))
    return mean


def finished(name: str, mean: Any) -> Any:
    """A metric from the mean of its terms."""
    return mean**0.5 if name == "rmse" else mean


def _slices(name: str, scored: Scored) -> Iterator[HostArray]:
    from merlin_arrow.metrics.kernels import distances

    labels, scores, is_checked = _labels(name, scored), scored.scores.flat, False
    for start in range(0, len(labels), _IN_CACHE):
        true, given = labels[start : start + _IN_CACHE], scores[start : start + _IN_CACHE]
        if name == "accuracy":
            yield np.asarray((given > 0.5) == true, np.float64)
            continue
        if true.dtype not in (np.int64, np.float32):
            true = true.astype(np.float64, copy=False)
        terms = np.empty(len(true))
        if distances(packed(true), given, name == "rmse", terms) and not is_checked:
            _check_large(name, scored)
            is_checked = True
        if name == "log_loss":
            terms.clip(_EPSILON, 1 - _EPSILON, out=terms)
            np.negative(np.log(terms, out=terms), out=terms)
        yield terms


def _labels(name: str, scored: Scored) -> HostArray:
    labels, scores = scored.labels, scored.scores
    if name == "log_loss":
        wrong = (scores.flat < 0) | (scores.flat > 1)
        scores.refuse(wrong, "log_loss takes probabilities from 0 to 1: apply a sigmoid to logits.")
        # The distance from the other label is the chance given to the true one.
        return ~positives(labels, name)
    flat: HostArray = labels.flat
    return positives(labels, name) if name == "accuracy" else flat


def _check_large(name: str, scored: Scored) -> None:
    for given in (scored.labels.floats(), scored.scores):
        given.refuse(np.isinf(given.flat), f"{name} takes finite numbers.")
