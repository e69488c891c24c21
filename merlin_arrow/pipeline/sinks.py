"""Where data sets end: files."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from merlin_arrow.backends.cores import usable_cores
from merlin_arrow.errors import SchemaError
from merlin_arrow.io import writer
from merlin_arrow.io.files import PathLike
from merlin_arrow.pipeline.dataset import Dataset, whole_number
from merlin_arrow.pipeline.loader import Loader
from merlin_arrow.table import Table, table

_MERLINS = ("merlin-json", "pbtxt")


def write_parquet(
    data: Any,
    path: PathLike,
    overwrite: bool = False,
    *,
    schema: Any = None,
    detach: bool = False,
    row_group_rows: int | None = None,
    compression: str | None = "snappy",
    sidecars: Sequence[str] = _MERLINS,
) -> Path:
    """Write a table-like, a `Dataset` or an iterator of table-likes, all or nothing.

    A path that ends in .parquet is one file; any other is a folder of parts, which also gets the
    schema files `sidecars`. The schema goes in every footer. Existing data raises
    `FileExistsError` unless `overwrite=True`, and unrelated files are never replaced.

    Row groups hold about 32 MiB of values, which shuffles well.
    """
    format = writer.parquet(compression)
    return _write(data, path, format, overwrite, schema, detach, row_group_rows, sidecars)


def write_ipc(
    data: Any,
    path: PathLike,
    overwrite: bool = False,
    *,
    schema: Any = None,
    detach: bool = False,
    row_group_rows: int | None = None,
    sidecars: Sequence[str] = _MERLINS,
) -> Path:
    """`write_parquet` for uncompressed Arrow IPC. One file ends in .arrow, .feather or .ipc."""
    return _write(data, path, writer.IPC, overwrite, schema, detach, row_group_rows, sidecars)


def _write(
    data: Any,
    path: PathLike,
    format: writer.Format,
    overwrite: bool,
    schema: Any,
    detach: bool,
    rows: int | None,
    sidecars: Sequence[str],
) -> Path:
    with closing(tables_of(data, schema)) as tables:
        return writer.write(
            tables,
            path,
            format,
            overwrite=overwrite,
            detach=detach,
            group_rows=None if rows is None else whole_number("row_group_rows", rows),
            sidecars=[sidecars] if isinstance(sidecars, str) else sidecars or (),
            threads=usable_cores(),
        )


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
