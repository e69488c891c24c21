"""`inspect`: what a data set holds, and what a loader would make of it."""

from __future__ import annotations

from statistics import median_low
from typing import Any

from merlin_arrow.backends import get_backend
from merlin_arrow.cli.advice import on_layout, on_nulls
from merlin_arrow.cli.data import Data
from merlin_arrow.cli.output import Grid, Report, explained, size
from merlin_arrow.cli.schemas import HEADER, cells
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.io.source import by_file
from merlin_arrow.io.statistics import Summary, footer_summaries
from merlin_arrow.pipeline import dataset
from merlin_arrow.pipeline.inputs.synthetic import empty_table
from merlin_arrow.schema import DType, Schema
from merlin_arrow.schema.formats import native
from merlin_arrow.schema.markup import counted
from merlin_arrow.table import Column
from merlin_arrow.table.nulls import value_mask


def inspect(to: str, batch_size: int, window: int | None, scan: bool, **opening: Any) -> Report:
    get_backend(to)
    data = Data(**opening)
    summaries = footer_summaries(data.source, (c for c in data.source.schema if not c.is_list))
    nulls = _nulls(data, summaries, scan)
    shuffle, advice = on_layout(data, window, summaries)
    try:
        tensors = _tensors(data.schema, to, batch_size)
        advice += on_nulls(data.schema, nulls, to)
    except (SchemaError, ConversionError) as error:
        tensors = []
        advice.append(f"A loader would fail: {explained(error)}")

    sizes = data.plan.sizes or [0]
    stored = [groups[0].file.stamp[0] for groups in by_file(data.source.groups)]
    spread = {"min": min(sizes), "median": median_low(sizes), "max": max(sizes)}
    document = {
        "format": data.format,
        "files": len(data.source.found.files),
        "bytes": sum(stored),
        "rows": data.rows,
        "row_groups": len(data.plan.sizes),
        "row_group_rows": spread,
        "columns": [native.describe(c) | {"nulls": nulls[c.name]} for c in data.schema],
        "tensors": tensors,
        "shuffle": shuffle,
        "advice": advice,
    }
    each = " to ".join(f"{rows:,}" for rows in sorted({spread["min"], spread["max"]}))
    counts = ["?" if count is None else count for count in nulls.values()]
    parts: list[str | Grid] = [
        f"{counted(data.rows, 'row')} and {counted(len(data.schema), 'column')} in "
        f"{counted(document['files'], f'{data.format} file')}, {size(sum(stored))}",
        f"{counted(document['row_groups'], 'row group')} of {each} rows",
        _shuffling(shuffle),
        Grid(
            (*HEADER[:3], "nulls", "tags"),
            [(*(x := cells(c))[:3], n, x[3]) for c, n in zip(data.schema, counts, strict=True)],
        ),
    ]
    if "?" in counts:
        parts.append("The footers do not count the nulls marked ?. --scan does.")
    if tensors:
        rows = [(x["key"], x["dtype"], tuple(x["shape"])) for x in tensors]
        parts.append(Grid((f"key in a {to} batch", "dtype", "shape"), rows))
    return Report(document, [*parts, *(f"Advice: {line}" for line in advice)])


def _nulls(data: Data, summaries: dict[str, list[Summary]], scan: bool) -> dict[str, int | None]:
    nulls: dict[str, int | None] = dict.fromkeys(data.schema.column_names)
    for name, groups in summaries.items():
        if all(group.nulls is not None for group in groups):
            nulls[name] = sum(group.nulls or 0 for group in groups)
    counts = {name: 0 for name, count in nulls.items() if count is None and scan}
    for _, block in data.scan(data.as_stored.select(counts), "Counting nulls") if counts else ():
        counts = {name: count + _null_count(block[name]) for name, count in counts.items()}
    return nulls | counts


def _null_count(column: Column) -> int:
    """Of values. A null row of a ragged column has none."""
    mask = value_mask(column)
    return 0 if mask is None else int(mask.size - mask.sum())


def _tensors(schema: Schema, to: str, batch_size: int) -> list[dict[str, Any]]:
    """Of a full batch. A loader of the real rows would refuse nulls."""
    loader = dataset(empty_table(schema)).batch(batch_size, drop_last=True).loader(to)
    return [
        {"key": key, "dtype": _dtype_name(spec.dtype), "shape": list(spec.shape)}
        for key, spec in loader.flat_spec.items()
    ]


def _dtype_name(dtype: Any) -> str:
    return "object" if getattr(dtype, "name", "") == "object" else DType(dtype).name


def _shuffling(shuffle: dict[str, int]) -> str:
    if shuffle["windows"] <= 1:
        return "A shuffle mixes all rows at once"
    windows = counted(shuffle["windows"], "window")
    groups = counted(shuffle["mixed_groups"], "row group")
    return f"A shuffle has {windows} of about {shuffle['window_rows']:,} rows, each from {groups}"
