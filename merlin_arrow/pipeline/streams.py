"""Whatever is a table or a stream of them, as tables."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa

from merlin_arrow.errors import SchemaError
from merlin_arrow.pipeline.dataset import Dataset
from merlin_arrow.pipeline.loader import Loader
from merlin_arrow.table import Table, table


def tables_of(data: Any, schema: Any = None) -> Generator[Table, None, None]:
    """At least one table, from anything that is a table or a stream of them."""
    parts: Iterator[Any]
    if isinstance(data, Loader):
        raise TypeError("A loader gives batches of tensors. Give its data set.")
    if isinstance(data, list) and data and all(hasattr(x, "__arrow_c_stream__") for x in data):
        data = iter(data)
    if isinstance(data, Dataset):
        parts = data.blocks()
    elif isinstance(data, pa.Table | pa.RecordBatchReader):
        batches = data.to_batches() if isinstance(data, pa.Table) else data
        parts = _or_else(iter(batches), data.schema.empty_table())
    else:
        parts = data if isinstance(data, Iterator) else iter([data])
    is_empty = True
    try:
        for part in parts:
            is_empty = False
            yield table(part, schema)
    finally:
        if isinstance(data, Dataset) and isinstance(parts, Generator):
            parts.close()
    if is_empty:
        raise SchemaError("The iterator gave no table, so the columns are unknown")


def _or_else(items: Iterator[Any], default: Any) -> Iterator[Any]:
    yield next(items, default)
    yield from items
