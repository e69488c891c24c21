"""`Schema.validate`: the violations of each block of rows, added up and placed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from merlin_arrow.pipeline import survey
from merlin_arrow.pipeline.inputs.files import FileInput
from merlin_arrow.pipeline.inputs.synthetic import empty_table
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.schema import Schema, Violation
from merlin_arrow.table import Table, checks

_KINDS = ("missing", "dtype", "shape", "domain")


def validate(schema: Schema, data: Any, strict: bool) -> list[Violation]:
    validation = Validation(schema, strict)
    validation.read(data)
    return validation.violations()


class Validation:
    """What has been found so far, which outlasts an error in reading."""

    def __init__(self, schema: Schema, strict: bool = False) -> None:
        self.rows = 0
        self._demands = checks.Demands(schema, strict)
        self._unsized = checks.unsized(schema)
        self._found: checks.Found = {}

    def read(
        self, data: Any, advance: survey.Advance = lambda _: None, every_column: bool = False
    ) -> None:
        """With `every_column`, those outside the schema are decoded too, which shows damage."""
        with closing(survey.parts_of(data)) as parts:
            for part in parts:
                self._read_part(part, advance, every_column)

    def violations(self) -> list[Violation]:
        """In the order of the schema's columns."""
        order = {name: i for i, name in enumerate(self._demands.schema.column_names)}
        rules = sorted(self._found, key=lambda x: (order[x[0]], _KINDS.index(x[1]), x[2]))
        return [self._found[rule] for rule in rules]

    def _read_part(self, part: survey.Part, advance: survey.Advance, every_column: bool) -> None:
        schema, first = self._demands.schema, self.rows
        names = [
            c.name
            for c in part.schema
            if every_column or any(x in schema for x in (c.name.removesuffix("__mask"), c.name))
        ]
        groups = [c.name for c in schema if c.name in part.schema and not part.schema.get(c.name)]
        names = [*names, *groups] or part.schema.column_names[:1]
        if isinstance(part, Plan):
            source = part.input.source if isinstance(part.input, FileInput) else None
            self._demands = self._demands._replace(
                delivered={column.name: column.dtype for column in part.schema},
                untyped=source.partitions if source else (),
            )
            part = _unchecked(part)
            self._add(checks.check(self._demands, empty_table(part.schema)), part, first)
        for rows, found in survey.measured(part, names, self._work_for):
            self._add(found, part, first)
            self.rows += rows
            advance(rows)

    def _work_for(self, block: Table) -> Callable[[], checks.Found]:
        if self._unsized:
            sized = Schema([checks.sized(column, block) for column in self._unsized])
            self._demands = self._demands._replace(schema=self._demands.schema + sized)
            self._unsized = checks.unsized(sized)
        return partial(checks.check, self._demands, block)

    def _add(self, found: checks.Found, part: survey.Part, first: int) -> None:
        """`found` is of the block at `self.rows`, in a part that starts at the row `first`."""
        for rule, new in found.items():
            if old := self._found.get(rule):
                count = old.count + new.count if old.count and new.count else None
                self._found[rule] = replace(old, count=count)
            elif new.row is None:
                self._found[rule] = new
            else:
                row = self.rows + new.row
                place = survey.locate(part, row - first) if isinstance(part, Plan) else None
                self._found[rule] = replace(new, row=row, place=place or f"row {row}")


def _unchecked(plan: Plan) -> Plan:
    """The same values, without the reader's own checks, which would raise at the first fault.

    Steps need the rows as they were promised, and a cast that the caller asked for may round.
    """
    if plan.steps or plan.batch_steps:
        return plan
    columns = []
    for column in plan.schema:
        stored = plan.input.schema[column.name]
        is_cast = column.dtype != stored.dtype and column.name not in plan.exact
        columns.append(stored.with_dtype(column.dtype) if is_cast else stored)
    schema = Schema(columns)
    return replace(plan, base=schema, schema=schema)
