"""Encoding one parquet file on several threads.

pyarrow encodes a file on one. So each thread encodes a few columns of a row group as a file in
memory, and their pages are laid end to end under one footer.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.io import thrift

# Less than these, in a task and in each of its columns, does not repay joining the footers.
_TASK_BYTES, _CHUNK_BYTES = 2 << 20, 64 << 10
# Past this, a column is written plainly. pyarrow's own 1 MiB doubles the time that ids take.
_DICTIONARY_BYTES = 64 << 10
_MAGIC = b"PAR1"

# The numbers of fields in parquet.thrift's FileMetaData, RowGroup, ColumnChunk and ColumnMetaData.
_FILE_ROWS, _GROUPS = 3, 4
_CHUNKS, _GROUP_ROWS, _GROUP_SIZES, _GROUP_START = 1, 3, (2, 6), 5
_CHUNK_METADATA, _PAGE_STARTS = 3, (9, 11)


class Threads(NamedTuple):
    pool: Executor
    size: int


_Piece = tuple[pa.Buffer, thrift.Struct]
"""A file's pages and its footer."""


def write(
    codec: str, path: Path, schema: pa.Schema, groups: Iterable[pa.Table], threads: Threads
) -> None:
    groups = iter(groups)
    head = list(islice(groups, 1))
    least = max(2 * _TASK_BYTES, len(schema) * _CHUNK_BYTES)
    is_split = threads.size > 1 and any(group.nbytes >= least for group in head)
    groups = chain(iter(head), groups)
    del head  # so that each group is freed once it is written
    with pa.OSFile(os.fsencode(path), "wb") as file:
        if is_split:
            _join(file, _piece(codec, schema, [])[1], _pieces(codec, groups, threads))
        else:
            _write_alone(codec, file, schema, groups)


def _write_alone(
    codec: str, file: pa.NativeFile, schema: pa.Schema, groups: Iterable[pa.Table]
) -> None:
    leaves = (leaf for field in schema for leaf in _leaves(field.name, field.type))
    with pq.ParquetWriter(
        file,
        schema,
        compression=codec,
        # Floats seldom repeat.
        use_dictionary=[path for path, kind in leaves if not pa.types.is_floating(kind)],
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        data_page_version="1.0",  # for readers as old as Merlin's cuDF
    ) as writer:
        for group in groups:
            writer.write_table(group, row_group_size=len(group))


def _leaves(path: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """Each leaf's path in parquet, and its type."""
    if isinstance(kind, pa.StructType):
        for field in kind:
            yield from _leaves(f"{path}.{field.name}", field.type)
    elif kind.num_fields:
        inside = "key_value" if isinstance(kind, pa.MapType) else "list.element"
        yield from _leaves(f"{path}.{inside}", kind.field(0).type)
    else:
        yield path, kind


def _piece(codec: str, schema: pa.Schema, groups: list[pa.Table]) -> _Piece:
    sink = pa.BufferOutputStream()
    _write_alone(codec, sink, schema, groups)
    data = sink.getvalue()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[len(_MAGIC) : start], thrift.loads(data[start:-8].to_pybytes())


def _pieces(
    codec: str, groups: Iterable[pa.Table], threads: Threads
) -> Iterator[list[Future[_Piece]]]:
    """For each row group, its runs of columns. Later groups are under way meanwhile."""
    pending: deque[list[Future[_Piece]]] = deque()
    for group in groups:
        pending.append([])
        first = size = 0
        for stop, column in enumerate(group.columns, 1):
            size += column.nbytes
            if size >= _TASK_BYTES or stop == group.num_columns:
                run = group.select(range(first, stop))
                pending[-1].append(threads.pool.submit(_piece, codec, run.schema, [run]))
                first, size = stop, 0
        if len(pending) > threads.size:
            yield pending.popleft()
    yield from pending


def _join(
    file: pa.NativeFile, footer: thrift.Struct, groups: Iterable[list[Future[_Piece]]]
) -> None:
    """Write `groups`, and then `footer`, which had none, with theirs in it."""
    file.write(_MAGIC)
    joined = []
    for pieces in groups:
        group, *others = parts = [_append(file, *piece.result()) for piece in pieces]
        for other in others:
            group[_CHUNKS][1][1].extend(other[_CHUNKS][1][1])
        for size in _GROUP_SIZES:
            group[size][1] = sum(part[size][1] for part in parts)
        footer[_FILE_ROWS][1] += group[_GROUP_ROWS][1]
        joined.append(thrift.dumps(group))
    footer[_GROUPS][1] = thrift.STRUCT, joined
    data = thrift.dumps(footer)
    file.write(data + len(data).to_bytes(4, "little") + _MAGIC)


def _append(file: pa.NativeFile, pages: pa.Buffer, footer: thrift.Struct) -> thrift.Struct:
    """Write the pages, and return their row group with the positions that they now have."""
    shift = file.tell() - len(_MAGIC)
    file.write(pages)
    group: thrift.Struct = footer[_GROUPS][1][1][0]
    group[_GROUP_START][1] += shift
    for chunk in group[_CHUNKS][1][1]:
        metadata = chunk[_CHUNK_METADATA][1]
        for start in metadata.keys() & _PAGE_STARTS:
            metadata[start][1] += shift
    return group
