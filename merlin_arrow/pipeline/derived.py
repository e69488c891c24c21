"""Inputs that are made by running other plans: filters, zips and caches."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray, cuda
from merlin_arrow.io import ParquetSource, Piece
from merlin_arrow.io.reader import Request
from merlin_arrow.pipeline import passes
from merlin_arrow.pipeline.batching import joined
from merlin_arrow.pipeline.inputs.base import ComputedInput, Reading
from merlin_arrow.pipeline.inputs.files import FileInput
from merlin_arrow.pipeline.inputs.filtered import FilteredInput
from merlin_arrow.pipeline.inputs.memory import MemoryInput, StreamInput
from merlin_arrow.pipeline.inputs.resident import ResidentInput
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.schema import Schema
from merlin_arrow.table import Table
from merlin_arrow.table.conditions import evaluated
from merlin_arrow.table.empty import empty_table


def in_order(plan: Plan) -> Plan:
    """The part of `plan` that gives each of its rows once, before they are ordered and dealt."""
    return replace(
        plan,
        shuffle=None,
        passes=(),
        is_endless=False,
        shard=None,
        batch_size=None,
        drop_last=False,
    )


def restarted(plan: Plan) -> Plan:
    """A plan that reads what `plan` delivers."""
    once = replace(plan, is_endless=False)
    stream = StreamInput(partial(passes.blocks, once), once.schema, once.describe())
    return plan.followed_by(Plan.of(stream))


def resident(cached: Plan, device: Any) -> Plan:
    """A plan that reads a cache, whose loaders are to keep its rows on `device`."""
    if device is None or cuda.index_in(device) is None:
        return cached
    return replace(cached, input=ResidentInput(cached.input, str(device)))


def _regrouped(tables: Iterable[Table], sizes: Iterable[int]) -> Iterator[Table]:
    rest, held = iter(tables), None
    for size in sizes:
        parts = []
        while size:
            held = held or next(rest)
            parts.append(held[:size])
            held, size = held[size:], size - len(parts[-1])
        yield joined(parts)


def filtered(plan: Plan, expression: Any) -> FilteredInput:
    """Evaluates `expression` now, on its own columns, in the row groups that it may match."""
    plan, text = in_order(plan), str(expression)
    # An expression does not list its fields, but its text has their names, if those are plain.
    words = set(re.findall(r"\w+", text))
    used = [
        c
        for c in plan.schema
        if c.root in words or not (c.root.isidentifier() and c.root.isascii())
    ]
    used = list(plan.schema) if "FieldPath" in words else used  # fields by position
    plan = replace(plan, schema=plan.schema.having(used or [plan.schema.first]))
    evaluated(empty_table(plan.schema), expression)
    groups: Sequence[int] = range(len(plan.sizes))
    is_as_stored = not any(step.changes(c.name) for step in plan.steps for c in plan.schema)
    if (
        is_as_stored
        and isinstance(plan.input, FileInput)
        and isinstance(plan.input.source, ParquetSource)
    ):
        from merlin_arrow.io.pruning import possible_groups

        groups = [
            x for x in possible_groups(plan.input.source, plan.schema, expression) if x in groups
        ]
    starts = list(accumulate(plan.sizes, initial=0))
    tables = passes.blocks(plan, 0, [(starts[x], starts[x + 1]) for x in groups])

    def mask(table: Table) -> HostArray:
        return np.asarray(evaluated(table, expression).fill_null(False))

    def masks() -> Iterator[tuple[int, HostArray]]:
        flags = map(mask, tables)
        held = np.zeros(0, np.bool_)
        for group in groups:
            parts, size = [held], plan.sizes[group]
            while sum(map(len, parts)) < size:
                parts.append(next(flags))
            whole = np.concatenate(parts)
            held = whole[size:]
            yield group, whole[:size]

    try:
        return FilteredInput(plan.input, masks(), text)
    finally:
        tables.close()


class ZippedInput(ComputedInput):
    """Plans of equal length side by side, in the groups of the first."""

    is_borrowed = True

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans, self.sizes = plans, plans[0].sizes
        self.functions = [function for plan in plans for function in plan.functions]
        self._starts = list(accumulate(self.sizes, initial=0))
        self.schema = Schema([column for plan in plans for column in plan.schema])

    def rows(self, piece: Piece, schema: Schema) -> Table:
        first, columns = self._starts[piece.group], []
        for plan in self._plans:
            if wanted := [column for column in plan.schema if column.name in schema]:
                chosen = replace(plan, schema=Schema(wanted))
                columns += passes.rows_between(
                    chosen, first + piece.start, first + piece.stop
                ).columns
        return Table(columns)

    def describe(self) -> list[str]:
        parts = (enumerate(plan.describe()) for plan in self._plans)
        return ["zip", *(f"{'  ' if i else '- '}{line}" for part in parts for i, line in part)]

    def identity(self, is_strict: bool) -> object:
        return [plan.fingerprint(is_strict) for plan in self._plans]


class CachedInput(ComputedInput):
    """A counted plan's rows in its own groups, kept from when they are first wanted."""

    is_borrowed = True

    def __init__(self, plan: Plan) -> None:
        self._plan, self.schema, self.sizes = plan, plan.schema, plan.sizes
        self.functions = plan.functions
        self._held: MemoryInput | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedInput, (self._plan,)

    @property
    def _memory(self) -> MemoryInput:
        if self._held is None:
            tables = passes.blocks(self._plan)
            try:
                self._held = MemoryInput(list(_regrouped(tables, self.sizes)), self.schema)
            finally:
                tables.close()
        return self._held

    def reading(self, request: Request) -> Reading:
        return self._memory.reading(request)

    def rows(self, piece: Piece, schema: Schema) -> Table:
        return self._memory.rows(piece, schema)

    def weights(self, names: Collection[str]) -> dict[str, float]:
        return self._memory.weights(names)

    @property
    def row_bytes(self) -> float:
        return self._plan.input.row_bytes  # so that the order is that of the data uncached

    def locate(self, group: int, row: int) -> str:
        return self._plan.input.locate(group, row)

    def describe(self) -> list[str]:
        return [*self._plan.describe(), "cache in memory"]

    def identity(self, is_strict: bool) -> object:
        return self._plan.fingerprint(is_strict)
