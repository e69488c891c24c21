"""One pass over a plan: the windows that a cut needs, and the batches that they become."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

from merlin_arrow.errors import Error
from merlin_arrow.pipeline import shares
from merlin_arrow.pipeline.assembly import Finish, Visit, delivered, run_steps
from merlin_arrow.pipeline.batching import Batches, joined, whole_batches
from merlin_arrow.pipeline.engine import Run
from merlin_arrow.pipeline.order import Window
from merlin_arrow.pipeline.plan import Limit, Plan, Stretch
from merlin_arrow.pipeline.shares import Cut, Phase, Ranges
from merlin_arrow.table import Table
from merlin_arrow.table.empty import empty_table

_SAMPLE_ROWS = 16
_ROWS_IN_A_TURN = 32


def whole_cut(plan: Plan) -> Cut:
    """A rank's rows in an epoch from its start."""
    cut = shares.cut(plan.positions, [Phase(plan.deal, 0)], plan.rank)
    return cut if plan.is_counted else Cut(cut.ranges, math.inf)


def start(plan: Plan, epoch: int, ranges: Ranges, finish: Finish | None = None) -> Run:
    return Run(plan, _visits(plan, epoch, ranges), epoch, None if plan.batch_steps else finish)


def _visits(plan: Plan, epoch: int, ranges: Ranges) -> Iterator[Visit]:
    wanted, done = deque(ranges), 0
    for stretch in plan.stretches(epoch) if wanted or plan.is_stream else ():
        spans = _turns(plan, stretch) if plan.is_stream else _spans(wanted, stretch)
        if spans:
            _, rows, _, seed = stretch.window
            mixes = () if seed is None else ((rows, seed),)
            visit = Visit(stretch.window, spans, stretch.start, done, mixes)
            yield visit if plan.shuffle or plan.is_random else _trimmed(visit)
            done += shares.length(spans)
        if not wanted and not plan.is_stream:
            return


def _turns(plan: Plan, stretch: Stretch) -> Ranges:
    """With no end to divide by, ranks take turns, a batch at a time."""
    world, size = plan.deal.world_size, plan.batch_size or _ROWS_IN_A_TURN
    if world == 1:
        return [(0, stretch.rows)] if stretch.rows else []
    first = (plan.rank * size - stretch.start) % (world * size) - world * size
    turns = (
        (max(x, 0), min(x + size, stretch.rows)) for x in range(first, stretch.rows, world * size)
    )
    return [(low, high) for low, high in turns if low < high]


def _spans(wanted: deque[tuple[int, int]], stretch: Stretch) -> Ranges:
    """Take from `wanted` what lies in `stretch`, counted from its start."""
    spans, end = [], stretch.start + stretch.rows
    while wanted and wanted[0][0] < end:
        low, high = wanted.popleft()
        if high > end:
            wanted.appendleft((end, high))
        spans.append((low - stretch.start, min(high, end) - stretch.start))
    return spans


def _trimmed(visit: Visit) -> Visit:
    """A window that is in order need not be read before its first wanted row, or after its last."""
    (low, _), (_, high) = visit.spans[0], visit.spans[-1]
    pieces, at = [], 0
    for piece in visit.window.pieces:
        rows = piece.stop - piece.start
        if at < high and at + rows > low:
            first, last = max(low - at, 0), min(high - at, rows)
            pieces.append(piece._replace(start=piece.start + first, stop=piece.start + last))
        at += rows
    window = Window(visit.window.start + low, high - low, tuple(pieces), None)
    spans = [(a - low, b - low) for a, b in visit.spans]
    return Visit(window, spans, visit.position + low, visit.delivered)


def results(plan: Plan, run: Run) -> Iterator[Table]:
    """The blocks of `run`, up to the plan's limit on them."""
    return run.tables() if plan.most_results is None else _limited(run.tables(), plan.most_results)


def _limited(tables: Iterator[Table], left: int) -> Iterator[Table]:
    while left > 0 and (table := next(tables, None)) is not None:
        yield table[:left]
        left -= len(table)


def batches(
    plan: Plan, run: Run, cut: Cut, epoch: int, finish: Finish | None = None
) -> Iterator[Batches]:
    assert plan.batch_size
    whole = whole_batches(results(plan, run), plan.batch_size, cut.full, cut.tail, plan.drop_last)
    if not plan.batch_steps:
        return whole

    def step(table: Table, position: int) -> Batches:
        try:
            table = delivered(plan, run_steps(plan, plan.batch_steps, table, epoch, position))
            return Batches(finish(table) if finish else table, len(table))
        except Error as error:
            if error.row is not None:
                where = f"the batch at position {position:,}" if plan.is_counted else "a batch"
                error.place = f"row {error.row} of {where} in epoch {epoch}"
            raise

    each = chain.from_iterable(map(Batches.tables, whole))
    return run.mapped(partial(step, *pair) for pair in _positioned(plan, each, cut))


def _positioned(plan: Plan, tables: Iterable[Table], cut: Cut) -> Iterator[tuple[Table, int]]:
    """Each batch with the position of its first row, or else with a number of its own."""
    ranges, used = deque(cut.ranges), 0
    for number, table in enumerate(tables):
        if not plan.is_counted:
            yield table, number * plan.deal.world_size + plan.rank
            continue
        while used >= ranges[0][1] - ranges[0][0]:
            used -= shares.length([ranges.popleft()])
        yield table, ranges[0][0] + used
        used += len(table)


def blocks(
    plan: Plan, epoch: int = 0, ranges: Ranges | None = None
) -> Generator[Table, None, None]:
    """The rows of an epoch in tables of whatever size is quickest. There is at least one.

    They may be read-only.
    """
    plan = replace(plan, is_only_read=True)
    cut, is_empty = whole_cut(plan), True
    is_by_batch = plan.drop_last or (plan.is_stream and plan.shard)
    needs_batches = plan.batch_steps or (plan.batch_size and is_by_batch and not plan.is_counted)
    plan = plan if needs_batches else replace(plan, batch_size=None, drop_last=False)
    with closing(start(plan, epoch, cut.ranges if ranges is None else ranges)) as run:
        tables = (
            (x.table for x in batches(plan, run, cut, epoch))
            if needs_batches
            else results(plan, run)
        )
        for table in filter(len, tables):
            is_empty = False
            yield table
    if is_empty:
        yield empty_table(plan.schema)


def rows_between(plan: Plan, low: int, high: int) -> Table:
    """Of a plan that has no batches, read on one thread."""
    return joined(list(blocks(replace(plan, prefetch=0, threads=1), 0, [(low, high)])))


def sample(plan: Plan) -> Table:
    """The first batch, or else a few first rows, on which a function shows what it returns."""
    rows = plan.batch_size or _SAMPLE_ROWS
    first = replace(plan, shuffle=None, shard=None, drop_last=False, prefetch=0)
    first = replace(first, passes=(*first.passes, Limit(rows))) if first.is_counted else first
    parts: list[Table] = []
    with closing(blocks(first)) as tables:
        for table in tables:
            parts.append(table)
            if sum(map(len, parts)) >= (plan.batch_size or 1):
                break
    return joined(parts)[:rows].to("numpy", copy=True)
