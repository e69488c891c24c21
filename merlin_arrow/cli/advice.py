"""What will go badly when a data set is shuffled and loaded, and what to do about it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, pairwise
from statistics import median_low

from merlin_arrow.backends import NUMPY, get_backend
from merlin_arrow.cli.data import Data
from merlin_arrow.io.statistics import Summary
from merlin_arrow.schema import Schema
from merlin_arrow.schema.markup import counted
from merlin_arrow.table.tensors import TensorPlan

# With this many row groups in a window, batches resemble the whole even if the data is sorted.
_WELL_MIXED = 8
_MANY_GROUPS, _TINY_GROUP_BYTES = 100, 256 << 10
_NAMED, _SAMPLED_WINDOWS = 5, 10_000


def on_layout(
    data: Data, window: int | None, summaries: Mapping[str, list[Summary]]
) -> tuple[dict[str, int], list[str]]:
    """Figures of the first epoch's shuffle, and advice on it."""
    plan, advice = data.dataset.shuffle(window=window)._plan, []
    windows, groups = list(islice(plan.windows(0), _SAMPLED_WINDOWS)), len(plan.sizes)
    mixed = median_low([len(x.pieces) for x in windows] or [0])
    rewrite = "rewrite the data with write_parquet in smaller row groups"
    if len(windows) > 1 and mixed < min(_WELL_MIXED, groups):
        apart = [name for name, x in summaries.items() if _is_clustered(x)]
        risk = (
            f"The row groups differ in {_listed(apart)}, so" if apart else "If the data is sorted,"
        )
        advice.append(
            f"A window mixes only {mixed} of {groups:,} row groups. {risk} batches will not "
            f"resemble the whole. Use a larger window, or {rewrite}."
        )
    if any(piece.start for x in windows for piece in x.pieces):
        advice.append(
            "Row groups are read in pieces, front to back, so the first rows of each come "
            f"early in every epoch. Use a larger window, or {rewrite}."
        )
    if groups >= _MANY_GROUPS:
        rows = median_low(plan.sizes)
        if rows * plan.input.row_bytes < _TINY_GROUP_BYTES:
            advice.append(
                f"A typical row group has only {counted(rows, 'row')}, which is slow to read. "
                "Rewrite the data with write_parquet, which makes them 32 MiB."
            )
    figures = {
        "windows": len(windows) * data.rows // max(sum(x.rows for x in windows), 1),
        "window_rows": median_low([x.rows for x in windows] or [0]),
        "mixed_groups": mixed,
    }
    return figures, advice


def _is_clustered(groups: Sequence[Summary]) -> bool:
    """Whether the row groups' ranges differ, and those that differ at most touch."""
    spans = sorted({group.span for group in groups if group.span})
    return len(spans) > 1 and all(a[1] <= b[0] for a, b in pairwise(spans))


def on_nulls(schema: Schema, nulls: Mapping[str, int | None], to: str) -> list[str]:
    backend = get_backend(to)
    refused = TensorPlan(schema, lambda _: backend, lambda _: NUMPY).refused
    names = [name for name in refused if nulls[name]]
    return [f"A loader needs fill= or mask= for the nulls in {_listed(names)}."] if names else []


def _listed(names: Iterable[str]) -> str:
    shown = list(map(repr, names))
    return ", ".join(shown[:_NAMED]) + f" and {len(shown) - _NAMED:,} more" * (len(shown) > _NAMED)
