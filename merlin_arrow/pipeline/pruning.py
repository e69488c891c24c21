"""Which row groups an expression cannot match, by their partitions and statistics."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs

from merlin_arrow.io import ParquetSource
from merlin_arrow.io.chunks import statistics
from merlin_arrow.io.footer import reading
from merlin_arrow.io.source import RowGroup
from merlin_arrow.schema import Schema


def possible_groups(source: ParquetSource, schema: Schema, expression: Any) -> list[int]:
    """`schema` has the columns that `expression` may use, as it sees them."""
    arrow = pa.schema([(column.name, column.dtype.arrow) for column in schema])
    # Not floats, whose statistics leave out NaN.
    names = [
        column.name
        for column in schema
        if column.dtype.kind in ("int", "uint", "string", "temporal")
        and column.dtype == source.schema[column.name].dtype
    ]
    if not names or any(column.is_list or column.parents for column in schema):
        return list(range(len(source.groups)))
    facts = [
        reduce(operator.and_, _facts(source, group, names, arrow), pc.scalar(True))
        for group in source.groups
    ]
    # Arrow's own pruning, over fragments that stand for row groups and are never opened.
    stand_ins = ds.FileSystemDataset.from_paths(
        list(map(str, range(len(facts)))),
        schema=arrow,
        format=ds.ParquetFileFormat(),
        filesystem=pyarrow.fs.LocalFileSystem(),
        partitions=facts,
    )
    return sorted(int(fragment.path) for fragment in stand_ins.get_fragments(expression))


def _facts(
    source: ParquetSource, group: RowGroup, names: list[str], arrow: pa.Schema
) -> Iterator[Any]:
    file = group.file
    for name in names:
        field, kind = pc.field(name), arrow.field(name).type
        if name not in file.schema.columns:
            if isinstance(value := file.derived[name], pa.Scalar) and value.is_valid:
                yield field == value.cast(kind)
            continue
        with reading(file.path):
            chunks = source.footers.footer(file).row_group(group.number)
            index = file.schema.columns[name].leaves[name]
            known = statistics(chunks, index, file.schema.physical_types)
        if known and known.has_min_max and known.has_null_count and not known.null_count:
            try:
                low, high = (pa.scalar(x, kind) for x in (known.min, known.max))
            except (pa.ArrowException, ValueError, TypeError, OverflowError):
                continue  # such as text cut off in the middle of a character
            yield field == low if low == high else (field >= low) & (field <= high)
