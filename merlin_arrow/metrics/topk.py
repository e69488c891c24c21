"""Lists of ranked ids against the ids that were relevant, and the catalogue that they cover."""

from __future__ import annotations

import operator
from collections.abc import Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import SchemaError
from merlin_arrow.metrics.ids import ids_of, joined, numbered
from merlin_arrow.metrics.means import Terms
from merlin_arrow.metrics.names import Metric
from merlin_arrow.metrics.ranking import check_gains, longest_list, measured
from merlin_arrow.metrics.reading import Values, aligned, check_pairing, packed, read
from merlin_arrow.metrics.scored import checked_weights

Catalog: TypeAlias = int | pa.Array
"""The number of items, or their distinct ids in order."""


class Retrieved(NamedTuple):
    wanted: pa.Array
    grades: HostArray
    wanted_offsets: HostArray
    ranked: pa.Array
    ranked_offsets: HostArray
    weights: HostArray | None

    @classmethod
    def of(
        cls, relevant_ids: Any, ranked_ids: Any, gains: Any, weights: Any, padding: Any
    ) -> Retrieved:
        given = {"relevant_ids": relevant_ids, "ranked_ids": ranked_ids}
        check_pairing(given | {"gains": gains, "weights": weights})
        _refuse_sets("ranked_ids", ranked_ids)
        if gains is not None:
            _refuse_sets("relevant_ids", relevant_ids)
        wanted, ranked = (read(name, data) for name, data in given.items())
        for ids in (wanted, ranked):
            if ids.dtype.kind == "bool":
                raise SchemaError(
                    f"{ids.name!r} holds booleans, not ids",
                    "List the ids of each query, or give labels and scores to evaluate.",
                )
        if ranked.offsets is None and ranked.rows:
            raise SchemaError(
                f"'ranked_ids' has the shape {ranked.shape}", "Give a list of ids for each query."
            )
        each = None if weights is None else checked_weights(read("weights", weights))
        for other in (ranked, each):
            if other and (other.rows != wanted.rows or (other is each and not other.has_one_a_row)):
                raise SchemaError(
                    f"'relevant_ids' has {wanted.rows:,} queries, "
                    f"and {other.name!r} has the shape {other.shape}",
                    "Give one entry for each query.",
                )
        grades = None
        if gains is not None:
            wanted, grades = aligned(wanted, read("gains", gains))
        keep = _real(wanted, padding)
        wanted, ranked = wanted.kept(keep), ranked.kept(_real(ranked, padding))
        if grades is not None:
            grades = grades.kept(keep).numbers().floats()
            check_gains(grades)
        return cls(
            ids_of(wanted),
            np.zeros(0) if grades is None else grades.flat,
            _offsets(wanted),
            ids_of(ranked),
            _offsets(ranked),
            None if each is None else each.flat,
        )

    @property
    def queries(self) -> int:
        return len(self.wanted_offsets) - 1

    def terms(self, metrics: Sequence[Metric], empty: str) -> dict[str, Terms]:
        from merlin_arrow.metrics.ranking_kernels import from_ids

        if not metrics:
            return {}
        if self.wanted.type == self.ranked.type == pa.int64():
            wanted, ranked = (packed(x.to_numpy()) for x in (self.wanted, self.ranked))
        else:
            numbers, _ = numbered(joined([self.wanted, self.ranked], "The relevant and ranked ids"))
            wanted, ranked = np.split(numbers, [len(self.wanted)])
        most = longest_list(self.wanted_offsets)
        data = wanted, self.grades, self.wanted_offsets, ranked, self.ranked_offsets, most
        longest = max(most, longest_list(self.ranked_offsets))
        return measured(from_ids, data, self.queries, longest, metrics, self.weights, empty)

    def shown(self, k: int) -> pa.Array:
        """The distinct ids among the first `k` of any list."""
        ids, offsets = self.ranked, self.ranked_offsets
        if k < longest_list(offsets):
            ids = ids.take(HOST.runs(offsets[:-1], HOST.offsets(np.diff(offsets).clip(max=k))))
        return ids.unique()


def _refuse_sets(name: str, lists: Any) -> None:
    is_of_objects = isinstance(lists, list) or getattr(lists, "dtype", None) is np.dtype(object)
    if is_of_objects and {set, frozenset} & set(map(type, lists)):
        raise SchemaError(f"{name!r} holds sets, which have no order", "Give lists.")


def _real(ids: Values, padding: Any) -> HostArray | None:
    if padding is None or not len(ids.flat):
        return ids.real
    if np.ndim(padding):
        raise TypeError(f"padding must be one id, not {padding!r:.40}")
    both = joined([ids_of(read("padding", [padding])), ids_of(ids)], f"'padding' and {ids.name!r}")
    real: HostArray = pc.not_equal(both[1:], both[0]).to_numpy(zero_copy_only=False)
    return real if ids.real is None else real & ids.real


def _offsets(ids: Values) -> HostArray:
    return np.arange(ids.rows + 1) if ids.offsets is None else packed(ids.offsets)


def catalog_of(given: Any) -> Catalog:
    catalog: Catalog
    if isinstance(given, int | np.integer):
        catalog = size = operator.index(given)
    else:
        ids = list(given) if isinstance(given, Set) else given
        catalog = ids_of(read("catalog", ids)).unique().sort()
        size = len(catalog)
    if size < 1:
        raise SchemaError("'catalog' has no items", "Give the items' ids, or their number.")
    return catalog


def distinct(parts: Sequence[pa.Array]) -> pa.Array:
    return joined(parts, "The ranked ids").unique()


def coverage(shown: pa.Array, catalog: Catalog) -> float:
    """The share of the catalogue that the distinct ids `shown` are."""
    remedy = "Give the whole catalogue, or pass padding= if an id only fills short lists."
    if isinstance(catalog, int):
        if len(shown) > catalog:
            raise SchemaError(
                f"{len(shown):,} ids are ranked, of a catalogue of {catalog:,}", remedy
            )
        return len(shown) / catalog
    both = joined([catalog, shown], "The catalogue and the ranked ids").unique()
    if len(both) > len(catalog):
        raise SchemaError(f"The id {both[len(catalog)].as_py()!r} is not in the catalogue", remedy)
    return len(shown) / len(catalog)
