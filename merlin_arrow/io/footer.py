"""One parquet file: what its footer says, and how it is opened."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.errors import DataError, Error
from merlin_arrow.io.chunks import check_chunks
from merlin_arrow.io.formats import unreadable
from merlin_arrow.io.remote_path import Location, Range, RemotePath, check_stamp, for_each
from merlin_arrow.io.storage import Stamp
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.schema.arrow import infer_columns
from merlin_arrow.schema.formats.arrow_field import KEY

UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
# A parsed footer takes several times its stored size, so only this much of them is kept.
_KEPT_FOOTER_BYTES = 8 << 20
_SIGNATURE_BYTES = 28
_BUFFER_BYTES = 64 << 10
# Most footers fit in this much of a file's end, and so cost one request.
_TAIL_BYTES = 64 << 10


class Stored(NamedTuple):
    """A top-level column of a file."""

    field: pa.Field
    position: int
    leaves: dict[str, int]
    """The parquet column index of each leaf, by its dotted name."""


class FileSchema:
    """The columns of a file. Files that follow each other with equal schemas share one."""

    def __init__(self, arrow: pa.Schema, parquet: pq.ParquetSchema) -> None:
        self.arrow = _ours_only(arrow)
        self.columns: dict[str, Stored] = {}
        self.inferred: dict[str, list[ColumnSchema]] = {}
        self.paths = [parquet.column(i).path for i in range(len(parquet))]
        self.physical_types = [parquet.column(i).physical_type for i in range(len(parquet))]
        first = 0
        for position, field in enumerate(arrow):
            leaves = infer_columns(field)
            if field.name in self.columns:
                raise DataError(f"Two columns are named {field.name!r}", "Rename one of them.")
            if not UNNAMED_INDEX.fullmatch(field.name):
                indices = {leaf.name: first + i for i, leaf in enumerate(leaves)}
                self.columns[field.name] = Stored(field, position, indices)
                self.inferred[field.name] = leaves
            first += len(leaves)

    def describes(self, arrow: pa.Schema, parquet: pq.ParquetSchema) -> bool:
        return bool(self.arrow.equals(_ours_only(arrow), check_metadata=True)) and all(
            (column := parquet.column(i)).path == path and column.physical_type == physical
            for i, (path, physical) in enumerate(zip(self.paths, self.physical_types, strict=True))
        )


def _ours_only(arrow: pa.Schema) -> pa.Schema:
    """Without other programs' metadata, which may differ for each file."""
    ours = (arrow.metadata or {}).get(KEY)
    return arrow.remove_metadata() if ours is None else arrow.with_metadata({KEY: ours})


@dataclass(slots=True, eq=False)
class File:
    """What is remembered of a file between reads."""

    path: Location
    stamp: Stamp
    schema: FileSchema
    group_rows: list[int]
    footer_bytes: int
    derived: dict[str, range | pa.Scalar]
    """Columns that are not stored: a pandas range index, or a partition's value."""

    def check_unchanged(self) -> None:
        check_stamp(file_stamp(self.path), self.stamp)

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """The bytes of `ranges`, as far as the file has them."""
        size = self.stamp[0]
        inside = [(min(max(start, 0), size), min(max(stop, 0), size)) for start, stop in ranges]
        if isinstance(self.path, RemotePath):
            return self.path.read_unchanged(self.stamp, inside)
        with pa.OSFile(os.fsencode(self.path)) as stream:
            return [stream.read_at(stop - start, start) for start, stop in inside]

    def fields(self) -> list[pa.Field]:
        derived = [name for name in self.derived if name not in self.schema.columns]
        stored = [column.field for column in self.schema.columns.values()]
        return stored + [pa.field(name, self.type_of(name)) for name in derived]

    def type_of(self, name: str) -> pa.DataType | None:
        if name in self.schema.columns:
            return self.schema.columns[name].field.type
        if name not in self.derived:
            return None
        return getattr(self.derived[name], "type", pa.int64())


@contextmanager
def reading(path: Location, format: str = "parquet") -> Iterator[None]:
    """Report any failure to read as a `DataError` that names `path`."""
    try:
        yield
    except Error as error:
        if not (error.place or str(error)).startswith(str(path)):
            error.place = f"{path}, {error.place}" if error.place else str(path)
        raise
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise unreadable(path, format, error) from error


