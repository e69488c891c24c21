"""Writing a stream of tables as parquet or Arrow IPC."""

from __future__ import annotations

import os
import secrets
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from merlin_arrow.errors import ConversionError, DataError, SchemaError
from merlin_arrow.io import atomic, encoder, overwriting, schemas
from merlin_arrow.io.encoder import Threads
from merlin_arrow.io.files import PathLike
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.schema.formats import arrow_field
from merlin_arrow.table import Table

GROUP_BYTES = 32 << 20
"""A default shuffle window then draws on 16 row groups, each large enough to decode quickly."""
_GROUPS_IN_A_FILE = 2
_MOST_THREADS = 8
_CODECS = ("snappy", "zstd", "lz4", "gzip", "brotli")

Encode = Callable[[Path, pa.Schema, Iterable[pa.Table], Threads], None]


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    encode: Encode


def parquet(compression: str | None) -> Format:
    codec = "none" if compression is None else str(compression).lower()
    known = ["none", *filter(pa.Codec.is_available, _CODECS)]
    if codec not in known:
        raise ValueError(f"compression must be one of {known}, not {compression!r}")
    return Format((".parquet", ".parq", ".pq"), partial(_encode_parquet, codec))


def _encode_parquet(
    compression: str, path: Path, schema: pa.Schema, groups: Iterable[pa.Table], threads: Threads
) -> None:
    for column in Schema.from_arrow(pa.schema(x for x in schema if x.type.num_fields)):
        if 0 in column.shape[1:]:  # pyarrow would write a file that it cannot read
            raise ConversionError(
                f"{column.name!r} has the shape {column.shape.as_tuple}, which parquet cannot hold",
                "Leave it out, or use write_ipc.",
            )
    encoder.write(compression, path, schema, groups, threads)


