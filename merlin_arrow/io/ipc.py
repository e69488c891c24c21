"""Arrow IPC files, mapped into memory."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, islice
from pathlib import Path

import pyarrow as pa

from merlin_arrow.errors import DataError
from merlin_arrow.io.decoder import Chunk
from merlin_arrow.io.files import Paths, find_files
from merlin_arrow.io.footer import UNNAMED_INDEX, file_stamp, reading
from merlin_arrow.io.partitions import partition_columns
from merlin_arrow.io.reader import Job, Piece
from merlin_arrow.io.reconcile import reconcile
from merlin_arrow.io.source import Source, row_groups
from merlin_arrow.io.storage import Stamp
from merlin_arrow.schema import Schema
from merlin_arrow.schema.arrow import infer_columns
from merlin_arrow.schema.schema import Names
from merlin_arrow.table.arrow_import import import_array

_MAGIC_BYTES = 8
_END_OF_STREAM = bytes(4)
_TIME_PER_CHECKING_TIME = 50
_LOCAL_ONLY = "read_ipc maps files into memory: copy them to a local disk, or store parquet."


@dataclass(eq=False)
class IpcFile:
    path: Path
    stamp: Stamp
    arrow: pa.Schema
    batch_rows: list[int]
    is_compressed: bool
    partitions: dict[str, pa.Scalar]

    def fields(self) -> list[pa.Field]:
        stored = [field for field in self.arrow if not UNNAMED_INDEX.fullmatch(field.name)]
        return stored + [pa.field(name, value.type) for name, value in self.partitions.items()]

    def check_unchanged(self) -> None:
        if file_stamp(self.path) != self.stamp:  # reading past a new end would kill the process
            raise DataError("The file changed after it was opened", "Call read_ipc again.")

    def batches(self, numbers: Sequence[int], names: Iterable[str]) -> list[pa.RecordBatch]:
        """These batches, with at least the columns `names` that are stored."""
        self.check_unchanged()
        wanted = [i for i, name in enumerate(self.arrow.names) if name in names]
        # Choosing columns spares decompressing the others, but makes pyarrow copy them.
        reader = _open(_mapped(self.path), (wanted or [0]) if self.is_compressed else None)
        if isinstance(reader, pa.RecordBatchFileReader):
            return list(map(reader.get_batch, numbers))
        chosen = set(numbers)
        read = {i: x for i, x in enumerate(islice(reader, max(numbers) + 1)) if i in chosen}
        return [read[number] for number in numbers]


def _mapped(path: Path) -> pa.NativeFile:
    return pa.memory_map(os.fsencode(path))


def _open(mapping: pa.NativeFile, columns: list[int] | None = None) -> pa.RecordBatchReader:
    is_stream = mapping.read_at(6, 0) != b"ARROW1"
    options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
    return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(mapping, options=options)


def _in_order(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchFileReader):
        return map(reader.get_batch, range(reader.num_record_batches))
    return (batch for batch in reader)


def _batch_rows(mapping: pa.NativeFile, columns: list[int] | None) -> list[int]:
    reader, rows = _open(mapping, columns), []
    end = mapping.tell()
    for batch in _in_order(reader):
        rows.append(len(batch))
        end = mapping.tell()
    if isinstance(reader, pa.RecordBatchFileReader):
        if len(rows) < _batches_stored(mapping):
            raise DataError("The footer leaves out some of the rows", "Restore the file.")
        return rows
    # pyarrow stops quietly at the end of the file, and at the first thing like an end marker.
    if mapping.tell() < mapping.size():
        raise DataError("The stream has more after its end marker", "Keep one stream in a file.")
    if end == mapping.size() or mapping.read_at(4, mapping.size() - 4) != _END_OF_STREAM:
        raise DataError(
            "The stream has no end marker, so rows may be missing",
            "Restore the file, or close its writer.",
        )
    return rows


def _batches_stored(mapping: pa.NativeFile) -> int:
    """Those before the footer, or 0 where a writer has not laid them out as a stream."""
    mapping.seek(_MAGIC_BYTES)
    try:
        return sum(x.type == "record batch" for x in pa.ipc.MessageReader.open_stream(mapping))
    except (pa.ArrowException, OSError):
        return 0


def _decode_names(fields: Iterable[pa.Field]) -> list[object]:
    """Raises for one that is not UTF-8."""
    return [(x.name, _decode_names(map(x.type.field, range(x.type.num_fields)))) for x in fields]


def _describe(path: Path, previous: IpcFile | None) -> IpcFile:
    with reading(path, "ipc"):
        stamp, arrow = file_stamp(path), _open(_mapped(path)).schema
        if len(set(arrow.names)) < len(arrow):
            raise DataError("Two columns have one name", "Rename one of them.")
        first = next(_in_order(_open(_mapped(path))), None)
        buffers = [x for column in first.columns for x in column.buffers()] if first else []
        is_compressed = any(buffer and buffer.is_mutable for buffer in buffers)
        rows = _batch_rows(_mapped(path), [0] if is_compressed else None)
        if any(rows) and not len(arrow):
            raise DataError("The file has rows but no columns", "Restore the file.")
        is_alike = previous is not None and arrow.equals(previous.arrow, check_metadata=True)
        if not is_alike:
            _decode_names(arrow)
        shared = previous.arrow if previous and is_alike else arrow
        return IpcFile(path, stamp, shared, rows, is_compressed, {})


class IpcSource(Source):
    """Files in Arrow's file format (Feather) or its stream format. A batch is a row group."""

    is_mapped = True

    def __init__(self, paths: Paths, columns: Names | None = None) -> None:
        self.found = found = find_files(paths, _LOCAL_ONLY)
        described: list[IpcFile] = []
        for path in found.files:
            described.append(_describe(path, described[-1] if described else None))
        self.files = [file for file in described if any(file.batch_rows)] or described[:1]
        kept = [file.path for file in self.files]
        values = partition_columns(kept, self.found.root, self.files[0].arrow.names)
        self.partitions = list(values)
        for number, file in enumerate(self.files):
            file.partitions = {name: column[number] for name, column in values.items()}
        self.groups = [x for file in self.files for x in row_groups(file, file.batch_rows)]
        distinct = {id(file.arrow): file for file in reversed(self.files)}
        self.fields, self.schema = reconcile(
            {file.path: file.fields() for file in reversed(distinct.values())}, columns
        )

    def headers(self) -> Iterator[tuple[Path, pa.Schema]]:
        return ((file.path, file.arrow) for file in self.files)

    @cached_property
    def row_bytes(self) -> dict[str, float]:
        sample = self.sampled_groups()
        rows, sizes = sum(group.rows for group in sample), dict[str, float]()
        for group in sample:
            with reading(group.file.path, "ipc"):
                [batch] = group.file.batches([group.number], group.file.arrow.names)
                for field, array in zip(batch.schema, batch.columns, strict=True):
                    leaves = infer_columns(field)
                    share = array.get_total_buffer_size() / len(leaves) / rows
                    sizes |= {leaf.name: sizes.get(leaf.name, 0) + share for leaf in leaves}
        return sizes


