"""Models side by side, with a paired bootstrap of their differences."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.errors import Error, SchemaError
from merlin_arrow.metrics.comparison import Comparison, Difference
from merlin_arrow.metrics.curves import Curve, sorted_with_order
from merlin_arrow.metrics.evaluator import Empty, Names, evaluate, evaluate_topk
from merlin_arrow.metrics.ids import numbered
from merlin_arrow.metrics.means import Terms
from merlin_arrow.metrics.names import parsed
from merlin_arrow.metrics.pointwise import finished, pointwise_terms
from merlin_arrow.metrics.ranking import Runs, runs_of, whole_queries
from merlin_arrow.metrics.reading import check_columns, check_pairing
from merlin_arrow.metrics.scored import Scored
from merlin_arrow.metrics.topk import Retrieved
from merlin_arrow.table import table

_MOST_RESAMPLES = 10_000_000
_COUNTS_AT_ONCE = 1 << 18


class _Resampler:
    """One model's metrics, for any number of copies of each unit: a query, or else a row."""

    def __init__(self, units: int, noun: str) -> None:
        self.units, self.noun = units, noun
        self._sums: dict[str, HostArray] = {}
        self._curve: Curve | None = None
        self._classes: list[tuple[HostArray, HostArray, HostArray]] = []

    def add_mean(self, name: str, terms: Terms, unit_of: HostArray | None = None) -> None:
        weights = np.ones(len(terms.values)) if terms.weights is None else terms.weights
        both = [terms.values * weights, weights]
        if unit_of is not None:
            both = [np.bincount(unit_of, each, self.units) for each in both]
        self._sums[name] = np.stack(both)

    def add_curve(self, scored: Scored, unit_of: HostArray) -> None:
        weights, scores = scored.item_weights(), []
        for label in (1, 0):
            rows = np.flatnonzero(scored.labels.flat == label)
            ascending, order = sorted_with_order(scored.scores.flat[rows])
            rows = rows[order[::-1]]
            each = np.ones(len(rows)) if weights is None else weights[rows]
            scores.append(ascending)
            self._classes.append((each, unit_of[rows], np.empty(len(rows) + 1)))
        self._curve = Curve.of(*scores)

    def metrics(self, counts: HostArray) -> dict[str, HostArray]:
        """Each metric for each row of `counts`; NaN where that leaves it undefined."""
        from merlin_arrow.metrics.kernels import accumulate

        with np.errstate(invalid="ignore"):
            found = {k: finished(k, np.divide(*(x @ counts.T))) for k, x in self._sums.items()}
        if self._curve is not None:
            areas = []
            for drawn in counts:
                for weights, units, totals in self._classes:
                    accumulate(weights, units, drawn, totals)
                areas.append(self._curve.areas([totals for _, _, totals in self._classes]))
            found |= {name: np.array([each[name] for each in areas]) for name in areas[0]}
        return found


class _Options(NamedTuple):
    baseline: str | None
    confidence: float
    resamples: int
    seed: int


