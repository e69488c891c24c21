"""`infer_schema`: what a schema leaves open, filled in from all the rows."""

from __future__ import annotations

import math
from contextlib import closing
from functools import partial
from typing import Any

from merlin_arrow.errors import SchemaError
from merlin_arrow.io.statistics import footer_summaries
from merlin_arrow.pipeline import passes, shares, survey
from merlin_arrow.pipeline.inputs.files import FileInput
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.schema import ColumnSchema, Dimension, Schema
from merlin_arrow.schema.properties import freeze
from merlin_arrow.table import Table
from merlin_arrow.table.measures import Span, joined, length_span, value_span

Key = tuple[str, int | None]
"""A column, and a ragged level or else None for its values."""
Spans = dict[Key, Span | None]


def infer_schema(data: Any) -> Schema:
    """The schema of `data`, with the list lengths and domains that it leaves open filled in.

    `data` is anything that `Schema.validate` takes, and is streamed once. The bounds are the
    tightest that hold, apart from nulls, NaN and padding. What the schema states is kept.

    >>> infer_schema({"history": [[7, 9], [8]]})["history"]
    ColumnSchema('history', dtype='int64', dims=(None, (1, 2)), properties={'domain': {'min': 7, 'max': 9}})
    """  # noqa: E501
    return inferred(data, lambda _: None)


def inferred(data: Any, advance: survey.Advance) -> Schema:
    schema: Schema | None = None
    spans: Spans = {}
    with closing(survey.parts_of(data)) as parts:
        for part in parts:
            schema = part.schema if schema is None else _common(schema, part.schema)
            known = _from_footers(part) if isinstance(part, Plan) else {}
            keys = [key for column in part.schema for key in _open(column) if key not in known]
            spans |= known
            names, work = [name for name, _ in keys], partial(partial, _spans, keys)
            for rows, found in survey.measured(part, names, work) if keys else ():
                spans |= {key: joined(spans.get(key), span) for key, span in found.items()}
                advance(rows)
    assert schema is not None
    return schema.having(_filled(column, spans) for column in schema)


def _open(column: ColumnSchema) -> list[Key]:
    is_number = column.dtype.is_integer or column.dtype.is_float
    levels: list[int | None] = [None] if is_number and "domain" not in column.properties else []
    levels += [i for i, dim in enumerate(column.shape.dims[1:]) if dim == Dimension()]
    return [(column.name, level) for level in levels]


def _spans(keys: list[Key], block: Table) -> Spans:
    return {
        (name, level): value_span(block[name]) if level is None else length_span(block[name], level)
        for name, level in keys
    }


def _common(first: Schema, later: Schema) -> Schema:
    """Of two tables of a stream. A column without a value cannot show its dtype, or its depth."""

    def typed(a: Schema, b: Schema) -> Schema:
        pairs = ((column, b.get(column.name) or column) for column in a)
        return a.having(
            y if x.dtype.kind == "null" and y.dtype.kind != "null" else x for x, y in pairs
        )

    common = typed(first, later)
    for difference in common.diff(typed(later, first)):
        if difference.what != "order":
            raise SchemaError(
                f"A later table differs from the first: {difference}", "Give all the same schema."
            )
    return common


def _from_footers(plan: Plan) -> Spans:
    """The ranges that every row group states, if the plan delivers just the files' values."""
    files = plan.input
    if not isinstance(files, FileInput) or plan.steps or plan.batch_steps or plan.passes:
        return {}
    if shares.length(passes.whole_cut(plan).ranges) != sum(files.sizes):
        return {}
    wanted = [
        files.schema[column.name]
        for column in plan.schema
        if (column.name, None) in _open(column) and column.dtype == files.schema[column.name].dtype
    ]
    return {
        (name, None): joined(*(group.span for group in groups))
        for name, groups in footer_summaries(files.source, wanted).items()
        if all(group.span and group.is_tight for group in groups)
    }


def _filled(column: ColumnSchema, spans: Spans) -> ColumnSchema:
    if column.is_ragged:
        inner = (spans.get((column.name, i)) or dim for i, dim in enumerate(column.shape.dims[1:]))
        column = column.with_shape((None, *inner))
    ends = zip(("min", "max"), spans.get((column.name, None)) or (), strict=False)
    domain = {key: end for key, end in ends if math.isfinite(end)}
    return (
        column.evolve(properties=freeze({**column.properties, "domain": domain}))
        if domain
        else column
    )