class IpcReader:
    """Plans one pass over the columns `schema`. Nothing is decoded, so all are one bundle."""

    def __init__(self, source: IpcSource, schema: Schema) -> None:
        self._source, self.names = source, schema.column_names
        self._roots = {column.root: source.fields[column.root] for column in schema}
        self.row_bytes = max(sum(source.weights(self.names).values()), 1)
        self._started: set[IpcFile] = set()
        self._next_check = 0.0

    def check_unchanged(self) -> None:
        """Before rows that were mapped earlier are touched. Many files are checked less often."""
        if (start := time.monotonic()) >= self._next_check:
            for file in self._started:
                with reading(file.path, "ipc"):
                    file.check_unchanged()
            self._next_check = start + _TIME_PER_CHECKING_TIME * (time.monotonic() - start)

    def jobs(self, bundle: int, pieces: Sequence[Piece]) -> Iterator[Job]:
        for file, run in groupby(pieces, lambda piece: self._source.groups[piece.group].file):
            self._started.add(file)
            yield Job(partial(self._read, file, list(run)))

    def _read(self, file: IpcFile, pieces: list[Piece]) -> list[Chunk]:
        numbers = [self._source.groups[piece.group].number for piece in pieces]
        with reading(file.path, "ipc"):
            batches = zip(file.batches(numbers, self._roots), pieces, strict=True)
            return [self._chunk(file, x.slice(p.start, p.stop - p.start)) for x, p in batches]

    def _chunk(self, file: IpcFile, batch: pa.RecordBatch) -> Chunk:
        batch.validate(full=True)  # the buffers are the file's own bytes
        chunk: Chunk = {}
        for root, common in self._roots.items():
            value = file.partitions.get(root)
            array = batch[root] if value is None else pa.repeat(value, len(batch))
            leaves = infer_columns(common.with_type(array.type))
            if any(leaf.dtype.kind == "null" for leaf in leaves):
                array, leaves = array.cast(common.type), infer_columns(common)
            layouts = (leaf.layout for leaf in import_array(array, root))
            chunk.update(zip((leaf.name for leaf in leaves), layouts, strict=True))
        return {name: chunk[name] for name in self.names}
