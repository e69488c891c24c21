"""An epoch in parts that can be read apart, and together give the batches of the whole."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from merlin_arrow.pipeline import passes, shares
from merlin_arrow.pipeline.inputs.base import typical_bytes
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.shares import Cut
from merlin_arrow.table import Table
from merlin_arrow.table.empty import empty_table

_PART_BYTES = 256 << 20
# Several, so that a worker which is slow, or starts late, does not hold up the end.
_PARTS_FOR_A_WORKER = 4
_BLOCK_BYTES = 16 << 20
_MOST_BLOCK_ROWS = 1 << 16


def rows_in(plan: Plan, size: int) -> int:
    """About how many rows take `size` bytes, as they are read or as they are delivered."""
    read = sum(plan.input.weights(plan.read.column_names).values())
    return max(1, int(size / max(read, sum(map(typical_bytes, plan.schema)), 1)))


def counts_on_earlier_rows(plan: Plan) -> bool:
    """Whether what becomes of a row depends on how many rows, not known now, came before it."""
    is_random = any(step.is_random for step in (*plan.steps, *plan.batch_steps))
    return not plan.is_counted and (is_random or plan.drop_last or plan.most_results is not None)


def split(plan: Plan, workers: int, rows: int | None = None) -> list[Cut]:
    """Parts of about `rows` rows, or of a size that suits so many workers. At least one."""
    whole = passes.whole_cut(plan)
    total = shares.length(whole.ranges)
    if plan.is_stream or counts_on_earlier_rows(plan) or not total:
        return [whole]
    rows = rows or min(rows_in(plan, _PART_BYTES), -(-total // (workers * _PARTS_FOR_A_WORKER)))
    size = plan.deal.batch_size
    count = -(-total // max(rows, size))
    wanted = np.linspace(0, total, count + 1)[1:-1]
    # To begin inside a row group or a shuffled window, a part would have to decode all of it.
    starts = [x.start for x in plan.stretches(0)] if plan.shuffle else accumulate(plan.sizes)
    seams = np.array([0, *starts]) - whole.ranges[0][0]
    nearest = seams[np.searchsorted((seams[1:] + seams[:-1]) / 2, wanted)]
    wanted = np.where(abs(nearest - wanted) <= total / count / 2, nearest, wanted)
    last = min(whole.full * size, total - 1)
    edges = {int(x) for x in np.ceil(wanted / size) * size if 0 < x <= last}
    parts = []
    for low, high in pairwise([0, *sorted(edges), total]):
        tail = whole.tail if high == total else ()
        full = (high - low - sum(tail)) // size if plan.is_counted else math.inf
        parts.append(Cut(list(shares.within(whole.ranges, [(low, high)])), full, tail))
    return parts


def blocks(plan: Plan, cut: Cut | None = None) -> Generator[Table, None, None]:
    """`passes.blocks` for a part, by default the whole. Models get many batches for one plan."""
    cut = cut or passes.whole_cut(plan)
    if not plan.batch_steps:
        yield from passes.blocks(plan, 0, cut.ranges)
        return
    plan, cut = _in_bulk(replace(plan, is_only_read=True), cut)
    is_empty = True
    with closing(passes.start(plan, 0, cut.ranges)) as run:
        for batches in passes.batches(plan, run, cut, 0):
            is_empty = False
            yield batches.table
    if is_empty:
        yield empty_table(plan.schema)


def _in_bulk(plan: Plan, cut: Cut) -> tuple[Plan, Cut]:
    """With batches that each hold several of the plan's own, if no step can tell."""
    assert plan.batch_size
    is_cut_by_batch = not plan.is_counted and (plan.drop_last or plan.shard or plan.is_random)
    if is_cut_by_batch or any(step.needs_one_batch for step in plan.batch_steps):
        return plan, cut
    count = max(1, min(rows_in(plan, _BLOCK_BYTES), _MOST_BLOCK_ROWS) // plan.batch_size)
    if plan.is_counted:
        full, rest = divmod(int(cut.full), count)
        cut = Cut(cut.ranges, full, (rest * plan.batch_size,) * (rest > 0) + cut.tail)
    return replace(plan, batch_size=count * plan.batch_size), cut
