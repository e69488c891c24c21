"""Where data sets end: files."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import pyarrow as pa

from merlin_arrow.backends.cores import usable_cores
from merlin_arrow.errors import SchemaError
from merlin_arrow.io import writer
from merlin_arrow.io.files import PathLike
from merlin_arrow.pipeline.dataset import Dataset, finite_plan, whole_number
from merlin_arrow.pipeline.inputs.synthetic import empty_table
from merlin_arrow.pipeline.loader import Loader
from merlin_arrow.schema import Schema
from merlin_arrow.table import Table, table

_MERLINS = ("merlin-json", "pbtxt")
T = TypeVar("T")


@runtime_checkable
class Cluster(Protocol):
    def each(self, data: Dataset, job: Callable[[Iterator[Table]], T]) -> Iterator[T]:
        """For each part of `data` in order, one result of `job` on its tables."""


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
    on: Cluster | None = None,
) -> Path:
    """Write a table-like, a `Dataset` or an iterator of table-likes, all or nothing.

    A path that ends in .parquet is one file; any other is a folder of parts, which also gets the
    schema files `sidecars`. The schema goes in every footer. Existing data raises
    `FileExistsError` unless `overwrite=True`, and unrelated files are never replaced.

    Row groups hold about 32 MiB of values, which shuffles well. With `on=Ray()`, the workers of a
    cluster run a `Dataset` and write its parts.
    """
    format = writer.parquet(compression)
    return _write(data, path, format, overwrite, schema, detach, row_group_rows, sidecars, on)


def write_ipc(
    data: Any,
    path: PathLike,
    overwrite: bool = False,
    *,
    schema: Any = None,
    detach: bool = False,
    row_group_rows: int | None = None,
    sidecars: Sequence[str] = _MERLINS,
    on: Cluster | None = None,
) -> Path:
    """`write_parquet` for uncompressed Arrow IPC. One file ends in .arrow, .feather or .ipc."""
    return _write(data, path, writer.IPC, overwrite, schema, detach, row_group_rows, sidecars, on)


def _write(
    data: Any,
    path: PathLike,
    format: writer.Format,
    overwrite: bool,
    schema: Any,
    detach: bool,
    rows: int | None,
    sidecars: Sequence[str],
    on: Cluster | None,
) -> Path:
    rows = None if rows is None else whole_number("row_group_rows", rows)
    sidecars = [sidecars] if isinstance(sidecars, str) else sidecars or ()
    options = writer.Options(format, overwrite, detach, rows, sidecars)
    if on is None:
        with closing(tables_of(data, schema)) as tables:
            return writer.write(tables, path, options, usable_cores())
    if not isinstance(on, Cluster):
        raise TypeError(f"on must be a cluster, such as merlin_arrow.Ray(), not {on!r:.40}")
    schema = None if schema is None else Schema.of(schema)
    empty = table(empty_table(finite_plan(data).schema), schema)

    def attempts(scratch: Path) -> Iterator[list[Path]]:
        return on.each(data, partial(_attempt, scratch, options, schema))

    return writer.write_apart(attempts, empty, path, options)


def _attempt(
    scratch: Path, options: writer.Options, schema: Schema | None, tables: Iterator[Table]
) -> list[Path]:
    return writer.attempt(scratch, options, (table(part, schema) for part in tables))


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
