"""Metrics at k, for each query."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import SchemaError
from merlin_arrow.metrics.ids import ids_of, joined, numbered
from merlin_arrow.metrics.means import Terms
from merlin_arrow.metrics.names import RANKING, Metric
from merlin_arrow.metrics.reading import Values, packed
from merlin_arrow.metrics.scored import Scored

ONE_LIST = pa.bool_()
"""The type of the one group of flat rows that were given none. No given group has it."""
_ONE_WEIGHT = "Metrics at k weigh whole queries: give one weight for each, or repeat it."


class Runs(NamedTuple):
    """Consecutive items of one query. With `groups`, runs of one group are parts of one query."""

    labels: HostArray
    scores: HostArray
    offsets: HostArray
    weights: HostArray | None
    groups: pa.Array | None

    @classmethod
    def of(cls, scored: Scored) -> Runs:
        labels, scores, given, weights = scored
        check_gains(labels)
        if given is None and 1 in (labels.width, scores.width):
            raise SchemaError(
                f"Labels and scores of the shape [{labels.rows}, 1] could be one query or many",
                "Pass groups= to say which rows are ranked together.",
            )
        offsets, groups = runs_of(scored)
        if weights is None or (offsets is labels.offsets and weights.offsets is None):
            each = None if weights is None else weights.flat
        else:
            each = _run_weights(weights, scored.for_each_item(weights, weights.flat), offsets)
        return cls(labels.flat, scores.flat, offsets, each, groups)

    def copied(self) -> Runs:
        """In memory that the caller cannot reuse."""
        return Runs(
            self.labels.copy(),
            self.scores.copy(),
            self.offsets.copy(),
            None if self.weights is None else self.weights.copy(),
            joined([self.groups], "The groups"),
        )

    def terms(self, metrics: Sequence[Metric], empty: str) -> dict[str, Terms]:
        """Each metric for each run."""
        from merlin_arrow.metrics.ranking_kernels import from_scores

        labels, scores = (packed(np.asarray(x, np.float64)) for x in (self.labels, self.scores))
        longest = longest_list(self.offsets)
        data = labels, scores, self.offsets, longest
        return measured(
            from_scores, data, len(self.offsets) - 1, longest, metrics, self.weights, empty
        )


def runs_of(scored: Scored) -> tuple[HostArray, pa.Array | None]:
    """The offsets of the runs, and their groups unless each is a whole query."""
    offsets, count = scored.labels.offsets, len(scored.labels.flat)
    if scored.groups is None:
        if offsets is not None:
            return packed(offsets), None
        return np.array([0, count] if count else [0]), pa.array([True][:count], ONE_LIST)
    ids = ids_of(scored.groups)
    if offsets is not None and scored.groups.offsets is None:
        return packed(offsets), ids
    if not count:
        return np.zeros(1, np.int64), ids
    import pyarrow.compute as pc

    runs = pc.run_end_encode(ids, run_end_type=pa.int64())
    return np.concatenate([[0], runs.run_ends.to_numpy()]), runs.values


def check_gains(labels: Values) -> None:
    flat = labels.flat
    if len(flat) and not 0 <= flat.min() <= flat.max() < np.inf:
        labels.refuse(
            (flat < 0) | np.isinf(flat),
            "Metrics at k take finite labels of 0 or more. Leave padding out, as ragged lists do.",
        )


def _run_weights(given: Values, weights: HostArray, offsets: HostArray) -> HostArray:
    lengths = np.diff(offsets)
    if not lengths.all():
        raise SchemaError("An empty query has no weight", _ONE_WEIGHT, row=int(lengths.argmin()))
    each: HostArray = weights[offsets[:-1]]
    if (each.repeat(lengths) != weights).any():
        raise SchemaError(f"{given.name!r} differ within a query", _ONE_WEIGHT)
    return each


def whole_queries(parts: Sequence[Runs]) -> Runs:
    """One run for each group in `parts`, in the order of their first appearance."""
    from merlin_arrow.metrics.ranking_kernels import gather_runs

    groups, count = numbered(joined([part.groups for part in parts], "The groups"))
    labels, scores = _joined([x.labels for x in parts]), _joined([x.scores for x in parts])
    lengths = _joined([np.diff(part.offsets) for part in parts])
    offsets, weights = HOST.offsets(lengths), None
    if any(part.weights is not None for part in parts):
        given = _joined(
            [np.ones(len(x.offsets) - 1) if x.weights is None else x.weights for x in parts]
        )
        weights = np.empty(count)
        weights[groups] = given
        if (weights[groups] != given).any():
            raise SchemaError("'weights' differ within a query", _ONE_WEIGHT)
    if count == len(groups):
        return Runs(labels, scores, offsets, weights, None)
    whole = HOST.offsets(np.bincount(groups, lengths, count).astype(np.int64))
    order = np.empty(len(labels), np.int64)
    gather_runs(groups, offsets, whole.copy(), order)
    return Runs(HOST.take(labels, order), HOST.take(scores, order), whole, weights, None)


def _joined(arrays: list[HostArray]) -> HostArray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def longest_list(offsets: HostArray) -> int:
    return int((offsets[1:] - offsets[:-1]).max(initial=0))


def measured(
    kernel: Callable[..., None],
    data: tuple[Any, ...],
    queries: int,
    longest: int,
    metrics: Sequence[Metric],
    weights: HostArray | None,
    empty: str,
) -> dict[str, Terms]:
    """Run a kernel of `ranking_kernels` on `data`, in which no list is longer than `longest`."""
    from merlin_arrow.metrics.ranking_kernels import WORK_ROWS

    kinds = np.array([RANKING.index(metric.kind) for metric in metrics])
    cuts = [metric.k for metric in metrics]
    depth = min(max(cuts), longest)
    discounts = 1 / np.log2(np.arange(2, depth + 2))
    out = np.zeros((len(metrics) + 1, queries))
    kernel(*data, kinds, np.array(cuts), discounts, np.empty((WORK_ROWS, depth)), out)
    if empty == "skip":
        weights = out[-1] if weights is None else out[-1] * weights
    return {metric.name: Terms(row, weights) for metric, row in zip(metrics, out, strict=False)}