def file_stamp(path: Location) -> Stamp:
    if isinstance(path, RemotePath):
        return path.open().stamp
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _with_footer(path: Location) -> tuple[Stamp, pa.NativeFile]:
    """A file's stamp, and a stream that ends with its footer: of a remote file, little else."""
    with reading(path):
        if isinstance(path, Path):
            return file_stamp(path), pa.OSFile(os.fsencode(path))
        opened = path.open()
        size = opened.stamp[0]
        [tail] = path.read(opened, [(max(size - _TAIL_BYTES, 0), size)])
        wanted = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(b"PAR1") and len(tail) < wanted <= size:
            tail = path.read(opened, [(size - wanted, size - len(tail))])[0] + tail
        return opened.stamp, pa.BufferReader(tail)


def open_reader(
    stream: pa.NativeFile, footer: pq.FileMetaData | None, buffer_size: int = _BUFFER_BYTES
) -> pq.ParquetReader:
    reader = pq.ParquetReader()
    reader.open(
        stream,
        metadata=footer,
        # Without these two, a whole column chunk is read at once, however large.
        buffer_size=buffer_size,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
    )
    return reader


class Footers:
    """Opens files, and keeps as many parsed footers as fit."""

    def __init__(self) -> None:
        self._kept: dict[File, pq.FileMetaData] = {}
        self._kept_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Footers, ()

    def describe(self, paths: Sequence[Location]) -> list[File]:
        """Read the footers of `paths`, several at once if they are remote."""
        files: list[File] = []
        for path, opened in zip(paths, for_each(_with_footer, paths, paths), strict=True):
            files.append(self._describe(path, *opened, files[-1] if files else None))
        return files

    def _describe(
        self, path: Location, stamp: Stamp, stream: pa.NativeFile, previous: File | None
    ) -> File:
        with reading(path):
            reader = open_reader(stream, None)
            footer, arrow = reader.metadata, reader.schema_arrow
            _refuse_encrypted(stream, footer)
            check_chunks(footer, stamp[0])
            # Some writers leave the footer's total at 0, so rows are counted by row group.
            rows = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
            if min(rows, default=0) < 0 or footer.num_rows not in (0, sum(rows)):
                raise DataError("The footer's counts of rows do not add up", "Restore the file.")
            if previous and previous.schema.describes(arrow, footer.schema):
                schema = previous.schema
            else:
                schema = FileSchema(arrow, footer.schema)
            derived = _range_index(arrow, sum(rows))
            file = File(path, stamp, schema, rows, footer.serialized_size, derived)
        self._keep(file, footer)
        return file

    def open(self, file: File, buffered: bool = True) -> pq.ParquetReader:
        """A reader for `file`, if it is still the file that was described.

        That of a remote file has the footer alone: its rows are read through a `Fetch`.
        """
        stamp, stream = _with_footer(file.path)
        check_stamp(stamp, file.stamp)
        footer = self._kept.get(file)
        reader = open_reader(stream, footer, _BUFFER_BYTES * buffered)
        if footer is None:
            self._keep(file, reader.metadata)
        return reader

    def footer(self, file: File) -> pq.FileMetaData:
        return self._kept.get(file) or self.open(file).metadata

    def _keep(self, file: File, footer: pq.FileMetaData) -> None:
        # No lock, which a fork could leave held: at worst a race drops a footer early.
        # The newest goes, because an epoch visits every file before it returns to any.
        with suppress(KeyError):
            while self._kept_bytes > _KEPT_FOOTER_BYTES:
                self._kept_bytes -= self._kept.popitem()[0].footer_bytes
        self._kept[file] = footer
        self._kept_bytes += file.footer_bytes


def _refuse_encrypted(stream: pa.NativeFile, footer: pq.FileMetaData) -> None:
    """A readable footer is signed if columns are encrypted. pyarrow aborts when asked about one."""
    length = int.from_bytes(stream.read_at(4, stream.size() - 8), "little")
    if length - footer.serialized_size == _SIGNATURE_BYTES:
        raise DataError("The file is encrypted", "Decrypt it with pyarrow and its keys first.")


def _range_index(arrow: pa.Schema, rows: int) -> dict[str, range | pa.Scalar]:
    """A named index of evenly spaced integers, which pandas stores in the metadata alone."""
    text = (arrow.metadata or {}).get(b"pandas", b"")
    if b'"range"' not in text:
        return {}
    try:
        [index] = json.loads(text)["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
    except (ValueError, KeyError, TypeError):
        return {}
    # A file cut from a larger frame keeps that frame's range, which pandas then ignores too.
    usable = name is not None and str(name) not in arrow.names and len(values) == rows
    return {str(name): values} if usable else {}
