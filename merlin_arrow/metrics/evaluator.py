"""Metrics over one set of scores, or over a stream of them."""

from __future__ import annotations

import copy
import math
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import pyarrow as pa

from merlin_arrow.errors import SchemaError, StateError
from merlin_arrow.metrics.curves import Classes, areas_of
from merlin_arrow.metrics.ids import common_type
from merlin_arrow.metrics.means import Mean, Terms
from merlin_arrow.metrics.names import parsed
from merlin_arrow.metrics.pointwise import finished, pointwise_mean, positives
from merlin_arrow.metrics.ranking import ONE_LIST, Runs, whole_queries
from merlin_arrow.metrics.scored import Scored
from merlin_arrow.metrics.topk import Retrieved, catalog_of, coverage, distinct

Names = str | Iterable[str]
Empty = Literal["zero", "skip"]


class Evaluator:
    """Metrics over batches. It pickles, and merges with those of other processes.

    It keeps no reference to its inputs, and a call that raises leaves it as it was. Threads may
    share one.

    >>> first, second = Evaluator(["auc", "mrr"]), Evaluator(["auc", "mrr"])
    >>> first.update([1, 0], [0.75, 0.5], groups=["ann", "bo"])
    >>> second.update([0, 1], [0.25, 0.375], groups=["ann", "bo"])
    >>> first.merge(second).compute()
    {'auc': 0.75, 'mrr': 0.75}
    """

    def __init__(self, names: Names, *, empty: Empty = "zero", catalog: Any = None) -> None:
        if empty not in ("zero", "skip"):
            raise ValueError(f'empty must be "zero" or "skip", not {empty!r}')
        self._metrics, self._empty = parsed(names), empty
        self._catalog = None if catalog is None else catalog_of(catalog)
        if self._metrics.coverage and catalog is None:
            raise SchemaError(
                f"{self._metrics.coverage[0].name!r} needs a catalogue",
                "Pass catalog= to evaluate_topk or Evaluator: the items' ids, or their number.",
            )
        self._lock = threading.Lock()
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        """The state between two updates, in containers that later ones leave alone."""
        with self._lock:
            return {
                name: x.copy() if isinstance(x, list | dict) else x
                for name, x in vars(self).items()
                if name != "_lock"
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def names(self) -> list[str]:
        """The metrics that it computes."""
        return list(self._metrics.names)

    def __repr__(self) -> str:
        return f"<Evaluator of {self.names} after {self._rows:,} rows>"

    def reset(self) -> None:
        """Forget every update."""
        with self._lock:
            self._rows = 0
            self._means: dict[str, Mean] = {}
            self._classes: list[Classes] = []
            self._runs: list[Runs] = []
            self._group_types: set[pa.DataType] = set()
            self._shown: dict[str, list[pa.Array]] = {x.name: [] for x in self._metrics.coverage}

    def update(self, y_true: Any, y_score: Any, groups: Any = None, weights: Any = None) -> None:
        """Add a batch, given as for `evaluate`. A group may go on in any other batch."""
        self._add(Scored.of(y_true, y_score, groups, weights).with_float_scores(), keep=True)

    def _add(self, scored: Scored, keep: bool) -> None:
        metrics = self._metrics
        if metrics.coverage:
            raise SchemaError(
                f"{metrics.coverage[0].name!r} needs ids, not scores",
                "Use evaluate_topk or update_topk.",
            )
        means = {name: pointwise_mean(name, scored) for name in metrics.pointwise}
        classes, runs = [], []
        if metrics.curves:
            is_positive = positives(scored.labels, metrics.curves[0])
            classes = [Classes.of(is_positive, scored.scores.flat, scored.item_weights())]
        if metrics.ranking:
            found = Runs.of(scored)
            if found.groups is None:
                means |= _means(found.terms(metrics.ranking, self._empty))
            elif len(found.groups):
                runs = [found.copied() if keep else found]
        self._absorb(scored.labels.rows, means, classes, runs, {})

    def update_topk(
        self,
        relevant_ids: Any,
        ranked_ids: Any,
        *,
        gains: Any = None,
        weights: Any = None,
        padding: Any = None,
    ) -> None:
        """Add a batch of whole queries, given as for `evaluate_topk`."""
        metrics = self._metrics
        if others := metrics.curves + metrics.pointwise:
            raise SchemaError(f"{others[0]!r} needs scores, not ids", "Use evaluate or update.")
        found = Retrieved.of(relevant_ids, ranked_ids, gains, weights, padding)
        means = _means(found.terms(metrics.ranking, self._empty))
        shown = {metric.name: [found.shown(metric.k)] for metric in metrics.coverage}
        self._absorb(found.queries, means, [], [], shown)

    def merge(self, other: Evaluator) -> Self:
        """Add what `other` has seen, which is left as it is. Returns this evaluator."""
        if not isinstance(other, Evaluator):
            raise TypeError(f"Only an Evaluator can be merged, not a {type(other).__name__}")
        if other is self:
            raise StateError("An evaluator cannot be merged with itself", "Merge only the others.")
        for what, ours, theirs in (
            ("metrics", sorted(self.names), sorted(other.names)),
            ("rules for empty queries", self._empty, other._empty),
            ("catalogues", self._catalog, other._catalog),
        ):
            if type(ours) is not type(theirs) or ours != theirs:
                raise StateError(f"The evaluators have different {what}", "Make them alike.")
        other = copy.copy(other)
        self._absorb(other._rows, other._means, other._classes, other._runs, other._shown)
        return self

    def _absorb(
        self,
        rows: int,
        means: Mapping[str, Mean],
        classes: list[Classes],
        runs: list[Runs],
        shown: Mapping[str, list[pa.Array]],
    ) -> None:
        with self._lock:
            types = self._group_types | {x.groups.type for x in runs if x.groups is not None}
            if ONE_LIST in types and len(types) > 1:
                raise SchemaError(
                    "Some rows have groups and some have none", "Pass groups= every time."
                )
            common_type(types, "The groups")
            seen = {name: _compacted(self._shown[name] + parts) for name, parts in shown.items()}
            # Nothing below can fail.
            self._rows += rows
            self._means |= {
                name: x.plus(self._means.get(name, Mean())) for name, x in means.items()
            }
            self._classes += classes
            self._runs += runs
            self._group_types = types
            self._shown |= seen

    def compute(self) -> dict[str, float]:
        """The metrics of everything seen. Updates may follow.

        A metric that the data leaves undefined is NaN, with a warning that says why.
        """
        return copy.copy(self)._results()

    def _results(self) -> dict[str, float]:
        if not self._rows:
            raise StateError("There are no rows to evaluate", "Give at least one.")
        metrics, means = self._metrics, dict(self._means)
        if self._runs:
            terms = whole_queries(self._runs).terms(metrics.ranking, self._empty)
            means |= {k: x.plus(means.get(k, Mean())) for k, x in _means(terms).items()}
        found = {name: finished(name, mean.value) for name, mean in means.items()}
        if metrics.curves:
            found |= areas_of(self._classes)
        if self._catalog is not None:
            found |= {k: coverage(distinct(x), self._catalog) for k, x in self._shown.items()}
        results = {name: found.get(name, math.nan) for name in metrics.names}
        for name, value in results.items():
            if math.isnan(value):
                why = "only one class has weight" if name == "auc" else "nothing is left to average"
                warnings.warn(f"{name!r} is NaN: {why}", RuntimeWarning, stacklevel=3)
        return results


def _means(terms: Mapping[str, Terms]) -> dict[str, Mean]:
    return {name: Mean.of(name, each) for name, each in terms.items()}


def _compacted(parts: list[pa.Array]) -> list[pa.Array]:
    """Joined whenever they have doubled, so that time and memory follow the distinct ids."""
    parts = [part for part in parts if len(part)]
    common_type({part.type for part in parts}, "The ranked ids")
    is_due = len(parts) > 1 and sum(map(len, parts)) > 2 * len(parts[0])
    return [distinct(parts)] if is_due else parts


def evaluate(
    y_true: Any,
    y_score: Any,
    names: Names,
    groups: Any = None,
    weights: Any = None,
    empty: Empty = "zero",
) -> dict[str, float]:
    """Each metric in `names`, for labels and scores from any frameworks.

    A query is a row of a matrix, a ragged list, or the rows that share a value of `groups`. Flat
    rows without groups are one query. Tied scores count as the mean over their orders. A query
    with nothing relevant scores 0, or is left out with `empty="skip"`.

    Shapes that differ, NaN and values that a metric cannot take raise `SchemaError`, and nulls
    raise `NullError`.

    >>> evaluate([[0, 1, 0, 1]], [[0.9, 0.8, 0.7, 0.1]], ["precision@2", "auc"])
    {'precision@2': 0.5, 'auc': 0.25}
    """
    evaluator = Evaluator(names, empty=empty)
    evaluator._add(Scored.of(y_true, y_score, groups, weights).with_float_scores(), keep=False)
    return evaluator._results()


def evaluate_topk(
    relevant_ids: Any,
    ranked_ids: Any,
    names: Names,
    *,
    gains: Any = None,
    weights: Any = None,
    empty: Empty = "zero",
    padding: Any = None,
    catalog: Any = None,
) -> dict[str, float]:
    """Metrics at k, for each query's relevant ids and its ranked ids, best first.

    `gains` grades the relevant ids for NDCG. The id `padding` is dropped from both lists. An id
    that is ranked twice is a hit at most once. "coverage@k" needs `catalog`: the ids of all items,
    or their number.

    >>> evaluate_topk([[7, 9], [4]], [[9, 3], [5, 4]], ["recall@2", "coverage@1"], catalog=10)
    {'recall@2': 0.75, 'coverage@1': 0.2}
    """
    evaluator = Evaluator(names, empty=empty, catalog=catalog)
    evaluator.update_topk(relevant_ids, ranked_ids, gains=gains, weights=weights, padding=padding)
    return evaluator._results()
