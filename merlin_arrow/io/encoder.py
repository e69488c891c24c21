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

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.io import thrift

# Less than these, in a task and in each of its columns, does not repay joining the footers.
_TASK_BYTES, _CHUNK_BYTES = 2 << 20, 64 << 10
# Past this, a column is written plainly. pyarrow's own 1 MiB doubles the time that ids take.
_DICTIONARY_BYTES = 64 << 10
_SAMPLE = 2 * _DICTIONARY_BYTES // 8
"""If over half of this many 64-bit values are distinct, they overflow that dictionary."""
_WIDE = (pa.int64(), pa.uint64())
_PLAIN, _DELTA, _DICTIONARY = "PLAIN", "DELTA_BINARY_PACKED", "DICTIONARY"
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
    with pa.OSFile(os.fspath(path), "wb") as file:
        if is_split:
            del head
            _join(file, _piece(codec, schema, [])[1], _pieces(codec, groups, threads))
        else:
            _write_alone(codec, file, schema, groups, head)


def _write_alone(
    codec: str,
    file: pa.NativeFile,
    schema: pa.Schema,
    groups: Iterable[pa.Table],
    samples: list[pa.Table],
) -> None:
    chosen: dict[str, str] = {}
    for sample in samples:
        for name, column in zip(schema.names, sample.columns, strict=True):
            for path, values in _leaves(name, max(column.chunks, key=len)):
                # A column's name can spell the path of another's leaf.
                chosen[path] = _PLAIN if path in chosen else _encoding(values, codec)
    with pq.ParquetWriter(
        file,
        schema,
        compression=codec,
        use_dictionary=[path for path, x in chosen.items() if x == _DICTIONARY],
        column_encoding={path: x for path, x in chosen.items() if x == _DELTA},
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
    ) as writer:
        for group in groups:
            writer.write_table(group, row_group_size=len(group))


def _leaves(path: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Each leaf's path in parquet, and its first values."""
    array = array.slice(0, _SAMPLE)
    if isinstance(array, pa.StructArray):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(f"{path}.{field.name}", child)
    elif array.type.num_fields:
        inside = "key_value" if isinstance(array, pa.MapArray) else "list.element"
        yield from _leaves(f"{path}.{inside}", _items(array))
    else:
        yield path, array


def _items(lists: pa.Array) -> pa.Array:
    """The items from the first list's on. `flatten` would import pyarrow.compute."""
    is_fixed = isinstance(lists, pa.FixedSizeListArray)
    first = lists.offset * lists.type.list_size if is_fixed else lists.offsets[0].as_py()
    return lists.values.slice(first)


def _encoding(sample: pa.Array, codec: str) -> str:
    kind = sample.type
    if pa.types.is_floating(kind):  # floats seldom repeat
        return _PLAIN
    if codec == "none" or not (
        kind in _WIDE or isinstance(kind, pa.TimestampType | pa.DurationType)
    ):
        return _DICTIONARY
    values = (sample.drop_null() if sample.null_count else sample).to_numpy().view(np.int64)
    low = np.sort(values.astype(np.int32))  # twice as fast, and never finds too many distinct
    if 2 * np.count_nonzero(low[1:] != low[:-1]) <= len(values):
        return _DICTIONARY
    # Packing away the zeros of small steps takes half the time and space that a codec does.
    steps = values[1:] - values[:-1]
    return _DELTA if int(steps.max()) - int(steps.min()) < 2**32 else _DICTIONARY


def _piece(codec: str, schema: pa.Schema, groups: list[pa.Table]) -> _Piece:
    sink = pa.BufferOutputStream()
    _write_alone(codec, sink, schema, groups, groups)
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