def encode_ipc(
    path: Path, schema: pa.Schema, groups: Iterable[pa.Table], _: Threads | None = None
) -> None:
    with pa.OSFile(os.fsencode(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
        for group in groups:
            writer.write_table(group.combine_chunks())


IPC = Format((".arrow", ".feather", ".ipc"), encode_ipc)


class Options(NamedTuple):
    format: Format
    overwrite: bool
    detach: bool
    group_rows: int | None
    sidecars: Sequence[str]


def write(tables: Iterator[Table], given: PathLike, options: Options, threads: int) -> Path:
    """Write `tables`, of which there is at least one, to a file or a folder of parts."""
    path, is_file = _target(given, options)
    if is_file:
        check = partial(overwriting.check_file, path, options.overwrite)
        with atomic.new_file(path, check) as new, _started(threads) as encoders:
            _encoded(tables, options, lambda _, x, y: options.format.encode(new, x, y, encoders))
        return path
    with _new_folder(path, options) as folder:
        _arrange(folder, _write_parts(folder, tables, options, threads, folder), options)
    return path


def write_apart(
    attempts: Callable[[Path], Iterable[Sequence[Path]]],
    empty: Table,
    given: PathLike,
    options: Options,
) -> Path:
    """Make one folder of the parts that other processes write with `attempt`.

    `attempts(scratch)` gives the parts of the attempts that count, in order. No other file gets
    into the data set, so an attempt may fail, be repeated, or outlive the write.
    """
    path, is_file = _target(given, options)
    if is_file:
        raise ValueError(f"Workers write a folder of parts, not the one file {str(given)!r}")
    with _new_folder(path, options) as folder, atomic.scratch(path) as scratch:
        # First, because it shows at once if the columns cannot be written.
        no_rows = _write_parts(scratch, iter([empty]), options, 1, folder)
        parts = list(chain.from_iterable(attempts(scratch)))
        _arrange(folder, parts or no_rows, options)
    return path


def attempt(scratch: Path, options: Options, tables: Iterator[Table]) -> list[Path]:
    """Write `tables` in a place of their own within `scratch`."""
    folder = scratch / secrets.token_hex(8)
    try:
        folder.mkdir()
    except FileNotFoundError:
        raise DataError(
            f"A worker on {socket.gethostname()} cannot see {str(scratch.parent)!r}",
            "Write to a file system that every node has mounted at the same path.",
        ) from None
    rows = filter(len, tables)
    first = next(rows, None)
    return [] if first is None else _write_parts(folder, chain([first], rows), options, 1, None)


def _target(given: PathLike, options: Options) -> tuple[Path, bool]:
    """The path, and whether it is to be one file."""
    if not os.fspath(given) or "://" in os.fspath(given):
        raise ValueError(f"Give a path on a local file system, not {given!r}")
    if unknown := set(options.sidecars) - schemas.SIDECARS.keys():
        raise ValueError(f"sidecars must be among {list(schemas.SIDECARS)}, not {sorted(unknown)}")
    path = Path(os.path.expanduser(given))
    is_folder = path.is_dir() or str(given).endswith("/")
    return path, path.suffix.lower() in options.format.suffixes and not is_folder


def _new_folder(path: Path, options: Options) -> AbstractContextManager[Path]:
    return atomic.new_folder(path, partial(overwriting.earlier_data, path, options.overwrite))


@contextmanager
def _started(threads: int) -> Iterator[Threads]:
    with ThreadPoolExecutor(threads, "merlin-arrow-encoder") as pool:
        yield Threads(pool, min(threads, _MOST_THREADS))


def _encoded(
    tables: Iterator[Table],
    options: Options,
    encode: Callable[[Schema, pa.Schema, Iterator[pa.Table]], None],
) -> None:
    """Give `encode` the schema, the header and the row groups of `tables`."""
    first = next(tables)
    schema, arrow = first.schema, _exported(first, options.detach)
    header = arrow_field.marked(arrow.schema, schema.tfmd)
    later = (_like(schema, header, table, options.detach) for table in tables)
    groups = regrouped(chain([arrow], later), options.group_rows)
    del first, arrow
    try:
        encode(schema, header, groups)
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise ConversionError(f"The table cannot be written: {error}") from error


def _exported(table: Table, detach: bool) -> pa.Table:
    if not table.columns:
        raise SchemaError("A table without columns cannot be written")
    # Without its origin a column has one Arrow type, whichever chunk it came from.
    plain = [column.described(column.schema.evolve(origin=None)) for column in table.columns]
    return Table(plain, table.schema).to_arrow(detach=detach)


def _like(schema: Schema, header: pa.Schema, table: Table, detach: bool) -> pa.Table:
    if table.keys() == set(schema.column_names):
        columns = [table[name] for name in schema.column_names]
        # A chunk without a value in some column cannot show that column's dtype.
        typed = [
            column.conformed(ColumnSchema(first.name, dtype=first.dtype))
            if column.schema.dtype.kind == "null"
            else column
            for column, first in zip(columns, schema, strict=True)
        ]
        arrow = _exported(Table(typed), detach)
        # Arrow's types alone would take float32 for the bfloat16 that it stands in for.
        dtypes = [column.schema.dtype for column in typed]
        if arrow.schema.equals(header) and dtypes == [first.dtype for first in schema]:
            # The first table's bounds go in the footer, so all rows must keep to them.
            for column in schema:
                if table.schema[column.name].shape != column.shape:
                    table[column.name].conformed(column)
            return arrow
    raise SchemaError(
        f"The first table has {schema}, but a later one has {table.schema}",
        "Give every table the same columns, dtypes and shapes, or pass schema=.",
    )


def regrouped(tables: Iterable[pa.Table], rows: int | None) -> Iterator[pa.Table]:
    """The rows in groups of `rows`, or else of about `GROUP_BYTES`."""
    held: list[pa.Table] = []
    filled = 0.0  # as a part of one group
    for table in tables:
        whole = rows or max(1.0, len(table) * GROUP_BYTES / max(table.nbytes, 1))
        while len(table):
            room = max(1, round((1 - filled) * whole))
            held.append(table.slice(0, room))
            if len(table) < room:
                filled += len(table) / whole
                break
            yield pa.concat_tables(held)
            held, filled, table = [], 0.0, table.slice(room)
    if held:
        yield pa.concat_tables(held)


def _write_parts(
    folder: Path, tables: Iterator[Table], options: Options, threads: int, home: Path | None
) -> list[Path]:
    """Write parts in `folder`, and while the last are under way, schema files in `home`."""
    # Readers skip these names, so what a crash leaves behind is not even a part of a data set.
    paths: list[Path] = []

    def write_part(path: Path, header: pa.Schema, part: list[pa.Table]) -> None:
        options.format.encode(path, header, part, encoders)
        atomic.sync(path)

    def write_all(schema: Schema, header: pa.Schema, groups: Iterator[pa.Table]) -> None:
        pending: deque[Future[None]] = deque()
        # One of them waits for the disk.
        with ThreadPoolExecutor(encoders.size + 1, "merlin-arrow-writer") as pool:
            while (part := list(islice(groups, _GROUPS_IN_A_FILE))) or not paths:
                paths.append(folder / f"_{len(paths)}.partial")
                pending.append(pool.submit(write_part, paths[-1], header, part))
                if len(pending) > encoders.size:
                    pending.popleft().result()
            if home:
                for name in options.sidecars:
                    schemas.write_schema(schema, home, name)
            for future in pending:
                future.result()

    with _started(threads) as encoders:
        _encoded(tables, options, write_all)
    return paths


def _arrange(folder: Path, parts: Sequence[Path], options: Options) -> None:
    """Make `folder` the data set of `parts`."""
    # Padded, so that readers which sort names as text find the rows in order too.
    width, suffix = len(str(len(parts) - 1)), options.format.suffixes[0]
    for number, path in enumerate(parts):
        path.rename(folder / f"part_{number:0{width}}{suffix}")
