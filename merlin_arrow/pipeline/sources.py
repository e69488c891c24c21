"""Where data sets start."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from merlin_arrow.errors import ColumnNotFoundError, SchemaError
from merlin_arrow.io import IpcSource, ParquetSource, Source
from merlin_arrow.io.described import Described, described
from merlin_arrow.io.files import Paths
from merlin_arrow.pipeline import passes
from merlin_arrow.pipeline.dataset import Dataset, whole_number
from merlin_arrow.pipeline.inputs import ray_data
from merlin_arrow.pipeline.inputs.files import FileInput
from merlin_arrow.pipeline.inputs.memory import ArrowInput, MemoryInput, StreamInput
from merlin_arrow.pipeline.inputs.synthetic import SyntheticInput
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.steps import inferred, name_of, owned
from merlin_arrow.schema import ColumnSchema, Schema, declared
from merlin_arrow.schema.schema import Names
from merlin_arrow.table import Table, table
from merlin_arrow.table.conform import declare
from merlin_arrow.table.layout import Layout

_ROWS_TO_FIND_A_SIZE = 1024


def read_parquet(
    paths: Paths,
    columns: Names | None = None,
    filter: Any = None,
    schema: Any = None,
    filesystem: Any = None,
) -> Dataset:
    """A data set over a parquet file, a glob, a folder (hive partitions included) or a list.

    They are local paths, URLs, or paths on a pyarrow or fsspec `filesystem`.

    Reads the footers alone. Files are matched by column name, and `SchemaError` names any of
    `columns` that they disagree on. An unreadable file raises `DataError`.

    The schema in the footers, or else in the schema files beside them, gives tags, properties,
    dtypes and shapes, against which every row is checked as it is read. `schema` (a schema or
    the path of one) overrides it for the columns that it names, and `False` ignores it. `filter`
    is applied as by `Dataset.filter`.
    """
    return _opened(partial(ParquetSource, paths, filesystem=filesystem), columns, filter, schema)


def read_ipc(
    paths: Paths, columns: Names | None = None, filter: Any = None, schema: Any = None
) -> Dataset:
    """`read_parquet` for Arrow IPC files (Feather) and streams, which are mapped into memory."""
    return _opened(partial(IpcSource, paths), columns, filter, schema)


def dataset(data: Any, schema: Any = None) -> Dataset:
    """A data set over a table-like, a pyarrow or Ray dataset, or a function that yields tables.

    A table is shared, not copied, and a reader is read to its end. The function is called for each
    epoch, and once now to find the schema, to which `schema` adds.
    """
    if isinstance(data, Dataset):
        return data if schema is None else data.map(table, schema)
    if ray_data.is_ray_data(data):
        return Dataset(Plan.of(ray_data.input_of(data, schema)))
    if callable(data):
        with closing(x for x in data()) as parts:
            first = next(parts, None)
        if first is None:
            raise SchemaError(f"{name_of(data)} yields nothing, so its columns are unknown")
        found, typed = inferred(first, Schema(), schema, name_of(data))
        lines = [f"generate with {name_of(data)}"]
        return Dataset(Plan.of(StreamInput(partial(_generated, data, found, typed), found, lines)))
    if hasattr(data, "get_fragments"):
        try:
            return dataset(Dataset(Plan.of(ArrowInput(data))), schema)
        except ValueError:  # one that has a filter does not give its fragments
            return dataset(data.to_batches, schema)
    if isinstance(data, Iterator) and not hasattr(data, "__arrow_c_stream__"):
        raise TypeError("An iterator lasts only one epoch. Give the function that makes it.")
    return Dataset(Plan.of(MemoryInput.of(table(data, schema))))


def _generated(
    function: Callable[[], Iterable[Any]], schema: Schema, typed: frozenset[str], epoch: int
) -> Iterator[Table]:
    return (owned(table(part), schema, typed, name_of(function)) for part in function())


def synthetic(schema: Any, rows: int, seed: int = 0) -> Dataset:
    """`rows` random rows with the dtypes, shapes and domains of `schema`, made as they are read."""
    schema = Schema.of(schema)
    rows, seed = whole_number("rows", rows, least=0), whole_number("seed", seed, least=None)
    return Dataset(Plan.of(SyntheticInput(schema, rows, seed)))


def _opened(
    source: Callable[[Names | None], Source], columns: Names | None, condition: Any, schema: Any
) -> Dataset:
    if condition is None:
        return _dataset(source(columns), schema, columns is None)
    whole = _dataset(source(None), schema, True).filter(condition)  # which may use any column
    return whole if columns is None else whole.select(columns)


def _dataset(source: Source, schema: Any, is_whole: bool) -> Dataset:
    override = Schema.of(schema or ())
    given, names = {column.name: column for column in override}, source.schema.column_names
    for name in given.keys() - names if is_whole else ():
        raise ColumnNotFoundError.among(name, names)
    try:
        stored = Described({}) if schema is False else described(source, given)
    except SchemaError:
        if not given.keys() >= set(names):
            raise
        stored = Described({})  # nothing of it is needed
    wanted = stored.columns | {
        name: declared.overridden(stored.columns[name], column)
        if name in stored.columns
        else column
        for name, column in given.items()
    }
    try:
        resolved = [
            declare(found, column, _first_rows(source, column))
            if (column := wanted.get(found.name))
            else found
            for found in source.schema
        ]
    except SchemaError as error:
        error.place = error.place or str(source.found.files[0])
        raise
    # Rounding a float is something that only the caller can ask for.
    asked = {name for name, column in given.items() if column.dtype.kind != "unknown"}
    delivered = Schema(resolved, tfmd=override.tfmd or stored.tfmd)
    return Dataset(Plan.of(FileInput(source), delivered, frozenset(stored.columns.keys() - asked)))


def _first_rows(source: Source, wanted: ColumnSchema) -> Layout | None:
    """The start of a column that is declared fixed with no size."""
    if not source.groups or all(dim.is_ragged or dim.is_fixed for dim in wanted.shape.dims[1:]):
        return None
    rows = min(source.groups[0].rows, _ROWS_TO_FIND_A_SIZE)
    plan = Plan.of(FileInput(source), source.schema.select(wanted.name))
    return passes.rows_between(plan, 0, rows)[wanted.name].layout
