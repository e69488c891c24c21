"""The metrics' names, and what each one needs."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from merlin_arrow.errors import SchemaError

RANKING = ("precision", "recall", "hit_rate", "mrr", "map", "ndcg")
CURVES = ("auc", "average_precision")
POINTWISE = ("log_loss", "accuracy", "rmse", "mae")
COVERAGE = "coverage"
WHOLE_LIST = 1 << 62

_AT_K = (*RANKING, COVERAGE)
_KINDS = (*_AT_K, *CURVES, *POINTWISE)
# Without a k these would be taken for the classification metrics of the same names.
_NEED_K = ("precision", "recall", "hit_rate")


class Metric(NamedTuple):
    name: str
    kind: str
    k: int


class Metrics(NamedTuple):
    """The metrics asked for: in their order, and by the pass that they share."""

    names: tuple[str, ...]
    ranking: tuple[Metric, ...]
    coverage: tuple[Metric, ...]
    curves: tuple[str, ...]
    pointwise: tuple[str, ...]


def parsed(names: str | Iterable[str]) -> Metrics:
    return _parsed((names,) if isinstance(names, str) else tuple(dict.fromkeys(names)))


@lru_cache(maxsize=256)
def _parsed(names: tuple[str, ...]) -> Metrics:
    if not names:
        raise SchemaError("No metric is named", 'Give a list such as ["ndcg@10", "auc"].')
    metrics = list(map(_metric, names))
    return Metrics(
        names,
        tuple(metric for metric in metrics if metric.kind in RANKING),
        tuple(metric for metric in metrics if metric.kind == COVERAGE),
        tuple(name for name in names if name in CURVES),
        tuple(name for name in names if name in POINTWISE),
    )


def _metric(name: str) -> Metric:
    kind, at, k = str(name).partition("@")
    if kind not in _KINDS:
        nearest = difflib.get_close_matches(kind.lower(), _KINDS, n=1)
        remedy = f"Did you mean {nearest[0] + at + k!r}?" if nearest else f"Choose from {_KINDS}."
        raise SchemaError(f"There is no metric {name!r}", remedy)
    if at and kind not in _AT_K:
        raise SchemaError(f"{name!r} has a k, which {kind} does not take", f"Ask for {kind!r}.")
    if (at or kind in _NEED_K) and not re.fullmatch("[1-9][0-9]{0,17}", k):
        raise SchemaError(f"{name!r} needs a k of 1 or more", f"Write it as in '{kind}@10'.")
    return Metric(name, kind, int(k) if at else WHOLE_LIST)