def compare(
    y_true: Any,
    scores: Any,
    names: Names,
    groups: Any = None,
    weights: Any = None,
    empty: Empty = "zero",
    *,
    baseline: str | None = None,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Comparison:
    """`evaluate` for each model in `scores`, and an interval for its difference from `baseline`.

    `scores` is a dict by model, or a table with a column for each. The baseline is the first by
    default. Whole queries are resampled where there are any, and otherwise rows.

    >>> found = compare([0, 1, 0, 1], {"a": [1, 4, 3, 2], "b": [1, 4, 2, 3]}, ["auc"])
    >>> found["b"], found.differences["b"]["auc"].value
    ({'auc': 1.0}, 0.25)
    """
    metrics = parsed(names)
    first: list[tuple[Scored, HostArray]] = []

    def prepare(y_score: Any) -> tuple[dict[str, float], _Resampler]:
        values = evaluate(y_true, y_score, metrics.names, groups, weights, empty)
        scored = Scored.of(y_true, y_score, groups, weights).with_float_scores()
        unit_of, resampler = _units(scored)
        if first:
            _check_same_items(*first[0], scored, unit_of)
        else:
            first.append((scored, unit_of))
        if metrics.ranking:
            if resampler.noun == "rows":
                raise SchemaError(
                    f"{metrics.ranking[0].name!r} of flat rows is one query, too few to resample",
                    "Pass groups= to say which rows are ranked together.",
                )
            runs = Runs.of(scored)
            runs = runs if runs.groups is None else whole_queries([runs])
            for name, terms in runs.terms(metrics.ranking, empty).items():
                resampler.add_mean(name, terms)
        for name in metrics.pointwise:
            resampler.add_mean(name, pointwise_terms(name, scored), unit_of)
        if metrics.curves:
            resampler.add_curve(scored, unit_of)
        return values, resampler

    return _compared(scores, prepare, _Options(baseline, confidence, resamples, seed))


def _check_same_items(first: Scored, units: HostArray, other: Scored, theirs: HostArray) -> None:
    check_columns(first.scores._replace(name="the first model"), other.scores)
    if not (np.array_equal(units, theirs) and np.array_equal(first.labels.flat, other.labels.flat)):
        raise SchemaError(
            "The padding of the scores leaves other items than the first model has",
            "Give ragged or padded labels, which then mask every model alike.",
        )


def _units(scored: Scored) -> tuple[HostArray, _Resampler]:
    """The unit of each label, and an empty resampler of those units."""
    labels = scored.labels
    if scored.groups is None and (
        labels.offsets is None or 1 in (labels.width, scored.scores.width)
    ):
        return np.arange(len(labels.flat)), _Resampler(len(labels.flat), "rows")
    offsets, groups = runs_of(scored)
    units, count = (np.arange(labels.rows), labels.rows) if groups is None else numbered(groups)
    return units.repeat(np.diff(offsets)), _Resampler(count, "queries")


def compare_topk(
    relevant_ids: Any,
    ranked_ids: Any,
    names: Names,
    *,
    gains: Any = None,
    weights: Any = None,
    empty: Empty = "zero",
    padding: Any = None,
    catalog: Any = None,
    baseline: str | None = None,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Comparison:
    """`compare` for each model's ranked ids, with the options of `evaluate_topk`.

    Coverage has no interval, because every resample would cover less than the data does.
    """
    metrics = parsed(names)
    given = {"gains": gains, "weights": weights, "padding": padding}

    def prepare(ranked: Any) -> tuple[dict[str, float], _Resampler]:
        values = evaluate_topk(
            relevant_ids, ranked, metrics.names, empty=empty, catalog=catalog, **given
        )
        found = Retrieved.of(relevant_ids, ranked, **given)
        resampler = _Resampler(found.queries, "queries")
        for name, terms in found.terms(metrics.ranking, empty).items():
            resampler.add_mean(name, terms)
        return values, resampler

    return _compared(ranked_ids, prepare, _Options(baseline, confidence, resamples, seed))


def _compared(
    models: Any, prepare: Callable[[Any], tuple[dict[str, float], _Resampler]], options: _Options
) -> Comparison:
    baseline, confidence, resamples, seed = options
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, not {confidence!r}")
    if operator.index(resamples) < (least := math.ceil(round(2 / (1 - confidence), 6))):
        raise ValueError(f"A confidence of {confidence} needs at least {least} resamples")
    if resamples > _MOST_RESAMPLES:
        raise ValueError(f"resamples must be at most {_MOST_RESAMPLES:,}, not {resamples:,}")
    named = list((models if hasattr(models, "items") else table(models)).items())
    outputs = dict(named)
    if not 0 < len(outputs) == len(named) or not all(isinstance(model, str) for model in outputs):
        raise SchemaError(
            f"The models are {[model for model, _ in named[:20]]}",
            "Give one or more, named by distinct strings.",
        )
    check_pairing(outputs)
    baseline = next(iter(outputs)) if baseline is None else baseline
    if baseline not in outputs:
        raise SchemaError(f"There is no model {baseline!r}", f"Choose from {list(outputs)}.")
    values, resamplers = {}, {}
    for model, output in outputs.items():
        try:
            values[model], resamplers[model] = prepare(output)
        except Error as error:
            error.place = ", ".join(filter(None, [f"model {model!r}", error.place]))
            raise
    units, noun = resamplers[baseline].units, resamplers[baseline].noun
    resampled = f"{units:,} {noun}"
    if units < 2 or any(each.units != units for each in resamplers.values()):
        found = {model: each.units for model, each in resamplers.items()}
        raise SchemaError(
            f"The models have {found} queries or rows", "Give them all the same two or more."
        )
    drawn = _drawn(resamplers, units, resamples, seed) if len(outputs) > 1 else {}
    differences = {
        model: {
            name: Difference(
                value - values[baseline][name],
                *_interval(drawn[model].get(name), drawn[baseline].get(name), confidence),
            )
            for name, value in values[model].items()
        }
        for model in outputs
        if model != baseline
    }
    return Comparison(values, differences, baseline, confidence, resamples, resampled)


def _drawn(
    models: Mapping[str, _Resampler], units: int, resamples: int, seed: int
) -> dict[str, dict[str, HostArray]]:
    """Every model's metrics on the same resamples."""
    rng, step = np.random.default_rng(seed), max(1, _COUNTS_AT_ONCE // units)
    parts: dict[str, list[dict[str, HostArray]]] = {model: [] for model in models}
    for start in range(0, resamples, step):
        counts = np.empty((min(step, resamples - start), units))
        for row in counts:
            row[:] = np.bincount(rng.integers(units, size=units), minlength=units)
        for model, resampler in models.items():
            parts[model].append(resampler.metrics(counts))
    return {
        model: {name: np.concatenate([part[name] for part in found]) for name in found[0]}
        for model, found in parts.items()
    }


def _interval(ours: HostArray | None, theirs: HostArray | None, confidence: float) -> list[float]:
    """Percentiles of the differences, over the resamples in which the metric is defined."""
    differences = np.zeros(0) if ours is None or theirs is None else ours - theirs
    differences = differences[~np.isnan(differences)]
    if not len(differences):
        return [math.nan, math.nan]
    return list(map(float, np.quantile(differences, [(1 - confidence) / 2, (1 + confidence) / 2])))
